"""The scope gate: is this the kind of request that the bundle was trained on?"""

import hashlib
from dataclasses import dataclass

from torch import Tensor

from lrs.errors import LRSError


@dataclass(frozen=True)
class ScopeGate:
    """A linear probe of the steered layer's state at the prompt's last token.

    That state is the only one that every engine is sure to compute: the rest may come from a prefix cache.
    """

    weight: Tensor
    threshold: Tensor

    def admits(self, states: Tensor) -> Tensor:
        """One bool a row, left on the device. A state that is not a number is kept out."""
        # Not a matrix product, which autocast and TF32 would round, differently on each engine.
        return (states.float() * self.weight).sum(-1) >= self.threshold

    def digest(self) -> str:
        return hashlib.sha256(self.weight.numpy().tobytes() + self.threshold.numpy().tobytes()).hexdigest()

    def check(self, hidden_size: int) -> None:
        if (self.weight.shape, self.threshold.shape) != ((hidden_size,), ()):
            raise LRSError(f"its scope gate does not fit a hidden size of {hidden_size}")
        if not (self.weight.isfinite().all() and self.threshold.isfinite()):
            raise LRSError("its scope gate holds a value that is not finite")
