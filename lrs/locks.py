"""One job at a time in a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lrs.errors import LRSError

LOCK = ".lock"


@contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Refuse if another process or thread holds the folder. The system frees a killed job's lock."""
    if folder is None:
        yield
        return
    from filelock import FileLock, Timeout  # slow to import

    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    # Beside the folder, so that a job which fails leaves no folder, and a copy of the folder carries no lock.
    path = place.parent / f".{place.name}{LOCK}" if os.access(place.parent, os.W_OK) else place / LOCK
    lock = FileLock(path, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise LRSError(f"{folder} is in use by another job: wait for it to end, or choose another folder") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # filelock rejects a file that was unlinked before it got the lock
                path.unlink()
        lock.release()
