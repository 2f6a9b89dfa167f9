"""Taking a Transformers model's signature, and holding it against a bundle's."""

from __future__ import annotations

from typing import Any

import torch
from transformers import PreTrainedModel

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.prompt import PromptStyle
from lrs.core.signature import MOST_TOKENS, Signature
from lrs.engines.hf.states import layer_states

QUESTION = "Is 91 a prime? Say why."
ANSWER = "No, it is not: 7 * 13 = 91, so it has a divisor."


def signature_of(model: PreTrainedModel, tokenizer: Any, layer: int) -> Signature:
    ids = PromptStyle().chat(QUESTION).token_ids(tokenizer) + tokenizer.encode(ANSWER, add_special_tokens=False)
    ids = [ids[0], *ids[1:][1 - MOST_TOKENS :]]
    (states,) = layer_states(model, layer, [ids])
    return Signature(torch.tensor(ids), states.to("cpu", torch.bfloat16))


def check_bundle(model: PreTrainedModel, bundle: Bundle) -> None:
    bundle.check_model(ModelInfo.of(model.config))
