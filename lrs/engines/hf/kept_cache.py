"""A cache that outlives a steered call holds steered states, where a cold run would read that text as a prompt."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from transformers.cache_utils import Cache

from lrs.errors import LRSError

WRITERS = ("update", "update_conv_state", "update_recurrent_state")


def _length(cache: Cache) -> int | None:
    with suppress(ValueError):  # a cache of recurrent states alone may not count its tokens
        return int(cache.get_seq_length())
    return None


def _write_if_clean(cache: Cache, name: str, clean: int, /, *args: Any, **kwargs: Any) -> Any:
    length = _length(cache)
    if length is None or length > clean:
        raise LRSError(
            "this KV cache holds tokens that lrs.steer steered, so it would not give the text of a cold run: "
            f"pass the whole text without it, or crop it to its first {clean} tokens"
        )
    for writer in WRITERS:
        vars(cache).pop(writer, None)
    return getattr(cache, name)(*args, **kwargs)


def guard_caches(values: Iterable[Any], steered: int | None) -> None:
    """Make each cache refuse new tokens, in or out of a block, until its last `steered` are gone. None means all."""
    for cache in values:
        if isinstance(cache, Cache):
            clean = 0 if steered is None else max(0, (_length(cache) or 0) - steered)
            vars(cache).update({name: functools.partial(_write_if_clean, cache, name, clean) for name in WRITERS})
