"""The fused step: encode, reward, gate, K gradient steps, decode and add, in one launch.

One program takes 16 rows at a time. Each matrix product is a loop over small tiles, with
activations in the program's own rows of scratch, so registers do not grow with the network.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lrs_kernels import layout as shared
from lrs_kernels.layout import LayerLayout, Layout

ROWS = tl.constexpr(16)
OFF = tl.constexpr(shared.OFF)
STEER = tl.constexpr(shared.STEER)
KEEP = tl.constexpr(shared.KEEP)
SETTING_COLUMNS = tl.constexpr(shared.SETTING_COLUMNS)
RESULT_COLUMNS = tl.constexpr(shared.RESULT_COLUMNS)
RELU = tl.constexpr(shared.ACTIVATIONS.index("relu"))
NORM = tl.constexpr(shared.ACTIVATIONS.index("norm"))
NORM_EPSILON = tl.constexpr(shared.NORM_EPSILON)
NORM_FLOOR = tl.constexpr(shared.NORM_FLOOR)
MAX_PROGRAMS = 128
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 2, "maxnreg": 255}


@triton.constexpr_function
def _tile(size: int) -> int:
    """The widest tile that divides a padded size."""
    return min(size & -size, 128)


@triton.constexpr_function
def _depth(precision: str) -> int:
    """IEEE products hold their whole depth in registers, and spill beyond 16."""
    return 16 if precision == "ieee" else shared.ALIGNMENT


@triton.constexpr_function
def _whole(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.constexpr_function
def _layer(layers: tuple[LayerLayout, ...], index: int) -> LayerLayout:
    """Triton 3.6 drops a named tuple's field names inside another tuple."""
    return LayerLayout(*layers[index])


@triton.jit
def _product(
    source: tl.tensor, matrix: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    INPUTS: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scratch rows times some columns of a row-major matrix."""
    total = tl.zeros((ROWS, columns.shape[1]), tl.float32)
    for start in range(0, INPUTS, _depth(PRECISION)):
        depth = start + tl.arange(0, _depth(PRECISION))
        right = tl.load(matrix + depth[:, None] * STRIDE + columns, mask=mask, other=0.0)
        total = tl.dot(tl.load(source + depth[None, :]), right, total, input_precision=PRECISION)
    return total


@triton.jit
def _norm(source: tl.tensor, target: tl.tensor, saved: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> None:
    """y = (x - mean x) / std x, saving 1 / std x."""
    columns = tl.arange(0, _whole(PADDED))[None, :]
    values = tl.load(source + columns, mask=columns < SIZE, other=0.0)
    centred = tl.where(columns < SIZE, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0.0)
    inverse_std = 1.0 / tl.sqrt(tl.sum(centred * centred, 1, keep_dims=True) / SIZE + NORM_EPSILON)
    tl.store(target + columns, centred * inverse_std, mask=columns < PADDED)
    tl.store(saved, inverse_std)
    tl.debug_barrier()


@triton.jit
def _norm_backward(
    gradient: tl.tensor, output: tl.tensor, saved: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """dx = (dy - mean dy - y mean(y dy)) / std x, in place."""
    columns = tl.arange(0, _whole(PADDED))[None, :]
    inside = columns < SIZE
    above = tl.load(gradient + columns, mask=inside, other=0.0)
    normed = tl.load(output + columns, mask=inside, other=0.0)
    drift = tl.sum(above, 1, keep_dims=True) + normed * tl.sum(above * normed, 1, keep_dims=True)
    tl.store(gradient + columns, (above - drift / SIZE) * tl.load(saved), mask=inside)
    tl.debug_barrier()


@triton.jit
def _encode(
    hidden: tl.tensor, residual: tl.tensor, active: tl.tensor, weights: tl.tensor, scratch: tl.tensor,
    NET: tl.constexpr, UNIT_NORM: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the codes and clear the shift. Returns |h - mean|."""
    distance = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, NET.latents, _tile(NET.latents)):
        latents = first + tl.arange(0, _tile(NET.latents))[None, :]
        total = tl.zeros((ROWS, _tile(NET.latents)), tl.float32)
        squares = tl.zeros((ROWS, _depth(PRECISION)), tl.float32)
        for start in range(0, NET.hidden, _depth(PRECISION)):
            depth = start + tl.arange(0, _depth(PRECISION))
            inside = active & (depth[None, :] < NET.hidden)
            state = tl.load(hidden + depth[None, :], mask=inside, other=0.0).to(tl.float32)
            if residual is not None:
                state += tl.load(residual + depth[None, :], mask=inside, other=0.0).to(tl.float32)
            state -= tl.load(weights + NET.mean + depth[None, :])
            squares += state * state
            encoder = tl.load(weights + NET.encoder + depth[:, None] * NET.latents + latents)
            total = tl.dot(state, encoder, total, input_precision=PRECISION)
        distance = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
        if UNIT_NORM:
            total /= tl.maximum(distance, NORM_FLOOR)
        total += tl.load(weights + NET.encoder_bias + latents)
        codes = tl.where(total > tl.load(weights + NET.threshold + latents), total, 0.0)
        tl.store(scratch + NET.codes_at + latents, codes)
        tl.store(scratch + NET.shift_at + latents, tl.zeros_like(codes))
    tl.debug_barrier()
    return distance


