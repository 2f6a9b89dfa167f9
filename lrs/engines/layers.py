"""Finding a model's decoder layers, and changing a model in ways that can be undone."""

import copy
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from lrs.errors import LRSError

_rewiring = threading.Lock()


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


@dataclass
class _Link:
    method: Callable[..., Any]
    around: Callable[..., Any]
    is_own: bool
    """whether the instance, not its class, held the method"""

    def wrapper(self) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self.around(self.method, *args, **kwargs)

        # `deepcopy` would share a bare function with the copy, which must get its own, unwrapped method.
        # And `torch.compile` would tie its graphs to the identity of any callable object but a partial.
        wrapper = functools.update_wrapper(functools.partial(call), self.method, updated=())
        vars(wrapper).update(link=self, __deepcopy__=lambda memo: copy.deepcopy(self.method, memo))
        return wrapper


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Turn calls of a method into `around(method, ...)`. Threads may wrap and unwrap it in any order."""
    attributes = vars(owner)
    with _rewiring:
        link = _Link(getattr(owner, name), around, name in attributes)
        wrapper = attributes[name] = link.wrapper()
    try:
        yield
    finally:
        with _rewiring:
            outer = attributes.get(name)
            if outer is wrapper and link.is_own:
                attributes[name] = link.method
            elif outer is wrapper:
                del attributes[name]
            else:  # what lies on top may be another library's, and go on calling this
                link.around = operator.call
            while above := getattr(outer, "link", None):
                if above.method is wrapper:
                    above.method, above.is_own = link.method, link.is_own
                outer = above.method


def tapped(layer: nn.Module, action: Callable[[Any], object]) -> AbstractContextManager[None]:
    """Run `action` on each output of `layer` in this thread. Other threads may be using the model too."""
    here = threading.local()
    here.is_tapped = True

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if getattr(here, "is_tapped", False):
            action(output)
        return output

    return wrapped(layer, "forward", around)
