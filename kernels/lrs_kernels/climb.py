"""The second launch: the reward, the gate and the gradient steps.

With one hidden layer, the reward and its gradient are sums over that layer's units. Programs then take a slice of
the units each, and the last to finish adds the parts. Further steps, and deeper models, run in one program.

The stages are not inlined: the compiler would hoist all their addresses out of the loops, and spill them.
"""

import triton
import triton.language as tl

from lrs_kernels.layers import activate, backward, codes_gradient, forward, layer_at, save_codes, value_logit
from lrs_kernels.shared import (
    FRESH,
    RESULT_COLUMNS,
    ROWS,
    SETTING_COLUMNS,
    STEER,
    TAIL,
    Buffers,
    await_last_launch,
    is_last,
    let_next_launch_start,
    prefetch,
    product,
    read_modes,
    sum_parts,
    tile,
)


@triton.jit
def _gate(at: Buffers, rows: tl.tensor, mode: tl.tensor, active: tl.tensor, logit: tl.tensor, NET: tl.constexpr) -> int:
    """Write the results, and return the most steps that a row takes."""
    settings, steering = at.settings + rows * SETTING_COLUMNS, mode == STEER
    reward = 1 / (1 + tl.exp(-logit - tl.load(at.vectors + NET.value_bias)))
    unsure = tl.load(at.confidence + rows, steering, 0.0) < tl.load(settings + 4, steering, 0.0)
    fragile = unsure | (reward < tl.load(settings + 3, steering, 0.0))
    steps = tl.where(fragile, tl.load(settings + 2, steering, 0.0), 0.0).to(tl.int32)
    columns = tl.arange(0, RESULT_COLUMNS)[None, :]
    results = tl.where(columns == 0, reward, tl.where(steps > 0, 1.0, 0.0))
    tl.store(at.results + rows * RESULT_COLUMNS + columns, results, active)
    return tl.max(steps)


@triton.jit
def _step(at: Buffers, rows: tl.tensor, mode: tl.tensor, gradient: tl.tensor, floor: float) -> tl.tensor:
    step_size = tl.load(at.settings + rows * SETTING_COLUMNS + 1, mode == STEER, 0.0)
    return gradient * (step_size / (tl.sqrt(tl.sum(gradient * gradient, 1, keep_dims=True)) + floor))


@triton.jit
def _spare_weak(at: Buffers, rows: tl.tensor, mode: tl.tensor, gradient: tl.tensor, NET: tl.constexpr) -> None:
    weak = tl.sqrt(tl.sum(gradient * gradient, 1, keep_dims=True)) < tl.load(at.vectors + NET.least_gradient)
    tl.debug_barrier()
    tl.store(at.results + rows * RESULT_COLUMNS + 1, 0.0, weak & (mode == STEER))


@triton.jit(noinline=True)
def _add_slice(
    at: Buffers, index: int, row_count: int, number: int, NET: tl.constexpr, LAYER: tl.constexpr, TILES: tl.constexpr
) -> None:
    """Add a slice to this program's part of the gradient, which has the logit in its tail."""
    rows, _, active = read_modes(at, index, row_count)
    depth: tl.constexpr = tile(NET.latents, TILES.depth)
    units = number * TILES.units + tl.arange(0, TILES.units)
    matrix = at.matrices + LAYER.matrix + units * NET.latents
    scale, bias = tl.load(at.vectors + LAYER.scale), tl.load(at.vectors + LAYER.bias + units[None, :])
    value = tl.load(at.vectors + NET.value_weight + units[None, :])
    guide = tl.load(at.vectors + NET.guide + units[None, :])
    summed = tl.full((ROWS, TILES.units), 0.0, tl.float32)
    for start in range(0, NET.latents, depth):
        latents = start + tl.arange(0, depth)
        codes = tl.load(at.codes + rows * NET.latents + latents[None, :], active, 0.0, cache_modifier=FRESH)
        summed += product(codes, tl.load(matrix[None, :] + latents[:, None]))
    features, slope = activate(summed * scale + bias, LAYER.activation)

    part = at.parts + (rows * tl.num_programs(1) + tl.program_id(1)) * (NET.latents + TAIL)
    begun = tl.where(number > tl.program_id(1), active, False)
    logit = tl.load(part + NET.latents, begun, 0.0) + tl.sum(features * value, 1, keep_dims=True)
    for start in range(0, NET.latents, depth):
        columns = start + tl.arange(0, depth)[None, :]
        gradient = product(slope * guide, tl.load(matrix[:, None] + columns)) * scale
        tl.store(part + columns, tl.load(part + columns, begun, 0.0) + gradient, active)
    tl.store(part + NET.latents, logit, active)
    tl.debug_barrier()


