"""Which code is inside a `with` block: its own, and that of the threads and tasks that it starts.

Tasks inherit context variables. Threads do so only under `-X thread_inherit_context`, and a pool's jobs never do.
So while a block is open, starting a thread and submitting a job both hand this one variable on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_blocks: ContextVar[tuple[Block, ...]] = ContextVar("lrs_blocks", default=())
_open: set[Block] = set()
_patches = ExitStack()
_patching = threading.Lock()


def _within(blocks: tuple[Block, ...], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _blocks.set(blocks)
    try:
        return function(*args, **kwargs)
    finally:
        _blocks.reset(token)


def _open_here() -> tuple[Block, ...]:
    return tuple(block for block in _blocks.get() if block in _open)


def _start(start: Callable[..., Any], thread: Any, /, *args: Any, **kwargs: Any) -> Any:
    if blocks := _open_here():
        thread.run = functools.partial(_within, blocks, thread.run)
    return start(thread, *args, **kwargs)


def _submit(submit: Callable[..., Any], pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if blocks := _open_here():
        job = functools.partial(_within, blocks, job)
    # A worker that this job starts will serve other callers too, so it must not be inside.
    return _within((), submit, pool, job, *args, **kwargs)


@contextmanager
def _patched(owner: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original = vars(owner)[name]
    patch = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    setattr(owner, name, patch)
    yield
    if vars(owner)[name] is patch:  # else another library's patch is on top, and ours is idle under it
        setattr(owner, name, original)


class Block:
    def is_inside(self) -> bool:
        """It stays true after the block has ended, so that a late call can be told from an outsider's."""
        return self in _blocks.get()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with _patching:
            if not _open:
                _patches.enter_context(_patched(threading.Thread, "start", _start))
                _patches.enter_context(_patched(ThreadPoolExecutor, "submit", _submit))
            _open.add(self)
        _blocks.set((*_open_here(), self))
        try:
            yield
        finally:
            with _patching:
                _open.remove(self)
                if not _open:
                    _patches.close()
