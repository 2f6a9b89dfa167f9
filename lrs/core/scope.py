"""The scope gate: is this the kind of request that the bundle was trained on?"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear

from lrs.errors import LRSError


@dataclass(frozen=True)
class ScopeGate:
    """One ReLU layer and a linear head, on the steered layer's state at the prompt's last token.

    That state is the only one that every engine is sure to compute: the rest may come from a prefix cache.
    """

    weight: Tensor
    """[units, hidden]"""
    bias: Tensor
    head: Tensor
    threshold: Tensor

    def admits(self, states: Tensor) -> Tensor:
        """One bool a row, left on the device. A state that is not a number is kept out."""
        return linear(states.float(), self.weight, self.bias).relu() @ self.head >= self.threshold

    def digest(self) -> str:
        return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in vars(self).values())).hexdigest()

    def check(self, hidden_size: int) -> None:
        units, tensors = self.bias.numel(), vars(self).values()
        if [tensor.shape for tensor in tensors] != [(units, hidden_size), (units,), (units,), ()]:
            raise LRSError(f"its scope gate does not fit a hidden size of {hidden_size}")
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise LRSError("its scope gate holds a value that is not finite")
