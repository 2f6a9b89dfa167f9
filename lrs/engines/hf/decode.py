"""A lean decode loop for models with plain attention: one prefill per prompt, and finished rows are dropped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lrs.engines.hf.cache import drop_rows
from lrs.engines.hf.prefill import Prefilled, extend, prefill, select_rows, unpadded
from lrs.engines.hf.sampler import Sampler
from lrs.engines.hf.tap import Tap


class KeptPrompts:
    """The last batch of prompts that was read, for further attempts at some of them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.places: dict[tuple[int, ...], int] = {}
        self.state: Any = None

    def read(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], tap: Tap) -> tuple[Prefilled, Tensor]:
        """A state that must not be changed, and each prompt's row in it."""
        keys = list(map(tuple, prompts))
        if not self.places.keys() >= set(keys):
            self.forget()
            self.state, self.places = prefill(model, prompts), {key: row for row, key in enumerate(keys)}
            self.ends = tap.ends_of(len(prompts)) if tap.prompt_ends else None
        rows = torch.tensor([self.places[key] for key in keys], device=model.device)
        tap.prompt_ends = [] if self.ends is None else [self.ends[rows.to(self.ends.device)]]
        return self.state, rows


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    sampler: Sampler,
    tap: Tap,
    kept_prompts: KeptPrompts | None = None,
) -> None:
    samples = sampler.sampling.samples
    sequences = torch.arange(len(prompts) * samples, device=model.device)
    state, rows = (kept_prompts or KeptPrompts()).read(model, prompts, tap)
    if samples > 1 or kept_prompts:
        state = unpadded(select_rows(state, rows.repeat_interleave(samples)))
    tap.prompts_read(copies=samples)

    while True:
        ids, confidence, finished = sampler.next_tokens(sequences, state.logits)
        finished |= tap.hopeless
        if finished.all():
            return
        kept = drop_rows(state.cache, finished) if finished.any() else torch.arange(len(ids), device=ids.device)
        sequences = sequences[kept]
        tap.expect(sequences, confidence[kept])
        state = extend(model, ids[kept, None], state._replace(mask=state.mask[kept]))