@triton.jit(noinline=True)
def _sliced_step(at: Buffers, index: int, row_count: int, floor: float, NET: tl.constexpr, TILES: tl.constexpr) -> int:
    """Add the parts up, take the first step, and gate."""
    rows, mode, active = read_modes(at, index, row_count)
    latents, parts = tl.arange(0, NET.latents)[None, :], tl.num_programs(1)
    first = at.parts + rows * parts * (NET.latents + TAIL)
    gradient = sum_parts(first + latents, mode == STEER, parts, TILES.slices, NET)
    tl.store(at.shifts + rows * NET.latents + latents, _step(at, rows, mode, gradient, floor), mode == STEER)
    most = _gate(at, rows, mode, active, sum_parts(first + NET.latents, active, parts, TILES.slices, NET), NET)
    if NET.least_gradient >= 0:
        _spare_weak(at, rows, mode, gradient, NET)
    return most


@triton.jit(noinline=True)
def _begin_step(at: Buffers, index: int, row_count: int, done: int, NET: tl.constexpr, LAYERS: tl.constexpr) -> None:
    tl.debug_barrier()
    rows, mode, active = read_modes(at, index, row_count)
    places = rows * NET.latents + tl.arange(0, NET.latents)[None, :]
    # The shift is summed apart from the codes: z_K - z_0 would lose a small step's digits.
    shift = tl.load(at.shifts + places, tl.where(done > 0, mode == STEER, False), 0.0)
    save_codes(at, tl.load(at.codes + places, active, 0.0, cache_modifier=FRESH) + shift, NET, LAYERS)


@triton.jit(noinline=True)
def _whole_gate(
    at: Buffers, index: int, row_count: int, NET: tl.constexpr, LAYERS: tl.constexpr, TILES: tl.constexpr
) -> int:
    rows, mode, active = read_modes(at, index, row_count)
    return _gate(at, rows, mode, active, value_logit(at, NET, layer_at(LAYERS, -1), TILES), NET)


@triton.jit(noinline=True)
def _end_step(
    at: Buffers, index: int, row_count: int, floor: float, done: int, NET: tl.constexpr, LAYERS: tl.constexpr
) -> None:
    """Rows that are not steered may move too, since their shift is never added."""
    rows, mode, _ = read_modes(at, index, row_count)
    shifts = at.shifts + rows * NET.latents + tl.arange(0, NET.latents)[None, :]
    going_on = done < tl.load(at.settings + rows * SETTING_COLUMNS + 2, mode == STEER, 0.0).to(tl.int32)
    gradient = codes_gradient(at, NET, LAYERS)
    if NET.least_gradient >= 0 and done == 0:
        _spare_weak(at, rows, mode, gradient, NET)
    step = _step(at, rows, mode, gradient, floor)
    tl.store(shifts, tl.load(shifts, tl.where(done > 0, going_on, False), 0.0) + step, going_on)


@triton.jit(noinline=True)
def _prepare(
    at: Buffers, index: int, row_count: int, NET: tl.constexpr, LAYER: tl.constexpr, TILES: tl.constexpr
) -> int:
    """1 if a row of this tile needs a reward, in which case what this program will read is on its way."""
    _, _, active = read_modes(at, index, row_count)
    has_work = tl.max(active.to(tl.int32))
    if has_work > 0:
        own: tl.constexpr = TILES.units * NET.latents if TILES.slices > 0 else NET.decoder - LAYER.matrix
        prefetch(at.matrices + LAYER.matrix + tl.program_id(1) * own, own)
        prefetch(at.vectors, NET.mean)
        prefetch(at.confidence + index * ROWS, 1)
    return has_work


@triton.jit(do_not_specialize=["row_count"])
def climb_kernel(
    at: Buffers, row_count: int, gradient_floor: float,
    NET: tl.constexpr, LAYERS: tl.constexpr, TILES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Write the results, and each steered row's shift z_K - z_0. The grid is (tiles of rows, parts)."""
    let_next_launch_start(OVERLAP)
    index = tl.program_id(0)
    while index * ROWS < row_count:
        if _prepare(at, index, row_count, NET, layer_at(LAYERS, 1), TILES) > 0:
            await_last_launch(OVERLAP)
            done, most = 0, 1
            if TILES.slices > 0:
                number = tl.program_id(1)
                while number < TILES.slices:
                    _add_slice(at, index, row_count, number, NET, layer_at(LAYERS, 1), TILES)
                    number += tl.num_programs(1)
                done = 1
                if is_last(at.arrivals + index, tl.num_programs(1)):
                    most = _sliced_step(at, index, row_count, gradient_floor, NET, TILES)
            while done < most:
                _begin_step(at, index, row_count, done, NET, LAYERS)
                forward(at, NET, LAYERS, TILES)
                if TILES.slices == 0 and done == 0:
                    most = _whole_gate(at, index, row_count, NET, LAYERS, TILES)
                if done < most:
                    backward(at, NET, LAYERS, TILES)
                    _end_step(at, index, row_count, gradient_floor, done, NET, LAYERS)
                done += 1
        index += tl.num_programs(0)
    await_last_launch(OVERLAP)
