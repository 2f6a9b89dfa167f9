"""The engine for any OpenAI-compatible server. Retries follow the `openai` client's own rules."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.options import CONCURRENT_REQUESTS, EngineOptions
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.vllm import KEY
from lrs.engines.vllm.catalog import request_arguments
from lrs.errors import LRSError, LRSWarning

RETRIES = 5


def api_key(url: str) -> str:
    """OpenAI's own key goes to OpenAI alone, never to whichever server a command names."""
    is_openai = url.startswith("https://api.openai.com/")
    return os.environ.get("LRS_API_KEY") or (is_openai and os.environ.get("OPENAI_API_KEY")) or "none"


class OpenAIEngine:
    def __init__(
        self, url: str, model: str | None = None, concurrency: int | None = None, timeout: float = EngineOptions.timeout
    ) -> None:
        url = url.rstrip("/") + ("/v1" if url.rstrip("/").count("/") == 2 else "")
        self.client = openai.OpenAI(base_url=url, api_key=api_key(url), max_retries=RETRIES, timeout=timeout)
        self.concurrency = concurrency or CONCURRENT_REQUESTS
        self._takes_schemas = True
        self.model = model or self.call(self.client.models.list).data[0].id

    def call(self, method: Any, **arguments: Any) -> Any:
        try:
            return method(**arguments)
        except openai.OpenAIError as error:
            # Some servers quote the key that they refuse.
            cause = str(error) if self.client.api_key == "none" else str(error).replace(self.client.api_key, "[key]")
            raise LRSError(f"the server at {self.client.base_url.host} failed: {cause:.400}") from None

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None
    ) -> list[list[Completion]]:
        if steering is None and chats and self._has_bundle:
            steering = Settings(mode="off")
        count = sampling.samples
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            done = list(
                pool.map(
                    lambda index: self._complete(chats[index // count], sampling, index, steering),
                    range(len(chats) * count),
                )
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [done[start : start + count] for start in range(0, len(done), count)]

    def close(self) -> None:
        self.client.close()

    @functools.cached_property
    def _has_bundle(self) -> bool:
        """A server with a bundle steers by default, and one without refuses our keys, so ask it once."""
        hello = Chat(({"role": "user", "content": "Hello"},))
        return bool(self._complete(hello, Sampling(max_tokens=1), 0, None).steering)

    def _create(self, schema: dict[str, Any] | None, **arguments: Any) -> Any:
        create = functools.partial(self.client.chat.completions.create, **arguments)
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
        reply = self.call(
            self._create,
            schema=chat.schema,
            model=self.model,
            messages=list(chat.messages),
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed_for(index),
            extra_body=extra,
        )
        if not getattr(reply, "choices", None):
            raise LRSError(f"the server at {self.client.base_url.host} sent a reply with no choices")
        choice = reply.choices[0]
        result = dict(getattr(choice, KEY, None) or {})
        if steering is not None and steering.mode != "off" and not result:
            raise LRSError("the server ignored the steering settings: start it with --latent-steering")
        text = choice.message.content or ""
        if reasoning := getattr(choice.message, "reasoning", None) or getattr(
            choice.message, "reasoning_content", None
        ):
            text = f"<think>{reasoning}</think>{text}"
        return Completion(
            text=text,
            truncated=choice.finish_reason == "length",
            tokens=reply.usage.completion_tokens if reply.usage else 0,
            confidence=result.pop("confidence", None),
            steering=result,
        )
