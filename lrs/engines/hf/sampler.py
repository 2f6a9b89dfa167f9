"""Choosing each next token of a batch, in the same way whichever loop runs the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from lrs.core.site import top_probability
from lrs.engines.hf.grammar import Grammars
from lrs.engines.protocol import Sampling


class Tokens(NamedTuple):
    """One new token of each sequence that is still running."""

    ids: Tensor
    confidence: Tensor
    finished: Tensor


class Sampler:
    """Keeps what it chose for each sequence. Prompt `p` owns the sequences from `p * samples`."""

    def __init__(
        self,
        prompts: int,
        sampling: Sampling,
        stop_ids: Sequence[int],
        generator: torch.Generator,
        grammars: Grammars | None,
    ) -> None:
        self.sampling, self.generator, self.grammars = sampling, generator, grammars
        self.stops = torch.tensor(stop_ids, dtype=torch.long, device=generator.device)
        self.ids: list[list[int]] = [[] for _ in range(prompts * sampling.samples)]
        self.confidences: list[list[float]] = [[] for _ in self.ids]
        self.steps = 0

    def next_tokens(self, sequences: Tensor, logits: Tensor) -> Tokens:
        """`sequences` says which sequence each row of `logits` is."""
        logits = logits.float()
        ids = self._choose(self.grammars.allowed(sequences, logits) if self.grammars else logits)
        if self.grammars:
            self.grammars.advance(sequences, ids)
        confidences = top_probability(logits)
        for sequence, token, confidence in zip(sequences.tolist(), ids.tolist(), confidences.tolist(), strict=True):
            self.ids[sequence].append(token)
            self.confidences[sequence].append(confidence)
        self.steps += 1
        return Tokens(ids, confidences, torch.isin(ids, self.stops) | (self.steps == self.sampling.max_tokens))

    def _choose(self, logits: Tensor) -> Tensor:
        if self.sampling.temperature == 0:
            return logits.argmax(-1)
        scores: Any = logits / self.sampling.temperature
        if self.sampling.top_p < 1:
            scores = TopPLogitsWarper(self.sampling.top_p)(scores, scores)
        # One uniform draw per row; `multinomial` draws one per vocabulary entry.
        cumulative = scores.softmax(-1).cumsum_(-1)
        draws = 1 - torch.rand(len(scores), 1, generator=self.generator, device=scores.device)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
