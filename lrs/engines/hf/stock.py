"""Decoding by Transformers' own `generate()` and caches, for every model that our lean loop does not take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from lrs.engines.hf.prefill import left_padded
from lrs.engines.hf.sampler import Sampler
from lrs.engines.hf.tap import Tap
from lrs.engines.layers import replaced
from lrs.errors import LRSError

PROBE_STEPS = 3
MODEL_ERRORS = (RuntimeError, ValueError, LookupError, TypeError, AttributeError)


def _generate(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    steps: int,
    choose: Callable[[Tensor], Tensor],
    **stop: Any,
) -> None:
    """`choose` turns each step's raw logits into tokens."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits)[:, None], 0)

    ids = left_padded(prompts, model.device)
    inputs = {"input_ids": ids.clamp_min(0), "attention_mask": (ids >= 0).long(), "logits_processor": [force]}
    # `generate()` fills every setting that is not given, such as a repetition penalty, from the model's own.
    with replaced(model, "generation_config", GenerationConfig()):
        model.generate(**inputs, max_new_tokens=steps, use_cache=True, **stop)  # type: ignore[operator]


def decode_stock(model: PreTrainedModel, prompts: Sequence[Sequence[int]], sampler: Sampler, tap: Tap) -> None:
    """A finished row stays in the batch, and what it computes is ignored."""
    rows = [prompt for prompt in prompts for _ in range(sampler.sampling.samples)]
    every = torch.arange(len(rows), device=model.device)
    ended = torch.zeros_like(every, dtype=torch.bool)

    def choose(logits: Tensor) -> Tensor:
        if not sampler.steps:
            tap.prompts_read(copies=1)
        running = every[~ended]
        ids, confidence, finished = sampler.next_tokens(running, logits[running])
        ended[running] = finished
        ended.copy_(ended | tap.hopeless)
        if not ended.all():
            tap.expect(every, logits.new_ones(len(rows)).index_put_((running,), confidence))
        return torch.zeros_like(every).index_put_((running,), ids)

    _generate(model, rows, sampler.sampling.max_tokens, choose, stopping_criteria=[lambda *_, **__: ended])


class Batching:
    """Which batches leave a row's logits as they are alone. Some families ignore the mask or the positions."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        try:
            self._alone = self._first_row(3)
        except MODEL_ERRORS as error:
            raise LRSError(f"Transformers cannot generate with this {type(model).__name__}: {error!r:.300}") from None

    def _first_row(self, *lengths: int) -> Tensor:
        seen = []

        def choose(logits: Tensor) -> Tensor:
            seen.append(logits[0] - logits[0].mean())
            return torch.arange(5, 5 + len(logits), device=logits.device)

        prompts = [list(range(10 * row + 3, 10 * row + 3 + length)) for row, length in enumerate(lengths)]
        _generate(self.model, prompts, PROBE_STEPS, choose)
        return torch.stack(seen)

    def _is_harmless(self, neighbour: int) -> bool:
        rounding = max(2e-4, 6 * torch.finfo(self.model.dtype).eps)
        try:
            return bool((self._first_row(3, neighbour) - self._alone).norm() <= rounding * self._alone.norm())
        except MODEL_ERRORS:
            return False

    @functools.cached_property
    def takes_padding(self) -> bool:
        return self._is_harmless(16)

    @functools.cached_property
    def takes_neighbours(self) -> bool:
        """Of a row's own length, at least."""
        return self.takes_padding or self._is_harmless(3)
