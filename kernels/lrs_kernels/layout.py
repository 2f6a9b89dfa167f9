"""How a network's weights and activations are laid out in two flat buffers for the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

OFF, SCORE, STEER = 0, 1, 2
KEEP = 3
"""the row `(KEEP, index, 0, 0, 0)` only copies its state to `kept[index]`, if there is such a row"""
SETTING_COLUMNS = 5  # mode, step size, steps, reward threshold, confidence threshold
RESULT_COLUMNS = 2  # reward, fired
ACTIVATIONS = ("relu", "silu", "norm")
NORM_EPSILON = 1e-5
NORM_FLOOR = 1e-8
MAX_LATENTS = 512
MAX_WIDTH = 2048
ALIGNMENT = 32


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
    """Sizes, then offsets into the weights, then offsets into a row of scratch."""

    inputs: int
    outputs: int
    true_outputs: int
    activation: int
    weight: int
    transposed: int
    bias: int
    skip: int
    """-1 for none"""
    input_at: int
    output_at: int
    saved_at: int
    gradient_at: int
    input_gradient_at: int
    skip_from: int
    next_skip: int = -1
    """the next layer's skip, which carries gradient to this layer's input"""
    next_gradient_at: int = -1


class Layout(NamedTuple):
    """Every size but `hidden` is padded with zeros to `ALIGNMENT`, so inner loops need no masks."""

    hidden: int
    padded_hidden: int
    latents: int
    true_latents: int
    features: int
    mean: int
    encoder: int
    encoder_bias: int
    threshold: int
    decoder: int
    value_weight: int
    """not `value`, which a Triton constant has itself"""
    value_bias: int
    guide: int
    codes_at: int
    shift_at: int
    input_at: int
    """where the first layer reads: the codes, or their normalised copy"""
    saved_at: int
    gradient_at: int
    features_at: int
    features_gradient_at: int
    scratch_width: int


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(
    *,
    mean: Tensor,
    encoder: Tensor,
    encoder_bias: Tensor,
    threshold: Tensor,
    decoder: Tensor,
    input_norm: bool,
    layers: Sequence[DenseLayer],
    value: Tensor,
    value_bias: Tensor,
    guide: Tensor,
) -> tuple[Tensor, Layout, tuple[LayerLayout, ...]]:
    """One fp32 weight buffer and its layout. `encoder` and `decoder` are [latents, hidden]."""
    parts: list[Tensor] = []
    scratch_sizes: list[int] = []

    def store(tensor: Tensor) -> int:
        margins = [margin for size in reversed(tensor.shape) for margin in (0, padded(size) - size)]
        parts.append(pad(tensor.float(), margins).flatten())
        return sum(part.numel() for part in parts[:-1])

    def reserve(size: int) -> int:
        scratch_sizes.append(padded(size))
        return sum(scratch_sizes[:-1])

    latents, hidden = encoder.shape
    codes_at = reserve(latents)
    values_at = [reserve(latents) if input_norm else codes_at]
    gradients_at = [reserve(latents)]
    placed: list[LayerLayout] = []
    for index, layer in enumerate(layers):
        outputs, inputs = layer.weight.shape
        values_at.append(reserve(outputs))
        gradients_at.append(reserve(outputs))
        skip = -1 if layer.skip is None else store(layer.skip)
        if skip >= 0:
            placed[-1] = placed[-1]._replace(next_skip=skip, next_gradient_at=gradients_at[-1])
        placed.append(
            LayerLayout(
                inputs=padded(inputs),
                outputs=padded(outputs),
                true_outputs=outputs,
                activation=ACTIVATIONS.index(layer.activation),
                # Stored both ways round, so that both passes read along rows.
                weight=store(layer.weight),
                transposed=store(layer.weight.T),
                bias=store(layer.bias),
                skip=skip,
                input_at=values_at[index],
                output_at=values_at[-1],
                saved_at=reserve(outputs),
                gradient_at=gradients_at[-1],
                input_gradient_at=gradients_at[index],
                skip_from=values_at[index - 1],
            )
        )
    layout = Layout(
        hidden=hidden,
        padded_hidden=padded(hidden),
        latents=padded(latents),
        true_latents=latents,
        features=placed[-1].outputs,
        mean=store(mean),
        encoder=store(encoder.T),
        encoder_bias=store(encoder_bias),
        threshold=store(threshold),
        decoder=store(decoder),
        value_weight=store(value),
        value_bias=store(value_bias.reshape(1)),
        guide=store(guide),
        codes_at=codes_at,
        shift_at=reserve(latents),
        input_at=values_at[0],
        saved_at=reserve(1),
        gradient_at=gradients_at[0],
        features_at=values_at[-1],
        features_gradient_at=gradients_at[-1],
        scratch_width=sum(scratch_sizes),
    )
    return torch.cat(parts), layout, tuple(placed)
