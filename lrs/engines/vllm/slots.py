"""A slot holds one bundle's weights on a worker. Graphs are captured with its buffers, so these never move."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lrs.core.bundle import Bundle
from lrs.core.network import Network, moved
from lrs.core.site import Site, build_step
from lrs.errors import LRSError


def _tensor_pairs(old: Any, new: Any, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Everything but a tensor's values is fixed in a captured launch, and so must be equal."""
    if isinstance(old, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        yield old, new
    elif isinstance(old, dict) and old.keys() == new.keys():
        for key in old:
            yield from _tensor_pairs(old[key], new[key], key)
    elif isinstance(old, tuple | list) and len(old) == len(new):
        for parts in zip(old, new, strict=True):
            yield from _tensor_pairs(*parts, name)
    elif isinstance(old, Tensor | dict | tuple | list) or old != new:
        raise LRSError(
            f"its network has another shape than those that the server started with (the kernel's {name} differs): "
            "restart with this bundle in --latent-steering"
        )


def _with_floor(network: Network, floor: float) -> Network:
    """The same step, g / (|g| + floor), under the floor that a launch was captured with: g scales with the guide."""
    factor = floor / network.gradient_floor
    reward = replace(network.reward, guide=network.reward.guide * factor)
    return replace(network, reward=reward, gradient_floor=floor, least_gradient=network.least_gradient * factor)


class Slot:
    def __init__(self, site: Site, bundle: Bundle) -> None:
        self.site = site
        self._hold(bundle)

    def _hold(self, bundle: Bundle) -> None:
        self.bundle, self.gate = bundle, moved(bundle.scope_gate, self.site.settings.device)
        self.site.kept.fill_(torch.nan)

    def refill(self, bundle: Bundle) -> None:
        """A bundle that does not fit leaves the slot as it was."""
        site = self.site
        network = _with_floor(bundle.network, site.network.gradient_floor)
        step = build_step(network, site.settings.device, site.backend, len(site.settings))
        if site.backend == "torch":  # which no graph can capture
            site.step = step
        else:
            for old, new in list(_tensor_pairs(vars(site.step), vars(step), "step")):
                old.copy_(new)
        site.network = network
        self._hold(bundle)
