"""How many sequences fit in memory at once."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

MAX_BATCH = 256
CPU_CACHE_BYTES = 8 * 2**30


def _bytes_in(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes if value.dim() > 1 else 0
    if isinstance(value, Cache) or hasattr(value, "lazy_initialization"):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_bytes_in, value)) if isinstance(value, list | tuple) else 0


class Capacity:
    """Measured on the model's own cache, whose layers may differ in size or hold a recurrent state."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        device, sizes = model.device, []
        for length in (2, 3):
            ids = torch.ones(1, length, dtype=torch.long, device=device)
            output = model(input_ids=ids, attention_mask=ids, use_cache=True)
            sizes.append(_bytes_in([value for value in output.values() if isinstance(value, Cache)]))
        self.token_bytes = sizes[1] - sizes[0]
        self.fixed_bytes = sizes[0] - 2 * self.token_bytes
        # From total memory, not free memory, so that a rerun makes the same batches.
        self.budget = CPU_CACHE_BYTES
        if device.type == "cuda":
            weights = sum(weight.nbytes for weight in model.parameters() if weight.device == device)
            self.budget = (torch.cuda.get_device_properties(device).total_memory - weights) * 2 // 3

    def rows(self, length: int) -> int:
        return min(MAX_BATCH, self.budget // max(1, self.fixed_bytes + length * self.token_bytes))
