"""What the step's three kernels have in common."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lrs_kernels import layout

ROWS = tl.constexpr(16)
SCORE = tl.constexpr(layout.SCORE)
STEER = tl.constexpr(layout.STEER)
SETTING_COLUMNS = tl.constexpr(layout.SETTING_COLUMNS)
RESULT_COLUMNS = tl.constexpr(layout.RESULT_COLUMNS)
MAX_LATENTS = tl.constexpr(layout.MAX_LATENTS)
TAIL = tl.constexpr(layout.ALIGNMENT)
"""A part of a sum has a number for each latent, and then a tail, for the squares or the logit."""
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FRESH = tl.constexpr(".cg")
"""for what another program wrote, of which this multiprocessor's cache may hold an old copy"""


class Buffers(NamedTuple):
    """Tensors on the host, and pointers in a kernel."""

    settings: Any
    confidence: Any
    results: Any
    pushes: Any
    matrices: Any
    vectors: Any
    parts: Any
    """of the encoder's sum, and later of the gradient"""
    arrivals: Any
    codes: Any
    distances: Any
    shifts: Any
    activations: Any


@triton.constexpr_function
def tile(size: int, most: int) -> int:
    """The widest tile that divides a padded size."""
    return min(size & -size, most)


@triton.constexpr_function
def _at_once(parts: int, numbers: int) -> int:
    """More loads in flight would not fit the registers."""
    return min(parts, 20480 // numbers, 16)


@triton.jit
def read_modes(at: Buffers, index: int, row_count: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows of a tile, their modes, and which of them need a reward."""
    rows = index * ROWS + tl.arange(0, ROWS)[:, None]
    mode = tl.load(at.settings + rows * SETTING_COLUMNS, rows < row_count, 0.0)
    return rows, mode, (mode == SCORE) | (mode == STEER)


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """fp32 rows times a tile of weights: IEEE for fp32 weights, and on tensor cores for fp16 ones."""
    if right.dtype == tl.float32:
        result = tl.dot(left, right, input_precision="ieee")
    else:
        # Each row is divided by its largest power of two, which is exact, so that any size fits fp16.
        exponent = tl.max(left.to(tl.int32, bitcast=True) & 0x7F800000, 1, keep_dims=True)
        small = left * (0x7F000000 - exponent).to(tl.float32, bitcast=True)
        result = tl.dot(small.to(tl.float16), right) * exponent.to(tl.float32, bitcast=True)
    return result


@triton.jit
def is_last(counter: tl.tensor, programs: int) -> tl.tensor:
    """True in the last of `programs` to get here, which then sees what they all wrote. None waits for another."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def sum_parts(first: tl.tensor, wanted: tl.tensor, parts: int, MOST: tl.constexpr, NET: tl.constexpr) -> tl.tensor:
    """Always in the same order, whichever program came last."""
    total = tl.full(first.shape, 0.0, tl.float32)
    at_once: tl.constexpr = _at_once(MOST, first.shape[0] * first.shape[1])
    start = 0
    while start < parts:
        for offset in tl.static_range(at_once):
            part = start + offset
            present = tl.where(part < parts, wanted, False)  # Triton 3.9's interpreter fails on `block & scalar`
            total += tl.load(first + part * (NET.latents + TAIL), present, 0.0, cache_modifier=FRESH)
        start += at_once
    return total


@triton.jit
def prefetch(start: tl.tensor, COUNT: tl.constexpr) -> None:
    """Ask for weights ahead of their use: between two steps, the model pushes them out of the L2 cache."""
    if not INTERPRETED:
        line: tl.constexpr = 1024 // start.dtype.element_ty.primitive_bitwidth
        for first in range(0, COUNT, 256 * line):
            address = start + tl.minimum(first + tl.arange(0, 256) * line, COUNT - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def let_next_launch_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_last_launch(OVERLAP: tl.constexpr) -> None:
    """Up to here, a kernel may run beside the one before it, and so may read only settings and weights.

    Programs with no work must get here too, so that the end of a launch implies the end of those before it.
    """
    if OVERLAP:
        gdc_wait()
