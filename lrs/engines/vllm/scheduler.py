"""The engine core: keeps steered KV blocks private, and carries each request's history and results."""

import functools
import sys
import uuid
from typing import Any

from lrs.engines.vllm import KEY, entries, hooks
from lrs.engines.vllm.plan import Plan
from lrs.errors import LRSError


def _preprocess_add_request(original: Any, core: Any, request: Any) -> Any:
    """An error here fails one request. Later, it would stop the engine."""
    if not isinstance(core.scheduler, SteeringScheduler):
        return original(core, request)
    if request.resumable:
        raise LRSError("latent steering cannot be combined with streaming input")
    if (plan := Plan.of(request.sampling_params)) is None:
        raise LRSError("this request came through an API server that was started without --latent-steering")
    prepared, wave = original(core, request)
    prepared.lrs_plan, prepared.lrs_history, prepared.lrs_reads_confidence = plan, bytearray(), plan.reads_confidence
    if any(settings.mode == "steer" for _, settings in plan.choices):
        prepared.lrs_cache_salt = uuid.uuid4().hex
    return prepared, wave


def _block_hash_extra_keys(original: Any, request: Any, start: int, end: int, *args: Any) -> Any:
    """Blocks past a steered request's prompt are its own. Prompt blocks stay shared."""
    keys, next_input = original(request, start, end, *args)
    if end > request.num_prompt_tokens and (salt := getattr(request, "lrs_cache_salt", None)):
        keys = (*(keys or ()), (KEY, salt))
    return keys, next_input


@functools.cache
def _install() -> None:
    hooks.require("scheduler")
    hooks.patch("scheduler", "preprocess_add_request", _preprocess_add_request)
    hooks.patch("scheduler", "generate_block_hash_extra_keys", _block_hash_extra_keys)


def deliver(names: list[str], values: list[bytes], batches: dict[int, Any], histories: entries.Histories) -> None:
    """Pass on the entries of the tokens that the scheduler kept, to their requests and to the front end."""
    for batch in batches.values():
        kept = [output.request_id for output in batch.outputs if output.new_token_ids]
        is_whole_step = kept == names  # the usual case
        own = values if is_whole_step else list(map(dict(zip(names, values, strict=True)).__getitem__, kept))
        histories.extend(kept, own)
        if kept:
            # The only open field of an output. KV connectors, which own it, are refused.
            batch.outputs[0].kv_transfer_params = {KEY: (kept, own)}


class SteeringScheduler:
    """Mixed into whichever scheduler class vLLM chose. A request's state dies with the request."""

    requests: dict[str, Any]
    running: list[Any]
    waiting: Any
    current_step: int
    use_pp: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _install()
        super().__init__(*args, **kwargs)
        self._lrs_verdicts: dict[str, int] = {}
        self._lrs_histories = entries.Histories(self.requests)

    def add_request(self, request: Any) -> None:
        super().add_request(request)  # type: ignore[misc]
        self._lrs_histories.forget()
        if request.lrs_plan.keeps_prompt:  # a live load's check, which must not wait out a busy server's queue
            self.waiting.remove_request(request)
            request.priority = -sys.maxsize
            self.waiting.prepend_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        readers = self._lrs_hold_back() if self.use_pp else ()
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for new in output.scheduled_new_reqs:  # a resumed request reaches the worker as new
            new.lrs_history = bytes(self.requests[new.req_id].lrs_history)
        if self._lrs_verdicts and output.total_num_scheduled_tokens:
            # Only one worker's results reach the host, so all of them hear the verdicts from here.
            output.lrs_verdicts, self._lrs_verdicts = self._lrs_verdicts, {}
        if readers:
            output.lrs_confidence = {
                request.request_id: entries.read(request.lrs_history, -1, entries.CONFIDENCE)
                for request in readers
                if request.request_id in output.num_scheduled_tokens
            }
        return output

    def _lrs_hold_back(self) -> list[Any]:
        """An earlier pipeline stage hears a verdict or a confidence only from here, so a request that needs one sits
        out until its last token is in. Returns the requests whose confidence is in.
        """
        readers = []
        for request in self.running:
            if not request.num_output_placeholders:
                if request.lrs_reads_confidence and request.lrs_history:
                    readers.append(request)
            elif request.lrs_reads_confidence or (not request.lrs_history and request.lrs_plan.gated):
                # The step that is about to be scheduled is `current_step + 1`.
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        return readers

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any) -> Any:
        names, values = model_runner_output.req_ids, getattr(model_runner_output, "lrs_entries", [])
        judged = {
            names[index]: entries.verdict(values[index])
            for index in getattr(model_runner_output, "lrs_judged", ())
            if names[index] in self.requests
        }
        for name, verdict in judged.items():  # first, as this step's token may complete a block
            request = self.requests[name]
            if (choice := request.lrs_plan.verdicts.get(verdict)) is None or choice.settings.mode != "steer":
                request.lrs_cache_salt, request.lrs_reads_confidence = None, False
        batches = super().update_from_output(scheduler_output, model_runner_output, *args, **kwargs)  # type: ignore[misc]
        if values:
            deliver(names, values, batches, self._lrs_histories)
        for name in judged.keys() & self.requests.keys():
            if self.requests[name].lrs_history:  # else its token was discarded, and it will be judged again
                self._lrs_verdicts[name] = judged[name]
        return batches


def __getattr__(name: str) -> type:
    return hooks.extended_class(name, SteeringScheduler)
