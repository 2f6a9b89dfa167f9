"""The step by plain autograd, written from its definition: the oracle for both implementations."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lrs.core.network import Network, moved

Heads = Callable[[Tensor], tuple[Tensor, Tensor]]


def reference_step(
    network: Network, states: Tensor, step_size: float, steps: int, heads: Heads | None = None
) -> tuple[Tensor, Tensor]:
    """`(reward, correction)` of every row, in fp64 on the CPU. Of the gates, only `least_gradient` applies.

    `heads` maps codes to value and guide logits, for a reward model that is not folded.
    """
    network = moved(network, "cpu", torch.float64)

    def served_heads(codes: Tensor) -> tuple[Tensor, Tensor]:
        features, _ = network.reward.forward(codes)
        return network.reward.logit(features), features @ network.reward.guide

    heads = heads or served_heads
    start, distance = replace(network.sae, most_active=None).encode(states.cpu())
    if network.sae.most_active is not None:
        order = start.where(start != 0, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        start = start.scatter(-1, order[..., network.sae.most_active :], 0.0)
    codes, lengths = start, []
    for _ in range(steps):
        with torch.enable_grad():
            codes = codes.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(heads(codes)[1].sum(), codes)
        lengths.append(gradient.norm(dim=-1, keepdim=True))
        codes = codes.detach() + step_size * gradient / (lengths[-1] + network.gradient_floor)
    correction = (codes - start).masked_fill(lengths[0] < network.least_gradient, 0) @ network.decoder
    return heads(start)[0].detach().sigmoid(), correction * distance if network.relative else correction
