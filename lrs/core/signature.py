"""A model's signature: its states for a fixed short input, which tell it from other models of the same shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lrs.errors import LRSError

MOST_TOKENS = 64
# Rounding and 8-bit weights move a state by up to 5%, 4-bit weights by about 22%, and a fine-tune by more.
TOLERANCE, QUANTISED_TOLERANCE = 0.08, 0.33


@dataclass(frozen=True)
class Signature:
    ids: Tensor
    states: Tensor
    """[layers, tokens, hidden]: of the steered layer, then of the layers beside it"""

    def check(self, hidden_size: int) -> None:
        is_input = self.ids.dtype == torch.int64 and self.ids.dim() == 1 and 2 <= len(self.ids) <= MOST_TOKENS
        is_whole = is_input and self.states.shape[1:] == (len(self.ids), hidden_size) and len(self.states) > 0
        if not is_whole or not self.states.isfinite().all():
            raise LRSError("its reference states are damaged")

    def mismatch(self, found: Tensor, is_quantised: bool) -> str | None:
        """Why `found`, an engine's states for the first so many ids, are not the steered layer's."""
        if not found.isfinite().all():
            return "are not all finite numbers: try another dtype"
        expected = self.states[:, : len(found)].float()
        # The median, because a few tokens have huge states that are alike in all relatives of a model.
        errors = (found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
        own, *beside = errors.median(dim=-1).values.tolist()
        if own > (QUANTISED_TOLERANCE if is_quantised else TOLERANCE):
            return f"differ by {own:.0%} from those that it was trained on, so this is another model or another tensor"
        return "are those of a layer beside it" if min(beside, default=own) < 0.9 * own else None
