"""The engine for any OpenAI-compatible server. Retries follow the `openai` client's own rules."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.protocol import CONCURRENT_REQUESTS, TIMEOUT, Completion, Sampling
from lrs.engines.vllm import KEY
from lrs.engines.vllm.catalog import request_arguments
from lrs.errors import LRSError, LRSWarning
from lrs.progress import Progress, unwatched

RETRIES = 5
ASKS = 3
"""how often to ask for a reply that the server breaks off"""
# Servers spell these in many ways. Any other reason, such as "error" or "content_filter", leaves no answer to grade.
FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
CUT_OFF = ("length", "max_tokens", "model_length", "repetition")
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
"""or a server would take these from the model's generation_config.json, and sample unlike our other engines"""


def api_key(url: str) -> str:
    """OpenAI's own key goes to OpenAI alone, never to whichever server a command names."""
    is_openai = url.startswith("https://api.openai.com/")
    return os.environ.get("LRS_API_KEY") or (is_openai and os.environ.get("OPENAI_API_KEY")) or "none"


def _text(content: Any, kind: str = "text") -> str:
    """Content is text, or a list of typed parts."""
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(_text(part.get(kind)) for part in content or () if str(part.get("type")).endswith(kind))


def _completion(reply: dict[str, Any]) -> Completion:
    choice = reply["choices"][0]
    message, result = choice["message"], dict(choice.get(KEY) or {})
    text = _text(message.get("content")) or _text(message.get("refusal"))
    reasoning = _text(message.get("reasoning") or message.get("reasoning_content"))
    if reasoning := reasoning or _text(message.get("content"), "thinking"):
        text = f"<think>{reasoning}" + (f"</think>{text}" if text.strip() else "")
    return Completion(
        text=text,
        truncated=choice.get("finish_reason") in CUT_OFF or text.rfind("<think>") > text.rfind("</think>"),
        tokens=(reply.get("usage") or {}).get("completion_tokens") or 0,
        confidence=result.pop("confidence", None),
        steering=result,
    )


class OpenAIEngine:
    def __init__(
        self, url: str, model: str | None = None, concurrency: int | None = None, timeout: float = TIMEOUT
    ) -> None:
        url = url.rstrip("/") + ("/v1" if url.rstrip("/").count("/") == 2 else "")
        self.client = openai.OpenAI(base_url=url, api_key=api_key(url), max_retries=RETRIES, timeout=timeout)
        self.concurrency = concurrency or CONCURRENT_REQUESTS
        self._takes_schemas = True
        self._limit_name = "max_tokens"
        self._plain_sampling = PLAIN_SAMPLING
        self.model = model or self._first_model()

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None, done: Progress = unwatched
    ) -> list[list[Completion]]:
        if steering is None and chats and self._has_bundle:
            steering = Settings(mode="off")
        count, pool = sampling.samples, ThreadPoolExecutor(self.concurrency)

        def answer(index: int) -> Completion:
            completion = self._complete(chats[index // count], sampling, index, steering)
            done(1)
            return completion

        try:
            answers = list(pool.map(answer, range(len(chats) * count)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [answers[start : start + count] for start in range(0, len(answers), count)]

    def close(self) -> None:
        self.client.close()

    @functools.cached_property
    def _has_bundle(self) -> bool:
        """A server with a bundle steers by default, and one without refuses our keys, so ask it once."""
        hello = Chat(({"role": "user", "content": "Hello"},))
        # Some reasoning models refuse any other temperature.
        return bool(self._complete(hello, Sampling(max_tokens=1, temperature=1.0), 0, None).steering)

    def _failure(self, cause: str) -> LRSError:
        # Some servers quote the key that they refuse.
        cause = cause if self.client.api_key == "none" else cause.replace(self.client.api_key, "[key]")
        return LRSError(f"the server at {self.client.base_url.host} {cause:.400}")

    @contextlib.contextmanager
    def _reading(self, method: Any, wanted: str, **arguments: Any) -> Iterator[Any]:
        """The JSON of a call's reply. One that lacks what the block reads from it is reported."""
        try:
            response = method(**arguments).http_response
        except openai.OpenAIError as error:
            raise self._failure(f"failed: {error}") from None
        try:
            yield response.json()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._failure(f"sent no {wanted}: its reply was {response.text.strip() or 'blank'}") from None

    def _first_model(self) -> str:
        with self._reading(self.client.models.with_raw_response.list, "model's name, so name one") as reply:
            return reply["data"][0]["id"]

    def _send(self, limit: int, extra_body: dict[str, Any], **arguments: Any) -> Any:
        """Older servers may ignore the newer name of `max_tokens`, and some refuse the names of sampling settings."""
        create: Any = self.client.chat.completions.with_raw_response.create
        name, plain = self._limit_name, self._plain_sampling
        while True:
            try:
                reply = create(**arguments, **{name: limit}, extra_body=plain | extra_body)
                self._limit_name, self._plain_sampling = name, plain
                return reply
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if name == "max_tokens" and "max_completion_tokens" in str(error):
                    name = "max_completion_tokens"
                elif any(setting in str(error) for setting in plain):
                    plain = {}
                else:
                    raise

    def _create(self, schema: dict[str, Any] | None, **arguments: Any) -> Any:
        create = functools.partial(self._send, **arguments)
        if schema is None or not self._takes_schemas:
            return create()
        try:
            return create(response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}})
        except openai.BadRequestError:
            reply = create()  # if this fails too, the schema was not the cause
            self._takes_schemas = False
            warnings.warn("the server refuses JSON schemas, so only the prompt asks for JSON", LRSWarning, stacklevel=1)
            return reply

    def _complete(self, chat: Chat, sampling: Sampling, index: int, steering: Settings | None) -> Completion:
        extra: dict[str, Any] = {"vllm_xargs": request_arguments(steering)} if steering else {}
        if chat.template_arguments():
            extra["chat_template_kwargs"] = chat.template_arguments()
        request = {
            "schema": chat.schema,
            "model": self.model,
            "messages": list(chat.messages),
            "limit": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed_for(index),
            "extra_body": extra,
        }
        for _ in range(ASKS):
            with self._reading(self._create, "chat completion", **request) as reply:
                if (reason := reply["choices"][0].get("finish_reason")) in FINISHED + CUT_OFF:
                    completion = _completion(reply)
                    break
        else:
            prompt = chat.messages[-1]["content"]
            raise self._failure(f"broke off its reply {ASKS} times (finish_reason {reason!r}) to {prompt!r:.100}")
        if steering is not None and steering.mode != "off" and not completion.steering:
            raise LRSError("the server ignored the steering settings: start it with --latent-steering")
        return completion
