"""The logits of given answers while their states are corrected, with gradients for the correction."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lrs.engines.hf.architecture import has_plain_attention, info_of
from lrs.engines.hf.prefill import Prefilled, extend, prefill, select_rows
from lrs.engines.hf.states import decoder_layer, right_padded, token_states
from lrs.engines.layers import replaced, tapped


class Teacher:
    """Reads each prompt once, however many answers follow it, where the model allows that."""

    def __init__(self, model: PreTrainedModel, layer: int, prompts: Sequence[list[int]]) -> None:
        self.model, self.prompts = model, prompts
        self.blocks = [decoder_layer(model, index) for index in range(layer + 1)]

    @functools.cached_property
    def _prefilled(self) -> Prefilled:
        with torch.no_grad():
            return prefill(self.model, self.prompts)

    def logits(
        self,
        owners: Sequence[int],
        answers: Sequence[list[int]],
        correction: Callable[[Tensor], Tensor],
        states: Tensor | None = None,
    ) -> Tensor:
        """One row for each token of each answer but its first, which is sampled unsteered.

        `owners` holds the index of each answer's prompt. `states`, with the same rows as the result, are the layer's
        from when the answers were sampled: no correction reaches them, so the lower layers need not run again.
        """
        model, prompts = self.model, [self.prompts[owner] for owner in owners]
        device, width = model.device, info_of(model.config).hidden_size
        texts = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]

        def steer(output: Any) -> None:
            hidden = token_states(output, width, is_answer)
            chosen = is_answer.to(hidden.device)
            own = hidden[chosen] if states is None else states.to(hidden)
            hidden[chosen] = own + correction(own).to(hidden)

        if has_plain_attention(model, max(map(len, [*texts, *self.prompts]))):  # so prompts need no backward pass
            before = select_rows(self._prefilled, torch.tensor(owners, device=device))
            ids = pad_sequence([torch.tensor(answer) for answer in answers], batch_first=True, padding_value=-1)
            is_answer = ids[:, 1:].to(device) >= 0
            with ExitStack() as changes:
                for block in self.blocks if states is not None else ():
                    changes.enter_context(replaced(block, "forward", lambda hidden, *_, **__: hidden))
                changes.enter_context(tapped(self.blocks[-1], steer))
                return extend(model, ids[:, :-1].to(device), before, every_logit=True).logits[is_answer]

        starts, ends = (torch.tensor([[len(ids)] for ids in part], device=device) for part in (prompts, texts))
        positions = torch.arange(int(ends.max()), device=device)
        is_answer, kept = (starts <= positions) & (positions < ends), len(positions) - int(starts.min()) + 1
        with tapped(self.blocks[-1], steer):
            logits = model(**right_padded(texts, device), logits_to_keep=kept).logits
        return logits[:, -kept:].to(device)[is_answer[:, -kept:]]


def steered_logits(
    model: PreTrainedModel,
    layer: int,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    correction: Callable[[Tensor], Tensor],
) -> Tensor:
    """`Teacher.logits`, of one answer to each prompt."""
    return Teacher(model, layer, prompts).logits(range(len(prompts)), answers, correction)
