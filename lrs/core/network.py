"""The step's maths in torch: the path for CPUs, Apple GPUs and training."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lrs.core.products import linear
from lrs.core.reward import RewardModel, Tape
from lrs.core.sae import SAE
from lrs.errors import LRSError
from lrs_kernels.layout import KEEP, MAX_LATENTS, MAX_WIDTH, STEER

Step = Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""takes hidden, residual, settings, confidence, results, kept and pushes"""


def moved[Part](part: Part, *to: Any) -> Part:
    """A copy of a network or one of its parts, with `Tensor.to(*to)` applied to each tensor."""
    item: Any = part
    if isinstance(item, Tensor):
        item = item.detach().to(*to)
    elif isinstance(item, tuple):
        item = tuple(moved(inner, *to) for inner in item)
    elif is_dataclass(item) and not isinstance(item, type):
        item = replace(item, **{f.name: moved(getattr(item, f.name), *to) for f in fields(item)})
    return item


def _fields_of(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}


@dataclass(frozen=True)
class Network:
    """Everything that the step computes with."""

    sae: SAE
    reward: RewardModel
    relative: bool = True
    """scale the correction by |h - mean|, so that a step size means the same on any layer"""
    gradient_floor: float = 1e-8
    """steps follow g / (|g| + floor), so they shrink where the gradient is weak"""
    directions: Tensor | None = None
    """a copy of the SAE's decoder that was tuned for steering"""
    least_gradient: float = 0.0
    """a token is left alone if its first gradient is shorter: a correction would barely change its reward"""

    @property
    def decoder(self) -> Tensor:
        return self.sae.decoder if self.directions is None else self.directions

    @functools.cached_property
    def _decoder_columns(self) -> Tensor:
        return self.decoder.T.contiguous()

    def tensors(self) -> dict[str, Tensor]:
        parts = {"sae": self.sae, "reward": self.reward, "step": self}
        layers = {f"reward.{index}": layer for index, layer in enumerate(self.reward.layers)}
        return {
            f"{prefix}.{name}": value
            for prefix, part in (parts | layers).items()
            for name, value in _fields_of(part).items()
            if isinstance(value, Tensor)
        }

    def digest(self) -> str:
        hasher = hashlib.sha256()
        for tensor in self.tensors().values():
            hasher.update(tensor.detach().cpu().numpy().tobytes())
        return hasher.hexdigest()

    def description(self) -> dict[str, Any]:
        """All but the weights."""
        sae = {name: value for name, value in _fields_of(self.sae).items() if not isinstance(value, Tensor)}
        if self.sae.most_active is None:
            del sae["most_active"]  # so that releases without it still read the bundle
        layers = [{"width": len(layer.bias), "activation": layer.activation} for layer in self.reward.layers]
        gate = {"least_gradient": self.least_gradient} if self.least_gradient else {}
        return {
            "sae": {"latents": self.sae.latents, **sae},
            "reward": {"input_norm": self.reward.input_norm, "layers": layers},
            "step": {"relative": self.relative, "gradient_floor": self.gradient_floor, **gate},
        }

    def check(self, hidden_size: int) -> None:
        """The kernel trusts these shapes, so a wrong one must never reach it."""
        latents = self.sae.latents
        widths = [latents, *(layer.bias.numel() for layer in self.reward.layers)]
        if not 1 <= latents <= MAX_LATENTS or len(widths) < 2 or max(widths) > MAX_WIDTH:
            raise LRSError(f"a network needs 1 to {MAX_LATENTS} latents, and layers of at most {MAX_WIDTH} units")
        if not (0 < self.gradient_floor < math.inf and 0 < self.sae.input_scale < math.inf):
            raise LRSError("gradient_floor and input_scale must be finite and above 0")
        if self.sae.most_active is not None and (type(self.sae.most_active) is not int or self.sae.most_active < 1):
            raise LRSError(f"most_active must be a whole number of at least 1; got {self.sae.most_active!r}")
        if not 0 <= self.least_gradient < math.inf:
            raise LRSError(f"least_gradient must be finite and at least 0; got {self.least_gradient!r}")
        expected = {
            **dict.fromkeys(("sae.mean", "sae.decoder_bias"), (hidden_size,)),
            **dict.fromkeys(("sae.encoder", "sae.decoder", "step.directions"), (latents, hidden_size)),
            **dict.fromkeys(("sae.encoder_bias", "sae.threshold", "sae.feature_ids"), (latents,)),
            **dict.fromkeys(("reward.value", "reward.guide"), (widths[-1],)),
            "reward.value_bias": (),
        }
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            expected |= {f"reward.{index}.weight": (outputs, inputs), f"reward.{index}.bias": (outputs,)}
            if index and widths[index - 1] == outputs:
                expected[f"reward.{index}.skip"] = (outputs,)
        for name, tensor in self.tensors().items():
            if tensor.shape != expected.get(name):
                raise LRSError(f"{name} has shape {tuple(tensor.shape)}, where {expected.get(name)} was expected")
            if not tensor.isfinite().all():
                raise LRSError(f"{name} holds a value that is not finite")

    def logits(self, hidden: Tensor) -> Tensor:
        """The reward of each state, before its sigmoid."""
        return self.reward.logit(self.reward.forward(self.sae.encode(hidden)[0])[0])

    def shift(
        self, codes: Tensor, tape: Tape, step_sizes: Sequence[Tensor | float], gradient: Tensor | None = None
    ) -> Tensor:
        """The change in the codes after one step per entry of `step_sizes`. `gradient` is the first, if known."""
        shift, gradient = None, self.reward.gradient(tape) if gradient is None else gradient
        for step_size in step_sizes:
            if shift is not None:
                gradient = self.reward.gradient(self.reward.forward(codes + shift)[1])
            length = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
            step = gradient / (length + self.gradient_floor) * step_size
            shift = step if shift is None else shift + step
        assert shift is not None
        return shift

    def correction(self, codes: Tensor, distance: Tensor, tape: Tape, step_sizes: Sequence[Tensor | float]) -> Tensor:
        """The change in `h`."""
        return self.decoded(self.shift(codes, tape, step_sizes), distance)

    def decoded(self, shift: Tensor, distance: Tensor) -> Tensor:
        return linear(shift * distance if self.relative else shift, self._decoder_columns)

    @torch.inference_mode()
    def step(
        self,
        hidden: Tensor,
        residual: Tensor | None,
        settings: Tensor,
        confidence: Tensor,
        results: Tensor,
        kept: Tensor,
        pushes: Tensor,
    ) -> None:
        """Correct `hidden` in place and write `(reward, steered)` per row; see `lrs_kernels.step`."""
        # Prompts fill most rows and are off, so work only on the others. The host decides
        # this from one small read, which is cheaper here than a chain of tiny tensor ops.
        rows = settings.tolist()
        active = [index for index, row in enumerate(rows) if row[0] and row[0] != KEEP]
        if len(active) < len(rows):
            results.zero_()
            for index, row in enumerate(rows):
                if row[0] == KEEP and 0 <= row[1] < len(kept):
                    kept[int(row[1])] = hidden[index] if residual is None else hidden[index].float() + residual[index]
            if not active:
                return
        chosen = slice(None) if len(active) == len(rows) else torch.tensor(active, device=hidden.device)
        original = hidden[chosen]
        codes, distance = self.sae.encode(original if residual is None else original.float() + residual[chosen])
        features, tape = self.reward.forward(codes)
        rewards = self.reward.logit(features).sigmoid().tolist()

        confidences = confidence.tolist()
        plans = []
        for index, reward in zip(active, rewards, strict=True):
            mode, step_size, steps, reward_threshold, confidence_threshold, _ = rows[index]
            fragile = reward < reward_threshold or confidences[index] < confidence_threshold
            plans.append([step_size] * int(steps) if mode == STEER and fragile else [])
        gradient = None
        if self.least_gradient and any(plans):
            gradient = self.reward.gradient(tape)
            weak = (torch.linalg.vector_norm(gradient, dim=-1) < self.least_gradient).tolist()
            plans = [[] if is_weak else plan for plan, is_weak in zip(plans, weak, strict=True)]
        results[chosen] = results.new_tensor([(r, bool(plan)) for r, plan in zip(rewards, plans, strict=True)])
        if not (most := max(map(len, plans))):
            return

        sizes: Sequence[Tensor | float] = plans[0]
        if plans.count(plans[0]) < len(plans):
            sizes = results.new_tensor([plan + [0.0] * (most - len(plan)) for plan in plans]).split(1, dim=1)
        shift = self.shift(codes, tape, sizes, gradient)
        if any(places := [int(rows[index][5]) for index in active]):
            shift += pushes[places, : self.sae.latents]
        corrected = self.decoded(shift, distance).add_(original)
        if hidden.dtype == torch.float16:
            limit = torch.finfo(torch.float16).max
            corrected = corrected.clamp(-limit, limit)
        if all(plans) and len(active) == len(rows):
            hidden.copy_(corrected)
        else:
            steered = [position for position, plan in enumerate(plans) if plan]
            hidden[[active[position] for position in steered]] = corrected[steered].to(hidden.dtype)
