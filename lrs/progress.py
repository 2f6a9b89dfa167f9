"""What a job says while it runs, on stderr. Of several processes, only the first speaks."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_stage_labels: ContextVar[Iterator[str] | None] = ContextVar("stage_labels", default=None)
Progress = Callable[[int], object]
"""is told how many more answers have finished"""


def unwatched(count: int) -> None:
    pass


def is_first_process() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


def say(message: str) -> None:
    if is_first_process():
        print(message, file=sys.stderr, flush=True)


def bar(description: str, total: int | None = None, unit: str = "answer", items: Iterable[Any] | None = None) -> Any:
    from tqdm import tqdm  # too slow to import for `lrs --help`

    quiet = not is_first_process()
    return tqdm(items, description, total, leave=False, unit=unit, disable=quiet, mininterval=0.5, miniters=1)


@contextmanager
def stages(count: int) -> Iterator[None]:
    """Number the calls of `stage` in this block."""
    token = _stage_labels.set(f"stage {number} of {count}" for number in itertools.count(1))
    try:
        yield
    finally:
        _stage_labels.reset(token)


def stage(name: str) -> None:
    if labels := _stage_labels.get():
        say(f"{next(labels)}: {name}")
