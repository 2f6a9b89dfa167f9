"""Reading a batch of prompts into one KV cache, with little work spent on padding or repeats.

For models with plain attention only: padding ends up in the midst of a row.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from lrs.engines.hf.cache import ChunkedLayer

GROUP_TOKENS = {"cpu": 512}  # a CPU is fastest while a group's activations fit in its cache
DEFAULT_GROUP_TOKENS = 16384


class Prefilled(NamedTuple):
    cache: Cache
    cache_name: str
    """the model's keyword for the cache, which differs between Transformers versions"""
    mask: Tensor
    logits: Tensor


def extend(
    model: PreTrainedModel, ids: Tensor, before: Prefilled | None = None, every_logit: bool = False
) -> Prefilled:
    """Run the model on `ids`, which follow `before`. An id of -1 is padding."""
    mask = (ids >= 0).long() if before is None else torch.cat([before.mask, ids >= 0], dim=1)
    output = model(
        input_ids=ids.clamp_min(0),
        attention_mask=mask,
        position_ids=(mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp_min(0),
        use_cache=True,
        logits_to_keep=0 if every_logit else 1,
        **({} if before is None else {before.cache_name: before.cache}),
    )
    name = next(name for name, value in output.items() if isinstance(value, Cache))
    logits = output.logits if every_logit else output.logits[:, -1]
    return Prefilled(output[name], name, mask, logits.to(model.device))


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    rows = [torch.tensor(prompt) for prompt in prompts]
    return pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(device)


def select_rows(state: Prefilled, rows: Tensor) -> Prefilled:
    cache = copy.copy(state.cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    cache.reorder_cache(rows)  # type: ignore[arg-type]
    return Prefilled(cache, state.cache_name, state.mask[rows], state.logits[rows])


def unpadded(state: Prefilled) -> Prefilled:
    """Without the opening positions that are padding in every row."""
    start = int(state.mask.any(0).int().argmax())
    layer: Any
    for layer in state.cache.layers if start else ():
        layer.keys, layer.values, layer.length = (
            layer.keys[:, :, start:],
            layer.values[:, :, start:],
            layer.length - start,
        )
    return state._replace(mask=state.mask[:, start:])


def _stacked(groups: list[Prefilled]) -> Prefilled:
    longest = max(group.mask.shape[1] for group in groups)
    cache: Any = groups[0].cache
    for index, layer in enumerate(cache.layers):
        for name in ("keys", "values"):
            parts = [vars(group.cache.layers[index]).pop(name) for group in groups]
            setattr(layer, name, torch.cat([pad(part, (0, 0, longest - part.shape[2], 0)) for part in parts]))
    cache.layers = [ChunkedLayer(layer) for layer in cache.layers]
    mask = torch.cat([pad(group.mask, (longest - group.mask.shape[1], 0)) for group in groups])
    return Prefilled(cache, groups[0].cache_name, mask, torch.cat([group.logits for group in groups]))


def _shared_length(prompts: Sequence[Sequence[int]]) -> int:
    """Of the opening that all prompts share, short of any prompt's last token."""
    most = min(map(len, prompts)) - 1
    return next((index for index in range(most) if len({prompt[index] for prompt in prompts}) > 1), most)


def prefill(model: PreTrainedModel, prompts: Sequence[Sequence[int]]) -> Prefilled:
    """Prompts should be sorted by length, so that each group has little padding."""
    device = model.device
    shared = _shared_length(prompts) if len(prompts) > 1 else 0
    opening = extend(model, left_padded([prompts[0][:shared]], device)) if shared else None
    size = max(1, GROUP_TOKENS.get(device.type, DEFAULT_GROUP_TOKENS) // (max(map(len, prompts)) - shared))
    groups = []
    for start in range(0, len(prompts), size):
        ids = left_padded([prompt[shared:] for prompt in prompts[start : start + size]], device)
        before = opening and select_rows(opening, torch.zeros(len(ids), dtype=torch.long, device=device))
        groups.append(extend(model, ids, before))
    return _stacked(groups)
