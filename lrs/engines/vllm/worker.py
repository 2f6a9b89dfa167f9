"""The worker: attaches the op before compilation, feeds it each step, and proves that it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.models.utils import PPMissingLayer

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import checksum, load
from lrs.core.settings import Settings
from lrs.core.signature import MOST_TOKENS
from lrs.core.site import Site, top_probability
from lrs.engines.layers import decoder_layers
from lrs.engines.vllm import drafts, entries, hooks, proof
from lrs.engines.vllm.catalog import Catalog
from lrs.engines.vllm.outputs import PendingOutput, bypassed
from lrs.engines.vllm.plan import Choice, Plan
from lrs.engines.vllm.rows import Rows
from lrs.engines.vllm.slots import Slot
from lrs.engines.vllm.stages import Relay
from lrs.engines.vllm.taps import Tap
from lrs.errors import LRSError

WARM_UP = Plan(otherwise=Choice(0, Settings("score")), per_token=True)
"""for vLLM's own warm-up requests, which bypass the front end, so that they warm up our kernels too"""


def _open(source: str, expected: str) -> Bundle:
    bundle = load(source)
    if checksum(source) != expected:
        raise LRSError(f"bundle {source!r} differs on this worker from the one that the server opened")
    return bundle


def _failure(action: Callable[[], object]) -> str | None:
    """Returned and not raised, so that the front end hears from every rank."""
    try:
        action()
    except (ValueError, OSError, IndexError, torch.OutOfMemoryError) as error:
        return str(error)
    return None


class SteeringWorker:
    """Mixed into whichever worker class vLLM chose for the platform."""

    vllm_config: Any
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        hooks.require("worker")
        self._lrs_relay = Relay(self)
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        config, runner = self.vllm_config, self.model_runner
        self.lrs_catalog = Catalog(config.additional_config)
        self.lrs_bundles = [_open(served.source, served.checksum) for served in self.lrs_catalog.bundles]
        self.lrs_rows = Rows(self._lrs_attach(), config.scheduler_config.max_num_seqs, runner.device)
        self._lrs_is_prepared = False
        self._lrs_confidence: Tensor | None = None
        self._lrs_pending: PendingOutput | None = None
        self._lrs_warm_ups: list[PendingOutput] | None = None
        hooks.wrap(runner, "prepare_inputs", self._lrs_prepare_inputs)
        hooks.wrap(runner, "_dummy_run", self._lrs_dummy_run)
        hooks.wrap(runner, "sample", self._lrs_sample)
        hooks.wrap(runner.model_state, "compute_sample_logits", self._lrs_compute_logits)

    def _lrs_attach(self) -> list[Slot | None]:
        config, runner = self.vllm_config, self.model_runner
        model, limits = runner.get_model(), config.scheduler_config
        text_stack = model.get_language_model() if hasattr(model, "get_language_model") else model
        layers = decoder_layers(text_stack, config.model_config.hf_text_config.num_hidden_layers)
        rows = max(limits.max_num_batched_tokens, config.compilation_config.max_cudagraph_capture_size or 0)
        kept_rows, dtype = max(limits.max_num_seqs, MOST_TOKENS), config.model_config.dtype
        slots: list[Slot | None] = [None] * len(self.lrs_catalog.slots)
        keys: dict[int, list[str]] = {}
        for index, served in enumerate(self.lrs_catalog.slots):
            if not isinstance(layers[served.layer], PPMissingLayer):
                # Cached graphs hold the key, so it must be the same in every run.
                key, bundle = f"vllm-{index}-{served.checksum}", self.lrs_bundles[served.slot]
                slots[index] = Slot(Site(bundle.network, runner.device, rows, key, kept_rows, dtype), bundle)
                keys.setdefault(served.layer, []).append(key)
        has_ranks = config.parallel_config.tensor_parallel_size > 1
        self.lrs_taps = [Tap(layers[layer], own, has_ranks) for layer, own in keys.items()]
        return slots

    def _lrs_prepare_inputs(self, original: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(scheduler_output, *args, **kwargs)
        rows, seats = self.lrs_rows, self.model_runner.req_states.req_id_to_index
        for request in scheduler_output.scheduled_new_reqs:
            plan, history = Plan.of(request.sampling_params) or WARM_UP, getattr(request, "lrs_history", b"")
            rows.admit(seats[request.req_id], plan, request.prompt_len, history)
        for name, verdict in getattr(scheduler_output, "lrs_verdicts", {}).items():
            if name in seats:
                rows.settle(seats[name], verdict)
        if told := getattr(scheduler_output, "lrs_confidence", None):
            values = rows.to_device(np.array(list(told.values()), dtype=np.float32))
            rows.confidence[rows.to_device([seats[name] for name in told])] = values
        rows.before_forward(batch)
        self._lrs_is_prepared = True
        return batch

    def _lrs_dummy_run(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.lrs_rows.clear()
        return original(*args, **kwargs)

    def _lrs_compute_logits(self, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = original(*args, **kwargs)
        if self.lrs_rows.batch is not None and self.lrs_rows.has_confidence:
            self._lrs_confidence = top_probability(logits)  # now, before penalties and grammars change them
        return logits

    def _lrs_sample(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        output, sampled, rejected = original(*args, **kwargs)
        rows, confidence, self._lrs_confidence = self.lrs_rows, self._lrs_confidence, None
        if (batch := rows.batch) is not None:
            table = self._lrs_relay.results()
            if confidence is not None:
                newest = (
                    drafts.cut(batch, table, confidence, sampled, rejected) if batch.num_draft_tokens else confidence
                )
                rows.confidence.index_copy_(0, batch.idx_mapping, newest)
                table[:, entries.CONFIDENCE] = confidence
            elif rows.has_confidence:
                raise bypassed("compute_sample_logits")
            self._lrs_pending = PendingOutput(table, batch, rows.judged)
        return output, sampled, rejected

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)  # type: ignore[misc]
        if output is None:  # the forward pass failed, and has its own error
            return None
        if self.lrs_rows.batch is not None or not self._lrs_is_prepared:
            raise bypassed("the runner's prepare_inputs or sample")
        pending, self._lrs_pending, self._lrs_is_prepared = self._lrs_pending, None, False
        if pending is None:
            return output
        pending.inner = output
        if self._lrs_warm_ups is not None:
            self._lrs_warm_ups.append(pending)
        return pending

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.parallel_config.tensor_parallel_size > 1:
            proof.find_partial_sums(self)
        warm_ups: list[PendingOutput] = []
        self._lrs_warm_ups = warm_ups
        times = super().compile_or_warm_up_model(*args, **kwargs)  # type: ignore[misc]
        self._lrs_warm_ups = None
        proof.prove(self)
        for pending in warm_ups:
            pending.check()
        return times

    def lrs_load(self, index: int, source: str, expected: str) -> str | None:
        """Fill a slot that no request uses."""

        def fill() -> None:
            if slot := self.lrs_rows.slots[index]:
                slot.refill(_open(source, expected))

        return _failure(fill)

    def lrs_check_states(self, index: int, tokens: int) -> str | None:
        slot = self.lrs_rows.slots[index]
        return _failure(lambda: proof.check_states(self.vllm_config, slot, tokens)) if slot else None


def __getattr__(name: str) -> type:
    return hooks.extended_class(name, SteeringWorker)
