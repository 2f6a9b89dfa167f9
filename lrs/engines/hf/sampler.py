"""Choosing each next token of a batch, in the same way whichever loop runs the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from lrs.core.site import top_probability
from lrs.engines.hf.grammar import Grammars
from lrs.engines.protocol import Sampling
from lrs.progress import Progress


class Sampler:
    """Keeps what it chose for each sequence. Prompt `p` owns the sequences from `p * samples`."""

    def __init__(
        self,
        prompts: int,
        sampling: Sampling,
        stop_ids: Sequence[int],
        generator: torch.Generator,
        grammars: Grammars | None,
        done: Progress,
    ) -> None:
        self.sampling, self.generator, self.grammars = sampling, generator, grammars
        self.stops = torch.tensor(stop_ids, dtype=torch.long, device=generator.device)
        self.ids: list[list[int]] = [[] for _ in range(prompts * sampling.samples)]
        self.confidences: list[list[float]] = [[] for _ in self.ids]
        self.steps, self._running, self._done = 0, len(self.ids), done

    def count_running(self, running: int) -> None:
        self._done(self._running - running)
        self._running = running

    def next_tokens(self, sequences: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's new token, its confidence, and whether it has finished. `sequences` says whose each row is."""
        self.count_running(len(sequences))
        logits = logits.float()
        ids = self._choose(self.grammars.allowed(sequences, logits) if self.grammars else logits)
        if self.grammars:
            self.grammars.advance(sequences, ids)
        confidences = top_probability(logits)
        for sequence, token, confidence in zip(sequences.tolist(), ids.tolist(), confidences.tolist(), strict=True):
            self.ids[sequence].append(token)
            self.confidences[sequence].append(confidence)
        self.steps += 1
        return ids, confidences, torch.isin(ids, self.stops) | (self.steps == self.sampling.max_tokens)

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
