"""The worker: attaches the op before compilation, feeds it each step, and proves that it runs."""

import dataclasses
import dis
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import checksum, load
from lrs.core.signature import MOST_TOKENS
from lrs.core.site import Site, split_output, top_probability
from lrs.engines.layers import decoder_layers, followed_by
from lrs.engines.vllm import hooks
from lrs.engines.vllm.catalog import Catalog, Served
from lrs.engines.vllm.rows import Rows
from lrs.errors import LRSError

_OUTPUT_FIELDS = [field.name for field in dataclasses.fields(ModelRunnerOutput)]


@dataclasses.dataclass
class SteeredOutput(ModelRunnerOutput):
    """vLLM's class has slots, so the entries travel in a subclass."""

    lrs_entries: tuple[list[str], list[int]] | None = None
    lrs_judged: Sequence[int] = ()
    """which of the entries hold a scope gate's verdict"""


class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, inner: Any, request_ids: list[str], judged: list[int], entries: Tensor) -> None:
        self.inner, self.request_ids, self.judged, self.entries = inner, request_ids, judged, entries

    def get_output(self) -> SteeredOutput:
        output = self.inner.get_output()
        fields = {name: getattr(output, name) for name in _OUTPUT_FIELDS}
        return SteeredOutput(**fields, lrs_entries=(self.request_ids, self.entries.tolist()), lrs_judged=self.judged)

    def get_kv_connector_output(self) -> Any:
        return self.inner.get_kv_connector_output()


def carries_residual(layer_class: type[nn.Module]) -> bool:
    """Whether the state between such layers is `hidden + residual`.

    Granite and Cohere layers return a residual too, but `hidden` already includes it. The
    difference is whether the next layer reads the residual before it overwrites it.
    """
    forward = inspect.unwrap(layer_class.forward)
    if "residual" not in inspect.signature(forward).parameters:
        return False
    for instruction in dis.get_instructions(forward):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if "residual" in names and ("FAST" in instruction.opname or instruction.opname.endswith("DEREF")):
            # Python 3.13 joins two steps in one, such as STORE_FAST_LOAD_FAST.
            steps = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
            return steps[names.index("residual")] == "LOAD"
    return False


def _attach(layer: nn.Module, key: str) -> None:
    has_residual = carries_residual(type(layer))

    def steer(output: Any) -> None:
        torch.ops.lrs.step(*split_output(output, has_residual), key)

    layer.forward = followed_by(layer.forward, steer)


def _open(served: Served) -> Bundle:
    if checksum(served.source) != served.checksum:
        raise LRSError(f"bundle {served.source!r} differs on this worker from the one that the server opened")
    return load(served.source)


class SteeringWorker:
    """Mixed into whichever worker class vLLM chose for the platform."""

    vllm_config: Any
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        hooks.require("worker")
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        config, runner = self.vllm_config, self.model_runner
        model = runner.get_model()
        text_stack = model.get_language_model() if hasattr(model, "get_language_model") else model
        layers = decoder_layers(text_stack, config.model_config.hf_text_config.num_hidden_layers)
        self.lrs_catalog = Catalog(config.additional_config)
        bundles = self._lrs_bundles = [_open(served) for served in self.lrs_catalog.bundles]
        sites = [self._lrs_site(*pair) for pair in zip(self.lrs_catalog.bundles, bundles, strict=True)]
        for served, site in zip(self.lrs_catalog.bundles, sites, strict=True):
            _attach(layers[served.layer], site.key)
        self.lrs_rows = Rows(sites, [bundle.scope_gate for bundle in bundles], config.scheduler_config.max_num_seqs)
        self._lrs_pending: tuple[list[str], list[int], Tensor] | None = None
        hooks.wrap(runner, "prepare_inputs", self._lrs_prepare_inputs)
        hooks.wrap(runner, "_dummy_run", self._lrs_dummy_run)
        hooks.wrap(runner.model_state, "compute_sample_logits", self._lrs_compute_logits)

    def _lrs_site(self, served: Served, bundle: Bundle) -> Site:
        config = self.vllm_config
        rows = max(
            config.scheduler_config.max_num_batched_tokens, config.compilation_config.max_cudagraph_capture_size or 0
        )
        # Cached graphs hold the key, so it must be the same in every run.
        key = f"vllm-{served.name}-{served.checksum}"
        kept_rows = max(config.scheduler_config.max_num_seqs, MOST_TOKENS)
        return Site(bundle.network, self.model_runner.device, rows, key, kept_rows, config.model_config.dtype)

    def _lrs_prepare_inputs(self, original: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(scheduler_output, *args, **kwargs)
        slots = self.model_runner.req_states.req_id_to_index
        for name, in_scope in getattr(scheduler_output, "lrs_verdicts", {}).items():
            if name in slots:
                self.lrs_rows.settle(slots[name], in_scope)
        for request in scheduler_output.scheduled_new_reqs:
            self.lrs_rows.admit(
                slots[request.req_id],
                self.lrs_catalog.choose(getattr(request.sampling_params, "extra_args", None)),
                request.prompt_len,
                getattr(request, "lrs_history", ()),  # vLLM's warm-up requests bypass the scheduler
            )
        self.lrs_rows.before_forward(batch)
        return batch

    def _lrs_dummy_run(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.lrs_rows.clear()
        return original(*args, **kwargs)

    def _lrs_compute_logits(self, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = original(*args, **kwargs)
        if (batch := self.lrs_rows.batch) is not None:
            self._lrs_pending = (
                batch.req_ids,
                self.lrs_rows.judged,
                self.lrs_rows.after_forward(top_probability(logits)),
            )
        return logits

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)  # type: ignore[misc]
        if self.lrs_rows.batch is not None:
            raise LRSError("this model samples without compute_sample_logits, so steering cannot see its confidence")
        pending, self._lrs_pending = self._lrs_pending, None
        return output if pending is None else PendingOutput(output, *pending)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        times = super().compile_or_warm_up_model(*args, **kwargs)  # type: ignore[misc]
        from lrs.engines.vllm import proof  # not before `hooks.require` has found what it imports

        self.lrs_rows.clear()
        with torch.inference_mode():
            for site, bundle in zip(self.lrs_rows.sites, self._lrs_bundles, strict=True):
                proof.prove_op_runs(site, bundle.layer, self.model_runner._dummy_run)
                proof.prove_states(self, site, bundle)
        return times


def __getattr__(name: str) -> type:
    return hooks.extended_class(name, SteeringWorker)
