"""The reward model, as it is served: a stack of dense layers with a hand-derived gradient."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from lrs.core.products import linear
from lrs_kernels.layout import ACTIVATIONS, NORM_EPSILON

Tape = list[tuple[Tensor, ...]]


@dataclass(frozen=True)
class Dense:
    """`activation(weight x + bias + skip * x_before)`; `x_before` is the previous layer's input.

    `norm` is a LayerNorm with no gain or shift: those fold into the layers that follow.
    """

    weight: Tensor
    bias: Tensor
    activation: str
    """relu, silu or norm"""
    skip: Tensor | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}")

    @functools.cached_property
    def transposed(self) -> Tensor:
        return self.weight.T.contiguous()


@dataclass(frozen=True)
class RewardModel:
    """Two linear heads on shared layers: `value` ranks a state, and `guide` is what steering climbs.

    In a plain classifier, such as the paper's, the two heads are equal.
    """

    layers: tuple[Dense, ...]
    value: Tensor
    value_bias: Tensor
    guide: Tensor
    input_norm: bool = False

    def forward(self, codes: Tensor) -> tuple[Tensor, Tape]:
        """The last layer's output, and what `gradient` needs from each activation."""
        tape: Tape = []
        features = before = _activate("norm", codes, tape) if self.input_norm else codes
        for layer in self.layers:
            summed = linear(features, layer.weight, layer.bias)
            if layer.skip is not None:
                summed.addcmul_(layer.skip, before)
            before, features = features, _activate(layer.activation, summed, tape)
        return features, tape

    def logit(self, features: Tensor) -> Tensor:
        return features @ self.value + self.value_bias

    def gradient(self, tape: Tape) -> Tensor:
        """The gradient of the guide head at the codes. Autograd can differentiate it again."""
        gradient, skipped = self.guide, None
        for layer, saved in zip(reversed(self.layers), reversed(tape), strict=False):
            at_sum = _backward(layer.activation, gradient, saved)
            gradient = linear(at_sum, layer.transposed)
            if skipped is not None:
                gradient.addcmul_(*skipped)
            skipped = None if layer.skip is None else (at_sum, layer.skip)
        return _backward("norm", gradient, tape[0]) if self.input_norm else gradient


def _activate(activation: str, summed: Tensor, tape: Tape) -> Tensor:
    if activation == "norm":
        normed, mean, inverse_std = torch.native_layer_norm(summed, summed.shape[-1:], None, None, NORM_EPSILON)
        tape.append((summed, mean, inverse_std))
        return normed
    tape.append((summed,))
    return summed.relu_() if activation == "relu" else silu(summed)


def _backward(activation: str, gradient: Tensor, saved: tuple[Tensor, ...]) -> Tensor:
    summed, *statistics = saved
    if activation == "relu":
        return torch.ops.aten.threshold_backward.default(gradient, summed, 0)
    if activation == "silu":
        gate = summed.sigmoid()
        return gradient * torch.addcmul(gate, gate, summed - summed * gate)
    return torch.ops.aten.native_layer_norm_backward.default(
        gradient.expand_as(summed), summed, summed.shape[-1:], *statistics, None, None, (True, False, False)
    )[0]
