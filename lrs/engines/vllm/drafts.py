"""Speculative decoding with a confidence threshold.

Drafts are verified in one forward pass, before the confidence of any of them is known. Each is taken to be
confident. From the first one that was not, and should therefore have been steered, the logits are wrong.
"""

from typing import Any

import torch
from torch import Tensor

from lrs.engines.vllm.entries import CONFIDENCE, STEERED


def cut(batch: Any, table: Tensor, confidence: Tensor, sampled: Tensor, rejected: Tensor) -> Tensor:
    """Reject, in place, all that wrong logits gave. Returns the confidence of each request's last token that stays.

    The cut depends only on tokens that stay, so sampling keeps its distribution.
    """
    depth = batch.expanded_local_pos
    is_wrong = (depth > 0) & (table[:, STEERED] == 0) & (confidence.roll(1) < table[:, CONFIDENCE])
    limits = torch.where(is_wrong, depth, len(depth)).to(sampled.dtype)
    kept = sampled.scatter_reduce(0, (depth == 0).cumsum(0) - 1, limits, "amin")
    rejected += sampled - kept
    sampled.copy_(kept)
    return confidence.index_select(0, batch.cu_num_logits[:-1] + (kept - 1).clamp_min(0))
