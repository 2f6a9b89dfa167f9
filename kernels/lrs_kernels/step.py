"""The fused step, in three launches. For each row that is not off, with h = hidden + residual:

z = encode(h);  reward = sigmoid(value(z))
steered = steering and (reward < reward_threshold or confidence < confidence_threshold) and |g| >= least_gradient
if steered, `steps` times:  z += step_size * g / (|g| + floor),  g = d guide / dz
if steered:  hidden += (z_K - z_0 + its row of pushes) decoder, times |h - mean| if relative
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from lrs_kernels.climb import climb_kernel
from lrs_kernels.decode import decode_kernel
from lrs_kernels.encode import encode_kernel
from lrs_kernels.launch import Launch, run
from lrs_kernels.layout import Packed
from lrs_kernels.shared import INTERPRETED, ROWS, TAIL, Buffers
from lrs_kernels.tiles import choose_tiles

# The interpreter runs one program at a time, so there more of them only cost more.
SPREAD_ROWS = 16 if INTERPRETED else 512
"""Up to here, each part of a sum has its own program. Beyond, one adds them in the same order, in less scratch."""
FEW_DECODERS = 1 if INTERPRETED else 4
"""for each tile of rows beyond `SPREAD_ROWS`, where most are a prompt's and off"""
MAX_CLIMBING_TILES = 64
ENCODE_OPTIONS = {"num_warps": 8, "num_stages": 2, "maxnreg": 128}
CLIMB_OPTIONS = {"num_warps": 16, "num_stages": 2, "maxnreg": 128}  # whole rows of latents spill with 8 warps
DECODE_OPTIONS = {"num_warps": 8, "num_stages": 2, "maxnreg": 128}


def can_overlap() -> bool:
    """From Hopper on, a launch can start, and fetch its weights, while the one before it runs."""
    if INTERPRETED:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 90


class FusedStep:
    """A call allocates nothing and reads nothing back, so graphs can capture it. Calls must not run side by side."""

    def __init__(self, packed: Packed, rows: int, unit_norm: bool, relative: bool, gradient_floor: float) -> None:
        matrices, self.vectors, self.layout, self.layers = packed
        self.rows, self.unit_norm, self.relative, self.gradient_floor = rows, unit_norm, relative, gradient_floor
        # bf16 states use fp16 weights too: those have three more bits, and the scales give them the range.
        self.single, self.half = (
            (copy, choose_tiles(self.layout, self.layers, copy.element_size())) for copy in (matrices, matrices.half())
        )
        with torch.cuda.device_of(matrices):
            self.overlap = can_overlap()
        latents, row_tiles = self.layout.latents, triton.cdiv(rows, ROWS.value)
        parts = max(max(tiles.spans, tiles.slices) for _, tiles in (self.single, self.half))
        self.scratch = {
            "parts": matrices.new_zeros(max(rows, min(rows, SPREAD_ROWS) * parts), latents + TAIL.value),
            "arrivals": matrices.new_zeros(row_tiles, TAIL.value, dtype=torch.int32),
            "codes": matrices.new_zeros(rows, latents),
            "distances": matrices.new_zeros(rows),
            "shifts": matrices.new_zeros(rows, latents),
            "activations": matrices.new_zeros(
                min(row_tiles, MAX_CLIMBING_TILES), ROWS.value, self.layout.activations_width
            ),
        }

    def launches(
        self, hidden: Tensor, residual: Tensor | None, settings: Tensor, confidence: Tensor, results: Tensor,
        kept: Tensor, pushes: Tensor,
    ) -> Iterator[Launch]:  # fmt: skip
        """States are [rows, hidden]; the other tensors are contiguous fp32."""
        rows, layout, overlap = len(hidden), self.layout, self.overlap
        if rows > self.rows or hidden.stride(1) != 1 or (residual is not None and residual.stride(1) != 1):
            raise ValueError(f"the fused step needs at most {self.rows} states, whose last dimension is contiguous")
        matrices, tiles = self.single if hidden.dtype == torch.float32 else self.half
        at = Buffers(settings, confidence, results, pushes, matrices, self.vectors, **self.scratch)
        row_tiles, decoders = -(-rows // ROWS.value), -(-layout.hidden // tiles.columns)
        spans, slices = tiles.spans, max(tiles.slices, 1)
        if rows > SPREAD_ROWS:
            spans, slices, decoders = 1, 1, min(decoders, FEW_DECODERS)
        strides = hidden.stride(0), 0 if residual is None else residual.stride(0)
        yield Launch(
            encode_kernel,
            (row_tiles, layout.latents // tiles.latents, spans),
            (at, hidden, residual, kept, rows, len(kept), *strides, layout, tiles, self.unit_norm, overlap),
            CLIMB_OPTIONS if layout.most_active else ENCODE_OPTIONS,  # the limit holds whole rows too
        )
        yield Launch(
            climb_kernel,
            (min(row_tiles, MAX_CLIMBING_TILES), slices),
            (at, rows, self.gradient_floor, layout, self.layers, tiles, overlap),
            CLIMB_OPTIONS | {"launch_pdl": overlap},
        )
        yield Launch(
            decode_kernel,
            (row_tiles, decoders),
            (at, hidden, rows, strides[0], layout, tiles, self.relative, overlap),
            DECODE_OPTIONS | {"launch_pdl": overlap},
        )

    def __call__(self, hidden: Tensor, *others: Any) -> None:
        run(self.launches(hidden, *others), hidden)
