"""The front end: refuses bad settings at admission, and puts results on finished outputs."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import FinishReason

from lrs.engines.vllm import KEY, hooks, metrics
from lrs.engines.vllm.catalog import Catalog
from lrs.engines.vllm.entries import Histories
from lrs.engines.vllm.plan import Plan
from lrs.engines.vllm.records import Record, receive
from lrs.errors import LRSError

DROPPED = "lrs_stop_below"
"""the `stop_reason` of a sequence that `stop_below` ended"""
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


def _end_early(output: Any, state: Any) -> bool:
    """End a sequence where its score fell under `stop_below`, or once its lone token needs no further step."""
    record, before, new = state.lrs_record, state.detokenizer.num_output_tokens(), len(output.new_token_ids)
    if record.is_lone:
        kept = 1 - before if new and (before or not record.is_scored()) else None
    else:
        kept = record.gives_up_after(before, new)
    if kept is None or (kept == new and output.finish_reason is not None):
        return False
    output.finish_reason, output.stop_reason = FinishReason.LENGTH, None if record.is_lone else DROPPED
    if kept < new:  # vLLM cuts the logprobs to match
        del output.new_token_ids[kept:]
        if output.new_sampling_mask is not None:
            output.new_sampling_mask = output.new_sampling_mask.slice_request(0, kept)
        if output.routed_experts is not None:
            output.routed_experts = output.routed_experts[: kept - new]
    return True


def _attach(engine: Any, catalog: Catalog) -> None:
    """Wrap one engine's own objects, so that other engines in the process stay stock."""
    processor = engine.output_processor
    states = processor.request_states
    histories, watched = Histories(states), set[str]()

    def validate_params(original: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        with as_bad_request():
            catalog.plan(getattr(params, "extra_args", None))
        return original(params, *args, **kwargs)

    def add_request(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        extra_args = request.sampling_params.extra_args or {}
        if isinstance(own := extra_args.get(KEY), Plan):  # a check of ours, which JSON cannot imitate
            record = Record(own, {}, result={})
        else:
            with as_bad_request():
                record = Record(catalog.plan(extra_args), {bundle.slot: bundle for bundle in catalog.bundles})
        record.plan.attach(request.sampling_params)
        original(request, *args, **kwargs)
        state = states[request.request_id]
        state.lrs_record, state.lrs_history = record, record.history
        histories.forget()
        on = [settings for _, settings in record.plan.choices if settings.mode != "off"]
        record.is_lone = bool(on) and request.sampling_params.max_tokens == 1 and not record.plan.keeps_prompt
        if record.is_lone:
            request.sampling_params = copy.copy(request.sampling_params)  # a request's choices share theirs
            request.sampling_params.max_tokens = 2
        if record.is_lone or any(settings.stop_below for settings in on):
            watched.add(request.request_id)
        if (exchange := current_exchange.get()) is not None:
            exchange.setdefault(request.external_req_id, []).append(record)

    def process_outputs(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        receive(outputs, histories)
        if not watched:
            return original(outputs, *args, **kwargs)
        watched.intersection_update(states)
        ended = [name for each in outputs if (name := each.request_id) in watched and _end_early(each, states[name])]
        processed = original(outputs, *args, **kwargs)
        processed.reqs_to_abort += ended
        return processed

    def generate(original: Any, prompt: Any, sampling_params: Any, request_id: str, **kwargs: Any) -> Any:
        # The prompts of one HTTP request are submitted in order, but may be admitted in any.
        if (exchange := current_exchange.get()) is not None:
            exchange[request_id] = []
        return original(prompt, sampling_params, request_id, **kwargs)

    hooks.wrap(engine.input_processor, "_validate_params", validate_params)
    if not catalog.slots:
        return
    metrics.set_loaded(catalog.bundles, True)
    _install_results()
    hooks.wrap(processor, "add_request", add_request)
    hooks.wrap(processor, "process_outputs", process_outputs)
    if hasattr(engine, "generate"):
        hooks.wrap(engine, "generate", generate)
        hooks.wrap(engine, "_add_streaming_input_request", lambda *args, **kwargs: refuse("streaming input"))


def _new_engine(original: Any, engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    global served
    original(engine, vllm_config, *args, **kwargs)
    served = engine.lrs_catalog = Catalog(vllm_config.additional_config)
    _attach(engine, engine.lrs_catalog)


def _new_completion_output(original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(state, *args, **kwargs)
    if output.finish_reason is not None and hasattr(state, "lrs_record"):
        setattr(
            output, KEY, state.lrs_record.finish(state.detokenizer.num_output_tokens(), output.stop_reason == DROPPED)
        )
    return output


def _merge_outputs(original: Any, output: Any, next_output: Any, *args: Any, **kwargs: Any) -> None:
    """A slow stream's deltas are merged into the older output."""
    original(output, next_output, *args, **kwargs)
    for newer in next_output.outputs:
        if hasattr(newer, KEY):
            merged = next(completion for completion in output.outputs if completion.index == newer.index)
            setattr(merged, KEY, getattr(newer, KEY))


def _beam_search(original: Any, llm: Any, *args: Any, **kwargs: Any) -> Any:
    if llm.llm_engine.lrs_catalog.slots:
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
