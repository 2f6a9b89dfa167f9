"""The weights that rounds train: a sparse SAE, and one reward model whose gradient is the steering."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lrs.core.network import Network, moved
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import SAE

UNITS = 512
GRADIENT_FLOOR = 1.0
"""for codes whose mean square is 1"""


class Learner(nn.Module):
    """It trains on codes of unit size, and is served on raw ones."""

    def __init__(self, start: Network) -> None:
        super().__init__()
        (layer,) = start.reward.layers
        self.start, self.scale = start, start.gradient_floor / GRADIENT_FLOOR
        self.encoder = nn.Parameter(start.sae.encoder.clone())
        self.decoder = nn.Parameter(start.sae.decoder.clone())
        self.weight = nn.Parameter(layer.weight / self.scale)
        self.bias = nn.Parameter(layer.bias.clone())
        self.head = nn.Parameter(start.reward.value.clone())
        self.head_bias = nn.Parameter(start.reward.value_bias.clone())

    def network(self) -> Network:
        sae = replace(self.start.sae, encoder=self.encoder, decoder=normalize(self.decoder))
        layer = Dense(self.weight * self.scale, self.bias, "silu")
        return replace(self.start, sae=sae, reward=RewardModel((layer,), self.head, self.head_bias, self.head))


def idle_network(sae: SAE, states: Tensor) -> Network:
    """Its units come in pairs that cancel, so it changes nothing, and yet each has a gradient to learn from."""
    scale = float(sae.encode(states)[0].square().mean().rsqrt())
    weight = torch.randn(UNITS // 2, sae.latents).repeat(2, 1) * scale / sae.latents**0.5
    head = torch.tensor([0.1, -0.1]).repeat_interleave(UNITS // 2)
    reward = RewardModel((Dense(weight, torch.full((UNITS,), -1.0), "silu"),), head, torch.zeros(()), head)
    return moved(Network(sae, reward, gradient_floor=GRADIENT_FLOOR * scale), states.device)
