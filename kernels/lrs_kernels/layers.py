"""The whole reward model, forwards and backwards, in one program.

Activations lie in the program's own rows of scratch, so registers do not grow with the network.
The layers are not inlined, for the reason given in `climb`.
"""

import triton
import triton.language as tl

from lrs_kernels import layout
from lrs_kernels.layout import LayerLayout
from lrs_kernels.shared import ROWS, Buffers, product, tile

LINEAR = tl.constexpr(layout.LINEAR)
RELU = tl.constexpr(layout.ACTIVATIONS.index("relu"))
NORM = tl.constexpr(layout.ACTIVATIONS.index("norm"))
NORM_EPSILON = tl.constexpr(layout.NORM_EPSILON)


@triton.constexpr_function
def layer_at(layers: tuple[LayerLayout, ...], index: int) -> LayerLayout:
    """Triton 3.6 drops a named tuple's field names inside another tuple. Past the end is a layer with no skip."""
    return LayerLayout(*layers[index if index < len(layers) else 0])


@triton.constexpr_function
def _whole(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _own_rows(at: Buffers, NET: tl.constexpr) -> tl.tensor:
    return at.activations + (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * NET.activations_width


@triton.jit
def activate(summed: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """ReLU or SiLU, and its slope."""
    if ACTIVATION == RELU:
        gate = tl.where(summed > 0, 1.0, 0.0)
        slope = gate
    else:
        gate = 1 / (1 + tl.exp(-summed))
        slope = gate * (1 + summed * (1 - gate))
    return summed * gate, slope


@triton.jit
def _save_output(summed: tl.tensor, columns: tl.tensor, scratch: tl.tensor, LAYER: tl.constexpr) -> None:
    """Apply the activation, and save what its gradient needs. A norm waits for its whole row."""
    if LAYER.activation == NORM:
        if columns.shape[1] >= LAYER.width:
            mean = tl.sum(summed, 1, keep_dims=True) / LAYER.true_width
            centred = tl.where(columns < LAYER.true_width, summed - mean, 0.0)
            inverse_std = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / LAYER.true_width + NORM_EPSILON)
            tl.store(scratch + LAYER.saved_at, inverse_std)
            summed = centred * inverse_std
    elif LAYER.activation != LINEAR:
        summed, slope = activate(summed, LAYER.activation)
        tl.store(scratch + LAYER.saved_at + columns, slope)
    tl.store(scratch + LAYER.output_at + columns, summed, mask=columns < LAYER.width)


@triton.jit
def _save_gradient(above: tl.tensor, columns: tl.tensor, scratch: tl.tensor, LAYER: tl.constexpr) -> None:
    """From the gradient at a layer's output to that at its sum. A norm's is (dy - mean dy - y mean(y dy)) / std."""
    if LAYER.activation == NORM:
        if columns.shape[1] >= LAYER.width:
            inside = columns < LAYER.true_width
            normed = tl.load(scratch + LAYER.output_at + columns, mask=inside, other=0.0)
            inverse_std = tl.load(scratch + LAYER.saved_at)
            drift = tl.sum(above, 1, keep_dims=True) + normed * tl.sum(above * normed, 1, keep_dims=True)
            above = tl.where(inside, (above - drift / LAYER.true_width) * inverse_std, 0.0)
    elif LAYER.activation != LINEAR:
        above *= tl.load(scratch + LAYER.saved_at + columns)
    tl.store(scratch + LAYER.gradient_at + columns, above, mask=columns < LAYER.width)


@triton.jit
def _finish(scratch: tl.tensor, LAYER: tl.constexpr, TILE: tl.constexpr, BACKWARD: tl.constexpr) -> None:
    """Let every thread see a layer's tiles, and apply a norm that is wider than one."""
    tl.debug_barrier()
    if LAYER.activation == NORM and LAYER.width > TILE:
        columns = tl.arange(0, _whole(LAYER.width))[None, :]
        inside = columns < LAYER.width
        if BACKWARD:
            _save_gradient(tl.load(scratch + LAYER.gradient_at + columns, inside, 0.0), columns, scratch, LAYER)
        else:
            _save_output(tl.load(scratch + LAYER.output_at + columns, inside, 0.0), columns, scratch, LAYER)
        tl.debug_barrier()


@triton.jit
def _rows_times(
    source: tl.tensor, matrix: tl.tensor, DEPTH: tl.constexpr, STRIDE: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    """Rows of scratch times the columns that start at `matrix`."""
    total = tl.full((ROWS, matrix.shape[1]), 0.0, tl.float32)
    for start in range(0, DEPTH, tile(DEPTH, TILES.layer_depth)):
        depth = start + tl.arange(0, tile(DEPTH, TILES.layer_depth))
        weights = tl.load(matrix + depth[:, None] * STRIDE)
        total += product(tl.load(source + depth[None, :]), weights)
    return total


@triton.jit(noinline=True)
def _layer_forward(
    at: Buffers, NET: tl.constexpr,
    LAYER: tl.constexpr, BELOW: tl.constexpr, SKIPPED_FROM: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    width: tl.constexpr = tile(LAYER.width, TILES.layer_width)
    scratch = _own_rows(at, NET)
    scale = tl.load(at.vectors + LAYER.scale)
    for first in range(0, LAYER.width, width):
        columns = first + tl.arange(0, width)[None, :]
        bias = tl.load(at.vectors + LAYER.bias + columns)
        matrix = at.matrices + LAYER.matrix + columns * BELOW.width
        summed = _rows_times(scratch + BELOW.output_at, matrix, BELOW.width, 1, TILES) * scale + bias
        if LAYER.skip >= 0:
            summed += tl.load(at.vectors + LAYER.skip + columns) * tl.load(scratch + SKIPPED_FROM.output_at + columns)
        _save_output(summed, columns, scratch, LAYER)
    _finish(scratch, LAYER, width, False)


@triton.jit(noinline=True)
def _layer_backward(
    at: Buffers, NET: tl.constexpr,
    LAYER: tl.constexpr, ABOVE: tl.constexpr, SKIPPED_TO: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    width: tl.constexpr = tile(LAYER.width, TILES.layer_width)
    scratch = _own_rows(at, NET)
    scale = tl.load(at.vectors + ABOVE.scale)
    for first in range(0, LAYER.width, width):
        columns = first + tl.arange(0, width)[None, :]
        matrix = at.matrices + ABOVE.matrix + columns
        above = _rows_times(scratch + ABOVE.gradient_at, matrix, ABOVE.width, LAYER.width, TILES) * scale
        if SKIPPED_TO.skip >= 0:
            above += tl.load(at.vectors + SKIPPED_TO.skip + columns) * tl.load(
                scratch + SKIPPED_TO.gradient_at + columns
            )
        _save_gradient(above, columns, scratch, LAYER)
    _finish(scratch, LAYER, width, True)


@triton.jit(noinline=True)
def _guide_backward(at: Buffers, NET: tl.constexpr, LAST: tl.constexpr, TILES: tl.constexpr) -> None:
    width: tl.constexpr = tile(LAST.width, TILES.layer_width)
    scratch = _own_rows(at, NET)
    for first in range(0, LAST.width, width):
        columns = first + tl.arange(0, width)[None, :]
        _save_gradient(
            tl.broadcast_to(tl.load(at.vectors + NET.guide + columns), (ROWS, width)), columns, scratch, LAST
        )
    _finish(scratch, LAST, width, True)


@triton.jit
def save_codes(at: Buffers, codes: tl.tensor, NET: tl.constexpr, LAYERS: tl.constexpr) -> None:
    _save_output(codes, tl.arange(0, NET.latents)[None, :], _own_rows(at, NET), layer_at(LAYERS, 0))
    tl.debug_barrier()


@triton.jit(noinline=True)
def forward(at: Buffers, NET: tl.constexpr, LAYERS: tl.constexpr, TILES: tl.constexpr) -> None:
    for index in tl.static_range(1, len(LAYERS)):
        _layer_forward(
            at, NET, layer_at(LAYERS, index), layer_at(LAYERS, index - 1), layer_at(LAYERS, index - 2), TILES
        )


@triton.jit
def value_logit(at: Buffers, NET: tl.constexpr, LAST: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    """Of the last forward pass, and without its bias."""
    width: tl.constexpr = tile(LAST.width, TILES.layer_width)
    features, terms = _own_rows(at, NET) + LAST.output_at, tl.full((ROWS, width), 0.0, tl.float32)
    for first in range(0, LAST.width, width):
        columns = first + tl.arange(0, width)[None, :]
        terms += tl.load(features + columns) * tl.load(at.vectors + NET.value_weight + columns)
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit(noinline=True)
def backward(at: Buffers, NET: tl.constexpr, LAYERS: tl.constexpr, TILES: tl.constexpr) -> None:
    _guide_backward(at, NET, layer_at(LAYERS, -1), TILES)
    for index in tl.static_range(len(LAYERS) - 2, -1, -1):
        _layer_backward(
            at, NET, layer_at(LAYERS, index), layer_at(LAYERS, index + 1), layer_at(LAYERS, index + 2), TILES
        )


@triton.jit
def codes_gradient(at: Buffers, NET: tl.constexpr, LAYERS: tl.constexpr) -> tl.tensor:
    """Of the guide head, from the last backward pass."""
    return tl.load(_own_rows(at, NET) + layer_at(LAYERS, 0).gradient_at + tl.arange(0, NET.latents)[None, :])
