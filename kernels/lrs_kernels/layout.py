"""How a network's weights and activations are laid out in flat buffers for the kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

OFF, SCORE, STEER = 0, 1, 2
KEEP = 3
"""the row `(KEEP, index, 0, ...)` only copies its state to `kept[index]`, if there is such a row"""
SETTING_COLUMNS = 6  # mode, step size, steps, reward threshold, confidence threshold, row of `pushes` or 0
RESULT_COLUMNS = 2  # reward, steered
ACTIVATIONS = ("relu", "silu", "norm")
NORM_EPSILON = 1e-5
NORM_FLOOR = 1e-8
MAX_LATENTS = 512
MAX_WIDTH = 2048
ALIGNMENT = 32
LINEAR = -1
"""in place of an index into `ACTIVATIONS`, for codes that are not normalised"""


class DenseLayer(Protocol):
    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...
    @property
    def activation(self) -> str: ...
    @property
    def skip(self) -> Tensor | None: ...


class LayerLayout(NamedTuple):
    """Layer 0 is the codes themselves, and has no weights."""

    width: int
    true_width: int
    activation: int
    # Offsets into a row of activations.
    output_at: int
    saved_at: int
    gradient_at: int
    # An offset into the matrices, then offsets into the vectors; -1 for none.
    matrix: int = -1
    scale: int = -1
    bias: int = -1
    skip: int = -1


class Layout(NamedTuple):
    """Weights are padded with zeros to whole tiles, so inner loops need no masks."""

    hidden: int
    padded_hidden: int
    latents: int
    most_active: int
    """0 for no limit"""
    activations_width: int
    # Offsets into the matrices. The layers' lie between these two.
    encoder: int
    decoder: int
    # Offsets into the vectors. The mean is last.
    encoder_scale: int
    decoder_scale: int
    encoder_bias: int
    threshold: int
    value_weight: int
    """not `value`, which a Triton constant has itself"""
    value_bias: int
    guide: int
    least_gradient: int
    """-1 for none"""
    mean: int


class Packed(NamedTuple):
    matrices: Tensor
    """each is [outputs, inputs], and divided by a power of two, its scale, so that it fits fp16"""
    vectors: Tensor
    layout: Layout
    layers: tuple[LayerLayout, ...]


def padded(size: int, block: int) -> int:
    """The next power of two, or the next multiple of `block` if that is less."""
    return max(ALIGNMENT, min(1 << (size - 1).bit_length(), -(-size // block) * block))


def _append(parts: list[Tensor], tensor: Tensor, *shape: int) -> int:
    margins = [margin for size, full in zip(tensor.shape, shape, strict=True) for margin in (full - size, 0)]
    parts.append(pad(tensor.float(), margins[::-1]).flatten())
    return sum(part.numel() for part in parts[:-1])


def pack(
    *,
    mean: Tensor,
    encoder: Tensor,
    encoder_bias: Tensor,
    threshold: Tensor,
    most_active: int | None,
    decoder: Tensor,
    input_norm: bool,
    layers: Sequence[DenseLayer],
    value: Tensor,
    value_bias: Tensor,
    guide: Tensor,
    least_gradient: float,
) -> Packed:
    """`encoder` and `decoder` are [latents, hidden]."""
    matrices: list[Tensor] = []
    vectors: list[Tensor] = []
    placed: list[LayerLayout] = []

    def store(vector: Tensor, size: int = ALIGNMENT) -> int:
        return _append(vectors, vector.reshape(-1), size)

    def store_matrix(matrix: Tensor, *shape: int) -> tuple[int, int]:
        scale = 2.0 ** math.frexp(matrix.abs().max().item())[1]
        return _append(matrices, matrix / scale, *shape), store(mean.new_tensor(scale))

    def reserve(width: int, true_width: int, activation: int) -> LayerLayout:
        start = 3 * sum(layer.width for layer in placed)
        return LayerLayout(width, true_width, activation, start, start + width, start + 2 * width)

    latents, padded_hidden = padded(len(encoder), MAX_LATENTS), padded(len(mean), 1024)
    encoder_at, encoder_scale = store_matrix(encoder, latents, padded_hidden)
    placed.append(reserve(latents, len(encoder), ACTIVATIONS.index("norm") if input_norm else LINEAR))
    for layer in layers:
        # A skip adds the output of the layer before last, so both must be padded alike.
        width = padded(len(layer.bias), 128) if layer.skip is None else placed[-2].width
        matrix, scale = store_matrix(layer.weight, width, placed[-1].width)
        skip = -1 if layer.skip is None else store(layer.skip, width)
        place = reserve(width, len(layer.bias), ACTIVATIONS.index(layer.activation))
        placed.append(place._replace(matrix=matrix, scale=scale, bias=store(layer.bias, width), skip=skip))
    decoder_at, decoder_scale = store_matrix(decoder.T, padded_hidden, latents)
    layout = Layout(
        hidden=len(mean),
        padded_hidden=padded_hidden,
        latents=latents,
        most_active=most_active if most_active and most_active < len(encoder) else 0,
        activations_width=3 * sum(layer.width for layer in placed),
        encoder=encoder_at,
        decoder=decoder_at,
        encoder_scale=encoder_scale,
        decoder_scale=decoder_scale,
        encoder_bias=store(encoder_bias, latents),
        threshold=store(threshold, latents),
        value_weight=store(value, placed[-1].width),
        value_bias=store(value_bias),
        guide=store(guide, placed[-1].width),
        least_gradient=store(mean.new_tensor(least_gradient)) if least_gradient else -1,
        mean=store(mean, padded_hidden),
    )
    return Packed(torch.cat(matrices), torch.cat(vectors), layout, tuple(placed))