@triton.jit
def _dense(weights: tl.tensor, scratch: tl.tensor, LAYER: tl.constexpr, PRECISION: tl.constexpr) -> None:
    for first in range(0, LAYER.outputs, _tile(LAYER.outputs)):
        columns = first + tl.arange(0, _tile(LAYER.outputs))[None, :]
        summed = _product(
            scratch + LAYER.input_at, weights + LAYER.transposed, columns, columns >= 0,
            LAYER.inputs, LAYER.outputs, PRECISION,
        )  # fmt: skip
        summed += tl.load(weights + LAYER.bias + columns)
        if LAYER.skip >= 0:
            summed += tl.load(weights + LAYER.skip + columns) * tl.load(scratch + LAYER.skip_from + columns)
        # The activation's slope is saved, so that the backward pass only multiplies.
        if LAYER.activation == RELU:
            tl.store(scratch + LAYER.saved_at + columns, tl.where(summed > 0, 1.0, 0.0))
            summed = tl.maximum(summed, 0.0)
        elif LAYER.activation != NORM:
            gate = tl.sigmoid(summed)
            tl.store(scratch + LAYER.saved_at + columns, gate * (1 + summed * (1 - gate)))
            summed *= gate
        tl.store(scratch + LAYER.output_at + columns, summed)
    tl.debug_barrier()
    if LAYER.activation == NORM:
        output = scratch + LAYER.output_at
        _norm(output, output, scratch + LAYER.saved_at, LAYER.true_outputs, LAYER.outputs)


@triton.jit
def _dense_backward(weights: tl.tensor, scratch: tl.tensor, LAYER: tl.constexpr, PRECISION: tl.constexpr) -> None:
    """From the gradient at a layer's output to the gradient at its input."""
    gradient = scratch + LAYER.gradient_at
    if LAYER.activation == NORM:
        _norm_backward(gradient, scratch + LAYER.output_at, scratch + LAYER.saved_at, LAYER.true_outputs, LAYER.outputs)
    else:
        for first in range(0, LAYER.outputs, _tile(LAYER.outputs)):
            outputs = first + tl.arange(0, _tile(LAYER.outputs))[None, :]
            tl.store(gradient + outputs, tl.load(gradient + outputs) * tl.load(scratch + LAYER.saved_at + outputs))
        tl.debug_barrier()
    for first in range(0, LAYER.inputs, _tile(LAYER.inputs)):
        columns = first + tl.arange(0, _tile(LAYER.inputs))[None, :]
        below = _product(
            gradient, weights + LAYER.weight, columns, columns >= 0, LAYER.outputs, LAYER.inputs, PRECISION
        )
        if LAYER.next_skip >= 0:
            skipped = tl.load(scratch + LAYER.next_gradient_at + columns)
            below += tl.load(weights + LAYER.next_skip + columns) * skipped
        tl.store(scratch + LAYER.input_gradient_at + columns, below)
    tl.debug_barrier()


