"""Sharing work among the processes that `torchrun` or `accelerate launch` started."""

import atexit
import os
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from lrs import locks


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def device(asked: str | None) -> str | None:
    """Each rank takes its own GPU."""
    if count() > 1 and asked in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return asked


def share(items: Any) -> Any:
    return items[rank() :: count()]


def total(tensor: Tensor) -> Tensor:
    """The sum over all ranks. Each waits here for the others."""
    if count() == 1:
        return tensor
    if not distributed.is_initialized():
        # What is summed is small, so Gloo serves GPUs too. A rank may wait hours for another's shard.
        distributed.init_process_group("gloo", timeout=timedelta(days=2))
        atexit.register(distributed.destroy_process_group)
    summed = tensor.to("cpu", copy=True)
    distributed.all_reduce(summed)
    return summed.to(tensor.device)


def wait() -> None:
    total(torch.zeros(1))


def locked(folder: Path | None) -> AbstractContextManager[None]:
    """The first rank holds the folder for all. The others write nothing until they have met it in `wait`."""
    return locks.locked(folder if rank() == 0 else None)
