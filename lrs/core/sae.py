"""The sparse autoencoder, as it is served."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lrs.core.products import linear
from lrs_kernels.layout import MAX_LATENTS, NORM_FLOOR

KEEP_ALL = torch.finfo(torch.float32).min


def _is_among_largest(codes: Tensor, count: int) -> Tensor:
    """`topk` alone breaks ties differently on each device."""
    ranked = codes.masked_fill(codes == 0, -torch.inf)
    largest = ranked.topk(count).values
    last = largest[..., -1:]
    tied = ranked == last
    return (ranked > last) | (tied & (tied.cumsum(-1) <= (largest == last).sum(-1, keepdim=True)))


@dataclass(frozen=True)
class SAE:
    """Codes of a hidden state `h`:

        x = input_scale * (h - mean), divided by |h - mean| if `unit_norm`
        p = encoder (x - decoder_bias) + encoder_bias
        z = p where p > threshold, else 0
        of the z that are not 0, only the `most_active` largest stay; in a tie, the first

    One threshold per latent covers linear codes (`KEEP_ALL`), ReLU (0), JumpReLU and gated SAEs.
    """

    mean: Tensor
    encoder: Tensor
    """[latents, hidden]"""
    encoder_bias: Tensor
    threshold: Tensor
    decoder: Tensor
    """[latents, hidden]"""
    decoder_bias: Tensor
    feature_ids: Tensor
    """each latent's index in the SAE that this one was cut from"""
    unit_norm: bool = False
    input_scale: float = 1.0
    activation: str = "linear"
    """what `threshold` stands for: linear, relu, jumprelu, gated or topk"""
    top_k: int | None = None
    """latents kept per token while the SAE trained"""
    most_active: int | None = None
    """latents kept per token as it is served; None keeps all that pass the threshold"""

    @property
    def latents(self) -> int:
        return self.encoder.shape[0]

    @functools.cached_property
    def folded_bias(self) -> Tensor:
        return self.encoder_bias - self.encoder @ self.decoder_bias

    def inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's input `x`, and `|h - mean|`."""
        centred, distance, scale = self._centred(hidden)
        return centred * scale, distance

    def _centred(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        centred = hidden.to(self.mean.dtype, copy=True).sub_(self.mean)
        distance = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
        return (
            centred,
            distance,
            self.input_scale / distance.clamp_min(NORM_FLOOR) if self.unit_norm else self.input_scale,
        )

    def pre_activations(self, inputs: Tensor) -> Tensor:
        return linear(inputs - self.decoder_bias, self.encoder, self.encoder_bias)

    def encode(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The codes `z`, and `|h - mean|`."""
        centred, distance, scale = self._centred(hidden)
        codes = linear(centred, self.encoder) * scale + self.folded_bias  # the codes are narrower than the state
        if self.activation != "linear":
            codes = codes * (codes > self.threshold)
        if self.most_active is not None and self.most_active < self.latents:
            codes = codes * _is_among_largest(codes.detach(), self.most_active)
        return codes, distance

    def dense(self, by_id: Mapping[int, float]) -> Tensor:
        """Values given by feature id, as one per latent, then zeros up to the most latents that any bundle has."""
        values = [by_id.get(feature, 0.0) for feature in self.feature_ids.tolist()]
        return torch.tensor(values + [0.0] * (MAX_LATENTS - len(values)), dtype=torch.float32, device="cpu")

    def cut(self, latents: Tensor) -> SAE:
        """The same SAE with only the given latents."""
        per_latent = ("encoder", "encoder_bias", "threshold", "decoder", "feature_ids")
        return replace(self, **{name: getattr(self, name)[latents] for name in per_latent})
