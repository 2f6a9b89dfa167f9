"""The first launch: the codes. Programs take a span of the state each, and the last to finish adds the parts."""

import triton
import triton.language as tl

from lrs_kernels import layout
from lrs_kernels.codes import limit_codes
from lrs_kernels.shared import (
    RESULT_COLUMNS,
    ROWS,
    SETTING_COLUMNS,
    TAIL,
    Buffers,
    is_last,
    let_next_launch_start,
    prefetch,
    product,
    read_modes,
    sum_parts,
    tile,
)

KEEP = tl.constexpr(layout.KEEP)
NORM_FLOOR = tl.constexpr(layout.NORM_FLOOR)


@triton.jit
def _state(hidden: tl.tensor, residual: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    state = tl.load(hidden + columns, wanted, 0.0).to(tl.float32)
    if residual is not None:
        state += tl.load(residual + columns, wanted, 0.0).to(tl.float32)
    return state


@triton.jit
def _own_part(
    at: Buffers, hidden: tl.tensor, residual: tl.tensor, active: tl.tensor, latents: tl.tensor,
    NET: tl.constexpr, TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """encoder (h - mean) and |h - mean|², over this program's spans."""
    depth: tl.constexpr = tile(TILES.span, TILES.depth)
    scale = tl.load(at.vectors + NET.encoder_scale)
    total, squares = tl.full((ROWS, TILES.latents), 0.0, tl.float32), tl.full((ROWS, 1), 0.0, tl.float32)
    span = tl.program_id(2)
    while span < TILES.spans:
        # Each span is summed from zero, so that it has the same bits here as in a program of its own.
        span_total, span_squares = tl.full(total.shape, 0.0, tl.float32), tl.full(squares.shape, 0.0, tl.float32)
        for start in range(0, TILES.span, depth):
            columns = span * TILES.span + start + tl.arange(0, depth)
            inside = active & (columns[None, :] < NET.hidden)
            mean = tl.load(tl.broadcast_to(at.vectors + NET.mean + columns[None, :], inside.shape), inside, 0.0)
            state = _state(hidden, residual, columns[None, :], inside)
            # Last, because a barrier follows, behind which other loads would wait for this one.
            encoder = tl.load(at.matrices + NET.encoder + latents * NET.padded_hidden + columns[:, None])
            centred = state - mean
            span_squares += tl.sum(centred * centred, 1, keep_dims=True)
            span_total += product(centred, encoder)
        total += span_total * scale
        squares += span_squares
        span += tl.num_programs(2)
    return total, squares


@triton.jit(do_not_specialize=["row_count", "kept_rows"])
def encode_kernel(
    at: Buffers, hidden: tl.tensor, residual: tl.tensor, kept: tl.tensor,
    row_count: int, kept_rows: int, hidden_stride: int, residual_stride: int,
    NET: tl.constexpr, TILES: tl.constexpr, UNIT_NORM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Also clears the results and copies the rows to keep. The grid is (tiles of rows, tiles of latents, parts)."""
    let_next_launch_start(OVERLAP)
    rows, mode, active = read_modes(at, tl.program_id(0), row_count)
    group, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    states = hidden + rows.to(tl.int64) * hidden_stride
    residuals = None if residual is None else residual + rows.to(tl.int64) * residual_stride
    if tl.max(active.to(tl.int32)) > 0:
        latents = group * TILES.latents + tl.arange(0, TILES.latents)[None, :]
        prefetch(at.vectors + NET.encoder_bias, 2 * NET.latents)  # and the thresholds, which follow
        total, squares = _own_part(at, states, residuals, active, latents, NET, TILES)
        first = at.parts + rows * parts * (NET.latents + TAIL)
        tl.store(first + part * (NET.latents + TAIL) + latents, total, active)
        tl.store(first + part * (NET.latents + TAIL) + NET.latents + group, squares, active)
        if is_last(at.arrivals + tl.program_id(0) * tl.num_programs(1) + group, parts):
            bias = tl.load(at.vectors + NET.encoder_bias + latents)
            threshold = tl.load(at.vectors + NET.threshold + latents)
            codes = sum_parts(first + latents, active, parts, TILES.spans, NET)
            distance = tl.sqrt(sum_parts(first + NET.latents + group, active, parts, TILES.spans, NET))
            if UNIT_NORM:
                codes /= tl.maximum(distance, NORM_FLOOR)
            codes += bias
            tl.store(at.codes + rows * NET.latents + latents, tl.where(codes > threshold, codes, 0.0), active)
            tl.store(at.distances + rows, distance, tl.where(group == 0, active, False))
            # The limit needs whole rows, so it falls to the last tile of latents to finish.
            counter = at.arrivals + tl.num_programs(0) * tl.num_programs(1) + tl.program_id(0)
            if NET.most_active > 0 and is_last(counter, tl.num_programs(1)):
                limit_codes(at, row_count, NET)

    if group + part == 0:
        tl.store(at.results + rows * RESULT_COLUMNS + tl.arange(0, RESULT_COLUMNS)[None, :], 0.0, rows < row_count)
        if tl.max(mode) == KEEP:
            index = tl.load(at.settings + rows * SETTING_COLUMNS + 1, mode == KEEP, -1.0)
            wanted = (index >= 0) & (index < kept_rows)
            copies = kept + tl.where(wanted, index, 0.0).to(tl.int64) * NET.hidden
            for start in range(0, NET.hidden, 256):
                columns = start + tl.arange(0, 256)[None, :]
                inside = wanted & (columns < NET.hidden)
                tl.store(copies + columns, _state(states, residuals, columns, inside), inside)
