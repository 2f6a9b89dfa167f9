"""A lean decode loop for models with plain attention: one prefill per prompt, and finished rows are dropped."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from lrs.engines.hf.cache import drop_rows
from lrs.engines.hf.prefill import extend, prefill, select_rows
from lrs.engines.hf.sampler import Sampler
from lrs.engines.hf.tap import Tap


@torch.no_grad()
def decode(model: PreTrainedModel, prompts: Sequence[Sequence[int]], sampler: Sampler, tap: Tap) -> None:
    state, samples = prefill(model, prompts), sampler.sampling.samples
    sequences = torch.arange(len(prompts) * samples, device=model.device)
    if samples > 1:
        state = select_rows(state, sequences // samples)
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
