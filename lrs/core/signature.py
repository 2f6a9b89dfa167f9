"""A model's signature: one layer's states for a fixed short input, which tell it from models of the same shape."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lrs.errors import LRSError

MOST_TOKENS = 64


@dataclass(frozen=True)
class Signature:
    ids: Tensor
    states: Tensor
    """[tokens, hidden]"""

    def check(self, hidden_size: int) -> None:
        is_input = self.ids.dtype == torch.int64 and self.ids.dim() == 1 and 2 <= len(self.ids) <= MOST_TOKENS
        if not is_input or self.states.shape != (len(self.ids), hidden_size) or not self.states.isfinite().all():
            raise LRSError("its reference states are damaged")
