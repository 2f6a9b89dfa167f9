"""The torch step beside an autograd hook of the paper's design and `torch.compile`, on a CPU."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.timing import in_turns, microseconds, ratio, show, show_machine
from lrs.core.network import Network
from lrs.core.paper import PaperRewardModel
from lrs.core.settings import Settings
from lrs.core.site import Site
from tests.synthetic import default_network, paper_network

HIDDEN = 3584
STEP_SIZE = 1e-3  # small, because the same states are corrected again and again


def autograd_hook(network: Network, transformer: PaperRewardModel, hidden: Tensor, steps: int) -> None:
    """The unfolded Transformer, a gate read on the host, and autograd. Unlike the paper's code, it is batched."""
    start, _ = network.sae.encode(hidden)
    with torch.no_grad():
        steered = transformer(start[:, None]).sigmoid() < 2
    if steered.any():
        codes = start
        for _ in range(steps):
            codes = codes.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(transformer(codes[:, None]).sum(), codes)
            codes = codes.detach() + STEP_SIZE * gradient / (gradient.norm(dim=-1, keepdim=True) + 1e-8)
        hidden += (steered * ((codes - start) @ network.decoder)).to(hidden.dtype)


def masked_step(network: Network, hidden: Tensor, steps: int, residual: Tensor | None = None) -> Tensor:
    """The folded step with no branch on data, for `torch.compile`."""
    codes, distance = network.sae.encode(hidden if residual is None else hidden + residual)
    features, tape = network.reward.forward(codes)
    reward = network.reward.logit(features).sigmoid()
    corrected = hidden + network.correction(codes, distance, tape, [STEP_SIZE] * steps)
    hidden.copy_(torch.where(reward[:, None] < 2, corrected, hidden))
    return reward


def time_one(recipe: str, batch: int) -> None:
    steps = 2 if recipe == "paper" else 1
    network, transformer = paper_network(HIDDEN) if recipe == "paper" else (default_network(HIDDEN), None)
    hidden = torch.randn(batch, HIDDEN, dtype=torch.bfloat16)
    site = Site(network, hidden.device, batch)
    site.settings[:] = torch.tensor(Settings(step_size=STEP_SIZE, steps=steps).row())
    torch.compiler.reset()
    rivals: dict[str, Callable[[], object]] = {
        "lrs": lambda: torch.ops.lrs.step(hidden, None, site.key),
        "compiled": torch.no_grad()(torch.compile(lambda: masked_step(network, hidden, steps), dynamic=False)),
    }
    if transformer is not None:
        rivals["hook"] = lambda: autograd_hook(network, transformer, hidden, steps)
    times = in_turns(rivals, rounds=15, calls=20 if batch < 256 else 4)
    ratios = {f"{name}_over_lrs": ratio(times, name, "lrs") for name in rivals if name != "lrs"}
    show(recipe=recipe, batch=batch, steps=steps, backend=site.backend, **microseconds(times), **ratios)


def main(batches: list[int]) -> None:
    show_machine()
    for recipe in ("paper", "default"):
        for batch in batches:
            time_one(recipe, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    main(parser.parse_args().batches)
