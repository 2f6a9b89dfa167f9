"""Finding a model's decoder layers, and changing a model in ways that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lrs.errors import LRSError


def decoder_layers(decoder: nn.Module, count: int) -> nn.ModuleList:
    """The outermost list of `count` blocks. Lists of experts and the like lie deeper."""
    found = [
        (name.count("."), module)
        for name, module in decoder.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    ]
    outermost = [module for depth, module in found if depth == min(depth for depth, _ in found)]
    if len(outermost) != 1:
        raise LRSError(f"cannot tell which modules of {type(decoder).__name__} are its {count} decoder layers")
    return outermost[0]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on one instance, then restore what the instance itself had, if anything."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def followed_by(forward: Callable[..., Any], action: Callable[[Any], object]) -> Callable[..., Any]:
    """`forward`, then `action` on its output.

    This stands in for a forward hook, which `torch.compile` would not notice coming or going.
    """

    def forward_then_act(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        action(output)
        return output

    functools.update_wrapper(forward_then_act, forward, updated=())
    return forward_then_act