@triton.jit
def _forward(
    weights: tl.tensor, scratch: tl.tensor, NET: tl.constexpr, LAYERS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Run the reward model on the codes. Returns the value head's logit."""
    if NET.input_at != NET.codes_at:
        _norm(scratch + NET.codes_at, scratch + NET.input_at, scratch + NET.saved_at, NET.true_latents, NET.latents)
    for index in tl.static_range(len(LAYERS)):
        _dense(weights, scratch, _layer(LAYERS, index), PRECISION)
    terms = tl.zeros((ROWS, _tile(NET.features)), tl.float32)
    for first in range(0, NET.features, _tile(NET.features)):
        columns = first + tl.arange(0, _tile(NET.features))[None, :]
        terms += tl.load(scratch + NET.features_at + columns) * tl.load(weights + NET.value_weight + columns)
    return tl.sum(terms, 1, keep_dims=True) + tl.load(weights + NET.value_bias)


@triton.jit
def _climb(
    weights: tl.tensor, scratch: tl.tensor, step_size: tl.tensor, gradient_floor: float,
    NET: tl.constexpr, LAYERS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """z += step_size * g / (|g| + floor), where g is the guide head's gradient at the last forward pass."""
    for first in range(0, NET.features, _tile(NET.features)):
        columns = first + tl.arange(0, _tile(NET.features))[None, :]
        guide = tl.broadcast_to(tl.load(weights + NET.guide + columns), (ROWS, _tile(NET.features)))
        tl.store(scratch + NET.features_gradient_at + columns, guide)
    tl.debug_barrier()
    for index in tl.static_range(len(LAYERS)):
        _dense_backward(weights, scratch, _layer(LAYERS, -1 - index), PRECISION)
    if NET.input_at != NET.codes_at:
        _norm_backward(
            scratch + NET.gradient_at, scratch + NET.input_at, scratch + NET.saved_at, NET.true_latents, NET.latents
        )
    latents = tl.arange(0, _whole(NET.latents))[None, :]
    inside = latents < NET.true_latents
    gradient = tl.load(scratch + NET.gradient_at + latents, mask=inside, other=0.0)
    step = gradient * (step_size / (tl.sqrt(tl.sum(gradient * gradient, 1, keep_dims=True)) + gradient_floor))
    # The shift is summed apart from the codes: z_K - z_0 would lose a small step's digits.
    codes, shift = scratch + NET.codes_at + latents, scratch + NET.shift_at + latents
    tl.store(codes, tl.load(codes, mask=inside) + step, mask=inside)
    tl.store(shift, tl.load(shift, mask=inside) + step, mask=inside)
    tl.debug_barrier()


@triton.jit
def _decode(
    hidden: tl.tensor, fired: tl.tensor, scale: tl.tensor, weights: tl.tensor, scratch: tl.tensor,
    NET: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    for first in range(0, NET.hidden, 128):
        columns = first + tl.arange(0, 128)[None, :]
        inside = columns < NET.hidden
        change = _product(
            scratch + NET.shift_at, weights + NET.decoder, columns, inside, NET.latents, NET.padded_hidden, PRECISION
        )
        state = tl.load(hidden + columns, mask=fired & inside).to(tl.float32) + change * scale
        if hidden.dtype.element_ty == tl.float16:
            state = tl.minimum(tl.maximum(state, -65504.0), 65504.0)
        tl.store(hidden + columns, state.to(hidden.dtype.element_ty), mask=fired & inside)


@triton.jit
def _keep(hidden: tl.tensor, residual: tl.tensor, kept: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> None:
    for first in range(0, SIZE, 128):
        columns = first + tl.arange(0, 128)[None, :]
        inside = wanted & (columns < SIZE)
        state = tl.load(hidden + columns, mask=inside).to(tl.float32)
        if residual is not None:
            state += tl.load(residual + columns, mask=inside).to(tl.float32)
        tl.store(kept + columns, state, mask=inside)


@triton.jit(do_not_specialize=["row_count", "kept_rows"])
def step_kernel(
    hidden: tl.tensor, residual: tl.tensor, settings: tl.tensor, confidence: tl.tensor, results: tl.tensor,
    kept: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row_count: int, kept_rows: int,
    hidden_stride: int, residual_stride: int,
    gradient_floor: float, NET: tl.constexpr, LAYERS: tl.constexpr, UNIT_NORM: tl.constexpr,
    RELATIVE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """For each row that is not off, with h = hidden + residual:

    z = encode(h);  reward = sigmoid(value(z))
    fired = steering and (reward < reward_threshold or confidence < confidence_threshold)
    if fired, `steps` times:  z += step_size * g / (|g| + floor),  g = d guide / dz
    hidden += (z_K - z_0) decoder, times |h - mean| if relative
    """
    lanes = tl.arange(0, ROWS)[:, None]
    scratch += (tl.program_id(0) * ROWS + lanes) * NET.scratch_width
    first = tl.program_id(0) * ROWS
    while first < row_count:
        rows = first + lanes
        present = rows < row_count
        setting = settings + rows * SETTING_COLUMNS
        mode = tl.load(setting, mask=present, other=OFF)
        active = (mode != OFF) & (mode != KEEP)
        reward = tl.zeros((ROWS, 1), tl.float32)
        fired = tl.zeros((ROWS, 1), tl.int1)
        states = hidden + rows.to(tl.int64) * hidden_stride
        residuals = None if residual is None else residual + rows.to(tl.int64) * residual_stride
        if tl.max(mode) == KEEP:
            index = tl.load(setting + 1, mask=mode == KEEP, other=-1.0)
            wanted = (index >= 0) & (index < kept_rows)
            _keep(states, residuals, kept + index.to(tl.int64) * NET.hidden, wanted, NET.hidden)
        if tl.max(active.to(tl.int32)) > 0:
            distance = _encode(states, residuals, active, weights, scratch, NET, UNIT_NORM, PRECISION)
            reward = tl.where(active, tl.sigmoid(_forward(weights, scratch, NET, LAYERS, PRECISION)), 0.0)
            unsure = tl.load(confidence + rows, mask=active, other=1.0) < tl.load(setting + 4, mask=active, other=0.0)
            fired = (mode == STEER) & ((reward < tl.load(setting + 3, mask=active, other=0.0)) | unsure)
            steps = tl.load(setting + 2, mask=fired, other=0.0).to(tl.int32)
            most_steps = tl.max(steps)
            done = 0
            while done < most_steps:
                if done > 0:
                    _forward(weights, scratch, NET, LAYERS, PRECISION)
                step_size = tl.load(setting + 1, mask=done < steps, other=0.0)
                _climb(weights, scratch, step_size, gradient_floor, NET, LAYERS, PRECISION)
                done += 1
            if most_steps > 0:
                scale = distance if RELATIVE else tl.full((ROWS, 1), 1.0, tl.float32)
                _decode(states, fired, scale, weights, scratch, NET, PRECISION)
            tl.debug_barrier()
        tl.store(results + rows * RESULT_COLUMNS, reward, mask=present)
        tl.store(results + rows * RESULT_COLUMNS + 1, fired.to(tl.float32), mask=present)
        first += tl.num_programs(0) * ROWS


class FusedStep:
    """Launches `step_kernel`. A call allocates nothing and reads nothing back, so graphs can capture it."""

    def __init__(
        self,
        weights: Tensor,
        layout: Layout,
        layers: tuple[LayerLayout, ...],
        unit_norm: bool,
        relative: bool,
        gradient_floor: float,
    ) -> None:
        self.weights, self.gradient_floor = weights, gradient_floor
        self.scratch = weights.new_zeros(MAX_PROGRAMS * ROWS.value, layout.scratch_width)
        self.shape = {"NET": layout, "LAYERS": layers, "UNIT_NORM": unit_norm, "RELATIVE": relative}

    def __call__(
        self, hidden: Tensor, residual: Tensor | None, settings: Tensor, confidence: Tensor, results: Tensor,
        kept: Tensor, compile_only: bool = False,
    ) -> Any:  # fmt: skip
        """States are [rows, hidden]; settings, confidence and results are contiguous fp32, a row each."""
        if hidden.stride(1) != 1 or (residual is not None and residual.stride(1) != 1):
            raise ValueError("the fused step needs states whose last dimension is contiguous")
        programs = min(triton.cdiv(len(hidden), ROWS.value), MAX_PROGRAMS)
        # TF32 rounds no more than a 16-bit state does, but fp32 states need IEEE products.
        precision = "ieee" if hidden.dtype == torch.float32 else "tf32"
        with torch.cuda.device_of(hidden):
            return step_kernel.run(
                hidden, residual, settings, confidence, results, kept, self.weights, self.scratch, len(hidden),
                len(kept), hidden.stride(0), 0 if residual is None else residual.stride(0), self.gradient_floor,
                **self.shape, PRECISION=precision, **LAUNCH_OPTIONS, grid=(programs,), warmup=compile_only,
            )  # fmt: skip
