"""A lean decode loop over a stock model: one prefill per prompt, and finished rows are dropped."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, TopPLogitsWarper

from lrs.core.site import top_probability
from lrs.engines.hf.cache import drop_rows
from lrs.engines.hf.grammar import Grammars
from lrs.engines.hf.prefill import extend, prefill, select_rows
from lrs.engines.protocol import Sampling


class Tokens(NamedTuple):
    """One new token of each sequence that is still running."""

    sequences: Tensor
    """which sequence each row is; prompt `p` owns those from `p * samples`"""
    ids: Tensor
    confidence: Tensor
    next_rows: Tensor
    """the rows that go on, in the order of the next forward pass"""


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax(-1)
    scores: Any = logits / sampling.temperature
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(scores, scores)
    # One uniform draw per row; `multinomial` draws one per vocabulary entry.
    cumulative = scores.softmax(-1).cumsum_(-1)
    draws = 1 - torch.rand(len(scores), 1, generator=generator, device=scores.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    stop_ids: Sequence[int],
    generator: torch.Generator,
    grammars: Grammars | None,
    hopeless: Callable[[], Tensor | bool],
) -> Iterator[Tokens]:
    """Yield each step's tokens. The forward pass that reads them runs when the caller asks for more.

    `hopeless` tells which rows of the last forward pass must end.
    """
    state = prefill(model, prompts)
    sequences = torch.arange(len(prompts) * sampling.samples, device=model.device)
    if sampling.samples > 1:
        state = select_rows(state, sequences // sampling.samples)
    stops = torch.tensor(stop_ids, dtype=torch.long, device=model.device)

    for count in range(1, sampling.max_tokens + 1):
        logits = state.logits.float()
        ids = _choose(grammars.allowed(sequences, logits) if grammars else logits, sampling, generator)
        if grammars:
            grammars.advance(sequences, ids)
        finished = torch.isin(ids, stops) | (count == sampling.max_tokens) | hopeless()
        kept = drop_rows(state.cache, finished) if finished.any() else torch.arange(len(ids), device=ids.device)
        yield Tokens(sequences, ids, top_probability(logits), kept)
        if not len(kept):
            return
        sequences = sequences[kept]
        state = extend(model, ids[kept, None], state._replace(mask=state.mask[kept]))
