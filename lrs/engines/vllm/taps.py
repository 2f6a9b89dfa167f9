"""Putting the op after a decoder layer, in whichever form that layer returns its state."""

from __future__ import annotations

import dis
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from lrs.core.site import split_output
from lrs.engines.layers import followed_by

_taps: weakref.WeakValueDictionary[str, Tap] = weakref.WeakValueDictionary()


def carries_residual(layer_class: type[nn.Module]) -> bool:
    """Whether the state between such layers is `hidden + residual`.

    Granite and Cohere layers return a residual too, but `hidden` already includes it. The
    difference is whether the next layer reads the residual before it overwrites it.
    """
    forward = inspect.unwrap(layer_class.forward)
    if "residual" not in inspect.signature(forward).parameters:
        return False
    for instruction in dis.get_instructions(forward):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if "residual" in names and ("FAST" in instruction.opname or instruction.opname.endswith("DEREF")):
            # Python 3.13 joins two steps in one, such as STORE_FAST_LOAD_FAST.
            steps = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
            return steps[names.index("residual")] == "LOAD"
    return False


def rank_difference(states: Tensor) -> float:
    """How far the tensor-parallel ranks' copies lie apart, for a typical token. Every rank gets the same number."""
    first, *others = get_tp_group().all_gather(states[None].float(), dim=0)
    gaps = [((other - first).norm(dim=-1) / first.norm(dim=-1).clamp_min(1e-12)).median().item() for other in others]
    return max(gaps, default=0.0)


class Tap:
    """Runs the sites under `keys` on each output of `layer`."""

    def __init__(self, layer: nn.Module, keys: list[str], has_ranks: bool) -> None:
        self.keys = keys
        self.is_partial: bool | None = False
        """whether each rank returns only its term of a sum; None to learn it from the next forward pass"""
        _taps[keys[0]] = self
        has_residual, is_offloaded = carries_residual(type(layer)), "forward" in vars(layer)

        def steer(output: Any) -> None:
            hidden, residual = split_output(output, has_residual)
            if has_ranks:
                torch.ops.lrs.step_on_ranks(hidden, residual, keys[0])
            else:
                for key in keys:
                    torch.ops.lrs.step(hidden, residual, key)
            if is_offloaded:  # vLLM's weight offloaders put their own `forward` back after each call
                layer.forward = forward

        layer.forward = forward = followed_by(layer.forward, steer)


def _step_on_ranks(hidden: Tensor, residual: Tensor | None, key: str) -> None:
    """Opaque to the compiler, so that the form can be learned after compilation and before graphs are captured."""
    tap, group = _taps[key], get_tp_group()
    if tap.is_partial is None:
        tap.is_partial = rank_difference(hidden) > 0.1  # far above rounding
    whole = group.all_reduce(hidden.clone()) if tap.is_partial else hidden
    before = whole.clone() if tap.is_partial and group.is_first_rank else None
    for site_key in tap.keys:
        torch.ops.lrs.step(whole, residual, site_key)
    if before is not None:  # the model's own all-reduce brings the correction to the other ranks
        hidden += whole - before


_library = torch.library.Library("lrs", "FRAGMENT")
_library.define("step_on_ranks(Tensor(a!) hidden, Tensor? residual, str key) -> ()")
_library.impl("step_on_ranks", _step_on_ranks, "CompositeExplicitAutograd")
torch.library.register_fake("lrs::step_on_ranks", lambda hidden, residual, key: None, lib=_library)
