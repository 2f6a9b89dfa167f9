"""Choosing the tokens to leave alone. Training charges for each correction, so a needless one has a short gradient."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lrs.core.network import Network


def gated(network: Network, traces: Iterable[Tensor], steered_share: float) -> Network:
    """The network that steers `steered_share` of these states: those with the longest gradients."""
    if steered_share == 1:
        return replace(network, least_gradient=0.0)
    tapes = (network.reward.forward(network.sae.encode(states)[0])[1] for states in traces)
    lengths = torch.cat([network.reward.gradient(tape).norm(dim=-1) for tape in tapes])
    return replace(network, least_gradient=float(np.quantile(lengths.numpy(), 1 - steered_share)))
