"""The front end: refuses bad settings at admission, and puts results on finished outputs."""

import functools
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import FinishReason

from lrs.core.trace import Trace, Watch
from lrs.engines.vllm import KEY, entries, hooks, metrics
from lrs.engines.vllm.catalog import Catalog, Choice
from lrs.errors import LRSError

DROPPED = "lrs_stop_below"
"""the `stop_reason` of a sequence that `stop_below` ended"""


@dataclass(slots=True)
class Record:
    """One sequence's entries so far, and its result once it has finished."""

    choice: Choice
    entries: array[int] = field(default_factory=lambda: array("q"))
    result: dict[str, Any] | None = None
    watch: Watch | None = None

    def __post_init__(self) -> None:
        if self.choice.settings.stop_below:
            self.watch = Watch(self.choice.bundle.scorer, self.choice.settings.stop_below)

    def is_scored(self) -> bool:
        return bool(self.entries) and entries.is_in_scope(self.entries[0])

    def finish(self, dropped: bool = False) -> dict[str, Any]:
        if self.result is None:
            # The mode that ran: an engine core without the bundle sends no entries.
            mode = self.choice.settings.mode if self.entries else "off"
            is_scored = mode != "off" and self.is_scored()
            past = entries.unpack(self.entries if is_scored else ())
            scorer = self.choice.bundle.scorer
            trace = Trace(mode, past.reward.tolist(), past.steered.tolist(), scorer, dropped, in_scope=is_scored)
            self.result = trace.summary(self.choice.per_token)
            if self.choice.per_token:
                self.result["confidence"] = past.confidence.tolist()
            metrics.observe(self.choice.bundle.name, self.result)
        return self.result


Exchange = dict[str, list[Record]]
"""the sequences of one HTTP request, by engine request, both in the order of the response's choices"""
current_exchange: ContextVar[Exchange | None] = ContextVar("lrs_exchange", default=None)
served = Catalog()
"""of this process's HTTP server"""


@contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except LRSError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from None


def refuse(feature: str) -> NoReturn:
    raise VLLMValidationError(f"{feature} would run unsteered, so an engine with --latent-steering refuses it")


def receive(outputs: list[Any], states: dict[str, Any]) -> set[str]:
    """The entries of a whole step ride on its first output. Returns the requests that fell under `stop_below`."""
    hopeless = set()
    if outputs and (carried := outputs[0].kv_transfer_params) and KEY in carried:
        outputs[0].kv_transfer_params = None
        request_ids, values = carried[KEY]
        for state, entry in zip(map(states.get, request_ids), values, strict=True):
            if state is not None:
                record = state.lrs_record
                if record.watch and record.is_scored() and record.watch.gives_up(entries.reward_of(entry)):
                    hopeless.add(state.request_id)
                record.entries.append(entry)
    return hopeless


def _attach(engine: Any, catalog: Catalog) -> None:
    """Wrap one engine's own objects, so that other engines in the process stay stock."""
    processor = engine.output_processor
    hopeless: set[str] = set()

    def validate_params(original: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        with as_bad_request():
            catalog.check(getattr(params, "extra_args", None))
        return original(params, *args, **kwargs)

    def add_request(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        with as_bad_request():
            record = Record(catalog.choose(getattr(request.sampling_params, "extra_args", None)))
        original(request, *args, **kwargs)
        processor.request_states[request.request_id].lrs_record = record
        if (exchange := current_exchange.get()) is not None:
            exchange.setdefault(request.external_req_id, []).append(record)

    def process_outputs(original: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # A step's outputs may come in several calls, so a verdict waits for its own output.
        hopeless.update(receive(engine_core_outputs, processor.request_states))
        dropped = []
        for output in engine_core_outputs if hopeless else ():
            if output.request_id in hopeless and output.finish_reason is None:
                output.finish_reason, output.stop_reason = FinishReason.LENGTH, DROPPED
                dropped.append(output.request_id)
        processed = original(engine_core_outputs, *args, **kwargs)
        processed.reqs_to_abort += dropped
        hopeless.difference_update([request for request in hopeless if request not in processor.request_states])
        return processed

    def generate(original: Any, prompt: Any, sampling_params: Any, request_id: str, **kwargs: Any) -> Any:
        # The prompts of one HTTP request are submitted in order, but may be admitted in any.
        if (exchange := current_exchange.get()) is not None:
            exchange[request_id] = []
        return original(prompt, sampling_params, request_id, **kwargs)

    hooks.wrap(engine.input_processor, "_validate_params", validate_params)
    if not catalog.bundles:
        return
    _install_results()
    hooks.wrap(processor, "add_request", add_request)
    hooks.wrap(processor, "process_outputs", process_outputs)
    if hasattr(engine, "generate"):
        hooks.wrap(engine, "generate", generate)
        hooks.wrap(engine, "_add_streaming_input_request", lambda *args, **kwargs: refuse("streaming input"))


def _new_engine(original: Any, engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, vllm_config, *args, **kwargs)
    engine.lrs_catalog = Catalog(vllm_config.additional_config)
    served.bundles = engine.lrs_catalog.bundles
    _attach(engine, engine.lrs_catalog)


def _new_completion_output(original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(state, *args, **kwargs)
    if output.finish_reason is not None and hasattr(state, "lrs_record"):
        setattr(output, KEY, state.lrs_record.finish(output.stop_reason == DROPPED))
    return output


def _merge_outputs(original: Any, output: Any, next_output: Any, *args: Any, **kwargs: Any) -> None:
    """A slow stream's deltas are merged into the older output."""
    original(output, next_output, *args, **kwargs)
    for newer in next_output.outputs:
        if hasattr(newer, KEY):
            merged = next(completion for completion in output.outputs if completion.index == newer.index)
            setattr(merged, KEY, getattr(newer, KEY))


def _beam_search(original: Any, llm: Any, *args: Any, **kwargs: Any) -> Any:
    if llm.llm_engine.lrs_catalog.bundles:
        refuse("beam search")
    return original(llm, *args, **kwargs)


@functools.cache
def _install_results() -> None:
    hooks.patch("frontend", "_new_completion_output", _new_completion_output)
    hooks.patch("frontend", "RequestOutput.add", _merge_outputs)
    hooks.patch("frontend", "beam_search", _beam_search)


@functools.cache
def install() -> None:
    hooks.patch("frontend", "__init__", _new_engine)
