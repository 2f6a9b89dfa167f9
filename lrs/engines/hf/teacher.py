"""The logits of given answers while their states are corrected, with gradients for the correction."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lrs.engines.hf.architecture import has_plain_attention, info_of
from lrs.engines.hf.prefill import extend, prefill
from lrs.engines.hf.states import decoder_layer, right_padded, token_states
from lrs.engines.layers import tapped


def steered_logits(
    model: PreTrainedModel,
    layer: int,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    correction: Callable[[Tensor], Tensor],
) -> Tensor:
    """One row for each token of each answer but its first, which is sampled unsteered."""
    device, width, block = model.device, info_of(model.config).hidden_size, decoder_layer(model, layer)
    texts = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]

    def steer(output: Any) -> None:
        hidden = token_states(output, width, is_answer)
        chosen = is_answer.to(hidden.device)
        hidden[chosen] += correction(hidden[chosen]).to(hidden)

    if has_plain_attention(model, max(map(len, texts))):  # so the prompts need no backward pass
        with torch.no_grad():
            before = prefill(model, prompts)
        ids = pad_sequence([torch.tensor(answer) for answer in answers], batch_first=True, padding_value=-1).to(device)
        is_answer = ids[:, 1:] >= 0
        with tapped(block, steer):
            return extend(model, ids[:, :-1], before, every_logit=True).logits[is_answer]

    starts, ends = (torch.tensor([[len(ids)] for ids in part], device=device) for part in (prompts, texts))
    positions = torch.arange(int(ends.max()), device=device)
    is_answer, kept = (starts <= positions) & (positions < ends), len(positions) - int(starts.min()) + 1
    with tapped(block, steer):
        logits = model(**right_padded(texts, device), logits_to_keep=kept).logits
    return logits[:, -kept:].to(device)[is_answer[:, -kept:]]
