"""What each of a bundle's SAE features responds to and does."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lrs.core.bundle import Bundle
from lrs.evaluation.catalogue import Example, Feature

EXAMPLES, CANDIDATES, PROMOTED = 4, 12, 6
BEFORE, AFTER = 10, 3
FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm", "final_norm", "embedding_norm")
type Passage = tuple[Sequence[str], Sequence[int]] | None
"""a trace's tokens as text, and which of them have a stored state; None if its tokens cannot be told from its text"""


def promoted_tokens(model: Any, tokenizer: Any, directions: Tensor) -> list[list[str]]:
    """The tokens whose logits each direction raises most, if no later layer changed it."""
    stack, head = model.get_decoder(), model.get_output_embeddings()
    norm = next((getattr(stack, name) for name in FINAL_NORMS if hasattr(stack, name)), torch.nn.Identity())
    directions = directions.to(head.weight)
    logits = (norm(directions) - norm(torch.zeros_like(directions))) @ head.weight[: len(tokenizer)].T
    return [[tokenizer.decode([token]) for token in row] for row in logits.topk(PROMOTED).indices.tolist()]


def _example(passage: Passage, state: int, activation: float) -> Example | None:
    if passage is None or activation <= 0:
        return None
    pieces, at = passage[0], passage[1][state]
    before, after = "".join(pieces[max(at - BEFORE, 0) : at]), "".join(pieces[at + 1 : at + 1 + AFTER])
    return Example(before=before, token=pieces[at], after=after, activation=activation)


def describe(
    bundle: Bundle, traces: Iterable[Tensor], passage_of: Callable[[int], Passage], promoted: list[list[str]]
) -> list[Feature]:
    """`traces` gives each trace's states. A feature's examples come from different traces."""
    network, settings, passage_of = bundle.network, bundle.settings, functools.cache(passage_of)
    value = replace(network.reward, guide=network.reward.value)
    count, sums = 0, torch.zeros(6, network.sae.latents, dtype=torch.float64)
    strongest = torch.zeros(3, CANDIDATES, network.sae.latents, dtype=torch.float64)  # activation, trace and state
    for index, states in enumerate(traces):
        if not len(states):
            continue
        codes, _ = network.sae.encode(states)
        _, tape = value.forward(codes)
        shift = network.shift(codes, tape, [settings.step_size] * settings.steps)
        parts = codes != 0, codes, codes.square(), value.gradient(tape), shift.abs(), shift
        count, sums = count + len(codes), sums + torch.stack([part.sum(0).double() for part in parts])
        peak, where = codes.max(0)
        strongest = torch.cat([strongest, torch.stack([peak, torch.full_like(peak, index), where])[:, None]], dim=1)
        strongest = strongest.gather(1, strongest[0].topk(CANDIDATES, dim=0).indices.expand(3, -1, -1))

    source, features = bundle.training.get("neuronpedia_id"), []
    rows = zip(
        network.sae.feature_ids.tolist(), (sums / count).T.tolist(), strongest.permute(2, 1, 0).tolist(), strict=True
    )
    for (number, (active, mean, square, slope, moved, shift), best), tokens in zip(rows, promoted, strict=True):
        examples = (_example(passage_of(int(trace)), int(state), peak) for peak, trace, state in best)
        features.append(
            Feature(
                id=number,
                share_active=active,
                reward_weight=slope * max(square - mean**2, 0) ** 0.5,
                moved=moved,
                mean_shift=shift,
                examples=list(itertools.islice(filter(None, examples), EXAMPLES)),
                promotes=tokens,
                neuronpedia_id=source and f"{source}/{number}",
            )
        )
    return sorted(features, key=lambda feature: (-feature.moved, -abs(feature.reward_weight)))
