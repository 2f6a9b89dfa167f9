"""Seeded random networks of both recipes' shapes, for checks and benchmarks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import normalize

from lrs.core.network import Network
from lrs.core.paper import PaperRewardModel
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import KEEP_ALL, SAE


def random_sae(hidden_size: int, latents: int, unit_norm: bool) -> SAE:
    return SAE(
        mean=torch.randn(hidden_size) * 0.1,
        encoder=normalize(torch.randn(latents, hidden_size)),
        encoder_bias=torch.randn(latents) * 0.01,
        threshold=torch.full((latents,), KEEP_ALL),
        decoder=normalize(torch.randn(latents, hidden_size)),
        decoder_bias=torch.randn(hidden_size) * 0.01,
        feature_ids=torch.arange(latents),
        unit_norm=unit_norm,
        input_scale=1.0 if unit_norm else 0.7,
    )


def paper_network(hidden_size: int, latents: int = 10, seed: int = 0) -> tuple[Network, PaperRewardModel]:
    """The folded network, and the Transformer that it was folded from."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformer = PaperRewardModel(latents).eval().requires_grad_(False)
        # Fresh LayerNorms are the identity, which would hide a wrong fold.
        for parameter in transformer.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.02))
        return Network(random_sae(hidden_size, latents, True), transformer.folded(), relative=False), transformer


def default_network(hidden_size: int, latents: int = 256, width: int = 640, seed: int = 0) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layer = Dense(torch.randn(width, latents) / latents**0.5, torch.randn(width) * 0.3, "silu")
        value, guide = torch.randn(2, width) * 3 / width**0.5
        return Network(random_sae(hidden_size, latents, False), RewardModel((layer,), value, torch.tensor(0.1), guide))


def sparse_network(hidden_size: int, latents: int = 512, width: int = 512, most_active: int = 32) -> Network:
    network = default_network(hidden_size, latents, width)
    return replace(network, sae=replace(network.sae, most_active=most_active))


RECIPES: dict[str, Callable[[int], Network]] = {
    "paper": lambda hidden_size: paper_network(hidden_size)[0],
    "default": default_network,
    "widest": lambda hidden_size: default_network(hidden_size, latents=512),
    "sparse": lambda hidden_size: replace(sparse_network(hidden_size), least_gradient=1e-6),
}
