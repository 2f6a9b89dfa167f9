"""The HTTP server: a 400 for bad settings before a stream starts, and results in every API's replies."""

import functools
import json
from typing import Any

from lrs.engines.vllm import KEY, frontend, hooks
from lrs.engines.vllm.catalog import steering_keys
from lrs.engines.vllm.frontend import Exchange, as_bad_request, current_exchange, refuse
from lrs.errors import LRSError

EVENT = b"data: "


def annotated(body: bytes, exchange: Exchange) -> bytes:
    """A JSON reply or stream event with results added, if it is one that ends a sequence."""
    results = [record.result for records in exchange.values() for record in records]
    payload = json.loads(body)
    kind = payload.get("type") or payload.get("object")
    if kind in ("response.completed", "response.incomplete"):
        ended = [(payload["response"], results[-1])]
    elif kind in ("response", "message", "message_delta"):
        ended = [(payload, results[-1])]
    else:
        choices = payload.get("choices") or ()
        ended = [(choice, results[choice["index"]]) for choice in choices if choice.get("finish_reason")]
    for target, result in ended:
        target[KEY] = result
    return json.dumps(payload, separators=(",", ":")).encode() if ended else body


class ResultsMiddleware:
    """Edits replies as they leave, so that one piece of code serves every API."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        exchange: Exchange = {}
        held: list[Any] = []

        def has_results() -> bool:
            return any(record.result for records in exchange.values() for record in records)

        async def send_annotated(message: Any) -> None:
            if message["type"] == "http.response.start":
                is_json = dict(message["headers"]).get(b"content-type") == b"application/json"
                if message["status"] == 200 and is_json and has_results():
                    held.append(message)  # until the body's new length is known
                    return
            elif held:
                start = held.pop()
                message["body"] = annotated(message["body"], exchange)
                headers = [header for header in start["headers"] if header[0] != b"content-length"]
                await send(start | {"headers": [*headers, (b"content-length", b"%d" % len(message["body"]))]})
            elif message.get("body") and has_results():
                message["body"] = b"\n".join(
                    EVENT + annotated(line.removeprefix(EVENT), exchange) if line.startswith(EVENT + b"{") else line
                    for line in message["body"].split(b"\n")
                )
            await send(message)

        token = current_exchange.set(exchange)
        try:
            await self.app(scope, receive, send_annotated)
        finally:
            current_exchange.reset(token)


def _add_middleware(original: Any, args: Any, app: Any, *rest: Any, **kwargs: Any) -> None:
    if frontend.served.slots:
        app.add_middleware(ResultsMiddleware)
    if frontend.served.is_live:
        from lrs.engines.vllm.live import router

        app.include_router(router)
    original(args, app, *rest, **kwargs)


def _check_request(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    with as_bad_request():
        if misplaced := steering_keys(request.model_extra):
            raise LRSError(f"{misplaced[0]!r:.60} belongs inside vllm_xargs")
        frontend.served.plan(request.vllm_xargs)
    return original(request, *args, **kwargs)


def _check_beam_search(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if frontend.served.slots:
        refuse("beam search (use_beam_search)")
    return _check_request(original, request, *args, **kwargs)


@functools.cache
def install() -> None:
    hooks.patch("server", "init_entrypoints_middleware", _add_middleware)
    hooks.patch("server", "to_sampling_params", _check_request)
    hooks.patch("server", "to_beam_search_params", _check_beam_search)
