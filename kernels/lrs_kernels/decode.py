"""The third launch: decode each steered row's shift and pushed features, and add them to the state."""

import triton
import triton.language as tl

from lrs_kernels.shared import (
    FRESH,
    MAX_LATENTS,
    RESULT_COLUMNS,
    ROWS,
    SETTING_COLUMNS,
    STEER,
    Buffers,
    await_last_launch,
    prefetch,
    product,
    read_modes,
    tile,
)


@triton.jit(do_not_specialize=["row_count"])
def decode_kernel(
    at: Buffers, hidden: tl.tensor, row_count: int, hidden_stride: int,
    NET: tl.constexpr, TILES: tl.constexpr, RELATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, programs that share the columns)."""
    rows, mode, _ = read_modes(at, tl.program_id(0), row_count)
    steering = mode == STEER
    if tl.max(steering.to(tl.int32)) > 0:
        index, states = tl.program_id(1), hidden + rows.to(tl.int64) * hidden_stride
        prefetch(at.matrices + NET.decoder + index * TILES.columns * NET.latents, TILES.columns * NET.latents)
        scale = tl.load(at.vectors + NET.decoder_scale)
        place = tl.load(at.settings + rows * SETTING_COLUMNS + 5, steering, 0.0).to(tl.int32)
        await_last_launch(OVERLAP)
        # Only the store depends on the gate, so that no load waits for this one.
        steered = tl.load(at.results + rows * RESULT_COLUMNS + 1, steering, 0.0, cache_modifier=FRESH) > 0
        if RELATIVE:
            scale *= tl.load(at.distances + rows, steering, 0.0, cache_modifier=FRESH)
        depth: tl.constexpr = tile(NET.latents, TILES.depth)
        while index * TILES.columns < NET.hidden:
            columns = index * TILES.columns + tl.arange(0, TILES.columns)[None, :]
            inside = columns < NET.hidden
            state = tl.load(states + columns, steering & inside, 0.0).to(tl.float32)
            change = tl.full((ROWS, TILES.columns), 0.0, tl.float32)
            for start in range(0, NET.latents, depth):
                latents = start + tl.arange(0, depth)
                shift = tl.load(at.shifts + rows * NET.latents + latents[None, :], steering, 0.0, cache_modifier=FRESH)
                shift += tl.load(at.pushes + place * MAX_LATENTS + latents[None, :], place > 0, 0.0)
                change += product(shift, tl.load(at.matrices + NET.decoder + columns * NET.latents + latents[:, None]))
            state += change * scale
            if hidden.dtype.element_ty == tl.float16:
                state = tl.minimum(tl.maximum(state, -65504.0), 65504.0)
            tl.store(states + columns, state.to(hidden.dtype.element_ty), steered & inside)
            index += tl.num_programs(1)
    await_last_launch(OVERLAP)
