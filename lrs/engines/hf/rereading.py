"""Steering a pass in which the model reads its whole text again, as LongRoPE does when it changes its frequencies."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lrs.core.site import Site
from lrs.errors import LRSError


def step_again(site: Site, hidden: Tensor, prompt_length: int, confidences: Sequence[Tensor | None]) -> None:
    """Step every generated token, each with the confidence that it was chosen with. The site keeps the last result."""
    if hidden.shape[1] != prompt_length + len(confidences):
        raise LRSError(
            f"this model's layers do not keep one state a token: a step of decoding gave {tuple(hidden.shape)}"
        )
    for position, confidence in enumerate(confidences, prompt_length):
        if confidence is not None:
            site.confidence[: len(hidden)] = confidence
        state = hidden[:, position].clone()
        torch.ops.lrs.step(state, None, site.key)
        hidden[:, position] = state
