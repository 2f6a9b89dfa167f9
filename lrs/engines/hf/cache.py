"""A KV cache that is written in place and sheds finished rows cheaply."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

CHUNK = 32


class ChunkedLayer(DynamicLayer):
    """Grows by whole chunks and hands attention its full, contiguous store; the mask hides the rest."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        vars(self).update(vars(filled))
        self.length = self.keys.shape[-2]

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return -(-(self.length + query_length) // CHUNK) * CHUNK, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        added = key_states.shape[-2]
        if missing := self.get_mask_sizes(added)[0] - self.keys.shape[-2]:
            self.keys = torch.nn.functional.pad(self.keys, (0, 0, 0, missing))
            self.values = torch.nn.functional.pad(self.values, (0, 0, 0, missing))
        self.keys.narrow(-2, self.length, added).copy_(key_states)
        self.values.narrow(-2, self.length, added).copy_(value_states)
        self.length += added
        return self.keys, self.values

    def keep_rows(self, count: int, holes: Tensor, fillers: Tensor) -> None:
        for name in ("keys", "values"):
            store = getattr(self, name)
            store[holes.to(store.device)] = store[fillers.to(store.device)]
            setattr(self, name, store[:count])


def drop_rows(cache: Cache, finished: Tensor) -> Tensor:
    """Drop finished rows by moving the last rows into their places. Returns the rows' old indices."""
    count = len(finished) - int(finished.sum())
    holes = finished[:count].nonzero()[:, 0]
    fillers = (~finished[count:]).nonzero()[:, 0] + count
    kept = torch.arange(count, device=finished.device)
    kept[holes] = fillers
    for layer in cache.layers:
        layer.keep_rows(count, holes, fillers)  # type: ignore[union-attr]
    return kept
