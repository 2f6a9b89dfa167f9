"""The engine core: keeps steered KV blocks private, and carries each request's history and results."""

import functools
import uuid
from array import array
from typing import Any

from lrs.engines.vllm import KEY, hooks
from lrs.engines.vllm.catalog import Catalog
from lrs.engines.vllm.entries import is_in_scope
from lrs.errors import LRSError


def _preprocess_add_request(original: Any, core: Any, request: Any) -> Any:
    """An error here fails one request. Later, it would stop the engine."""
    catalog = getattr(core.scheduler, "lrs_catalog", None)
    if catalog is None:
        return original(core, request)
    if request.resumable:
        raise LRSError("latent steering cannot be combined with streaming input")
    choice = catalog.choose(getattr(request.sampling_params, "extra_args", None))
    prepared, wave = original(core, request)
    prepared.lrs_history, prepared.lrs_in_scope = array("q"), True
    if choice.settings.mode == "steer":
        prepared.lrs_cache_salt = uuid.uuid4().hex
    return prepared, wave


def _block_hash_extra_keys(original: Any, request: Any, start: int, end: int, *args: Any) -> Any:
    """Blocks past a steered request's prompt are its own. Prompt blocks stay shared."""
    keys, next_input = original(request, start, end, *args)
    if end > request.num_prompt_tokens and (salt := getattr(request, "lrs_cache_salt", None)) and request.lrs_in_scope:
        keys = (*(keys or ()), (KEY, salt))
    return keys, next_input


@functools.cache
def _install() -> None:
    hooks.require("scheduler")
    hooks.patch("scheduler", "preprocess_add_request", _preprocess_add_request)
    hooks.patch("scheduler", "generate_block_hash_extra_keys", _block_hash_extra_keys)


def deliver(entries: tuple[list[str], list[int]], batches: dict[int, Any], requests: dict[str, Any]) -> None:
    """Pass on the entry of each token that the scheduler kept, to its request and to the front end."""
    for batch in batches.values():
        kept = [output.request_id for output in batch.outputs if output.new_token_ids]
        is_whole_step = kept == entries[0]  # the usual case
        values = entries[1] if is_whole_step else list(map(dict(zip(*entries, strict=True)).__getitem__, kept))
        for request, entry in zip(map(requests.get, kept), values, strict=True):
            if request is not None:
                request.lrs_history.append(entry)
        if kept:
            # The only open field of an output. KV connectors, which own it, are refused.
            batch.outputs[0].kv_transfer_params = {KEY: (kept, values)}


class SteeringScheduler:
    """Mixed into whichever scheduler class vLLM chose. A request's state dies with the request."""

    requests: dict[str, Any]
    vllm_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _install()
        super().__init__(*args, **kwargs)
        self.lrs_catalog = Catalog(self.vllm_config.additional_config)
        self._lrs_verdicts: dict[str, bool] = {}

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for new in output.scheduled_new_reqs:  # a resumed request reaches the worker as new
            new.lrs_history = self.requests[new.req_id].lrs_history[:]
        if self._lrs_verdicts and output.total_num_scheduled_tokens:
            # Only one worker's results reach the host, so all of them hear the scope gate's verdicts from here.
            output.lrs_verdicts, self._lrs_verdicts = self._lrs_verdicts, {}
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any) -> Any:
        entries: Any = getattr(model_runner_output, "lrs_entries", None)
        judged = {entries[0][index]: entries[1][index] for index in getattr(model_runner_output, "lrs_judged", ())}
        for name in judged.keys() & self.requests.keys():  # first, as this step's token may complete a block
            self.requests[name].lrs_in_scope = is_in_scope(judged[name])
        batches = super().update_from_output(scheduler_output, model_runner_output, *args, **kwargs)  # type: ignore[misc]
        if entries:
            deliver(entries, batches, self.requests)
        for name in judged.keys() & self.requests.keys():
            if self.requests[name].lrs_history:  # else its token was discarded, and it will be judged again
                self._lrs_verdicts[name] = self.requests[name].lrs_in_scope
        return batches


def __getattr__(name: str) -> type:
    return hooks.extended_class(name, SteeringScheduler)
