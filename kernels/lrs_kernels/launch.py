"""Launches as data, so that the same ones can be run, compiled for another GPU, or counted."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def run(launches: Iterable[Launch], beside: Tensor) -> None:
    with torch.cuda.device_of(beside):
        for kernel, grid, arguments, options in launches:
            kernel[grid](*arguments, **options)
