"""`lrs.score`: the rewards of existing text."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.trace import Trace
from lrs.engines.hf.architecture import end_ids
from lrs.engines.hf.signature import check_bundle
from lrs.engines.hf.states import each_layer_states, layer_states, unwrapped
from lrs.errors import LRSError


class TokenScores(NamedTuple):
    """One entry per token after the prompt."""

    reward: Tensor
    codes: Tensor
    gradient: Tensor
    """at the codes: the direction that steering would take"""
    score: float | None
    """leaves out the last of several tokens, as a trace does"""


def score(
    model: nn.Module, bundle: Bundle | str | os.PathLike[str], input_ids: Tensor | Sequence[int], prompt_length: int
) -> TokenScores:
    """Rewards, codes and gradients of one unpadded sequence, whose first `prompt_length` tokens are its prompt."""
    bundle, inner = load(bundle), unwrapped(model)
    check_bundle(inner, bundle)
    ids = torch.atleast_2d(torch.as_tensor(input_ids))
    if ids.dim() != 2 or len(ids) != 1:
        raise LRSError(f"lrs.score takes one sequence; input_ids has shape {tuple(ids.shape)}")
    if not 0 <= prompt_length < ids.shape[1]:
        raise LRSError(f"prompt_length must be from 0 to {ids.shape[1] - 1} for these ids; got {prompt_length}")
    (states,) = layer_states(inner, bundle.layer, ids.tolist())
    codes, _ = bundle.network.sae.encode(states[prompt_length:].cpu())
    reward_model = bundle.network.reward
    features, tape = reward_model.forward(codes)
    reward = reward_model.logit(features).sigmoid()
    is_lone = len(reward) == 1 and int(ids[0, -1]) not in end_ids(getattr(inner, "generation_config", None))
    trace = Trace("score", (reward if is_lone else reward[:-1]).tolist(), scorer=bundle.scorer)
    return TokenScores(reward, codes, reward_model.gradient(tape), trace.score)


def score_lone_tokens(
    model: PreTrainedModel, bundle: Bundle, traces: Sequence[Trace], texts: Sequence[list[int]], stops: Collection[int]
) -> None:
    """With a limit of one token no step runs, so each text, a prompt and its answer, is read once more."""
    rows = [row for row, trace in enumerate(traces) if trace.in_scope and texts[row][-1] not in stops]
    for index, states in each_layer_states(model, bundle.layer, [texts[row] for row in rows]):
        trace = traces[rows[index]]
        trace.reward, trace.steered = bundle.network.logits(states[-1:].cpu()).sigmoid().tolist(), [False]
