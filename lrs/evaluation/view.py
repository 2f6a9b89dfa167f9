"""One prompt's base and steered answers as a page, token by token."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.settings import Settings
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.states import unwrapped
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.engines.replies import pieces_of
from lrs.evaluation.catalogue import kept_features
from lrs.reports.page import Markup, Page, rendered, table, tag

FEATURES_PER_TOKEN, FEATURES_LISTED = 3, 10


def _colour(reward: float) -> str:
    """Orange below one half and blue above, which colour-blind readers can tell apart."""
    return f"background: rgba({'47, 129, 247' if reward >= 0.5 else '240, 136, 62'}, {abs(reward - 0.5) * 1.3:.2f})"


def _shifts(bundle: Bundle, settings: Settings, completion: Completion) -> Tensor:
    assert completion.states is not None
    codes, _ = bundle.network.sae.encode(completion.states)
    shift = bundle.network.shift(codes, bundle.network.reward.forward(codes)[1], [settings.step_size] * settings.steps)
    shift = shift + bundle.network.sae.dense(settings.pushes)[: codes.shape[1]]
    return shift * torch.tensor(completion.steering["steered"] or [False])[:, None]


def _column(title: str, completion: Completion, pieces: list[str], moves: list[str]) -> Markup:
    result = completion.steering
    tokens: list[Any] = [
        tag(
            "span",
            piece,
            style=_colour(reward),
            title=f"reward {reward:.2f}{move * steered}",
            class_="steered" * steered,
        )
        for piece, reward, steered, move in zip(pieces, result["reward"], result["steered"], moves, strict=False)
    ]
    score = "no score" if result["score"] is None else f"score {result['score']:.2f}"
    facts = (
        f"{score}, {completion.tokens} tokens, {result['steered_tokens']} steered" + ", cut off" * completion.truncated
    )
    if not result["in_scope"]:
        facts += '. Out of scope, so left alone; scope "all" steers it anyway'
    unscored = pieces[len(tokens) : None if completion.truncated else -1]
    text = tag("div", *tokens, *unscored, class_="text")
    return tag("section", tag("h2", title), tag("p", facts, class_="note"), text)


def view(
    model: nn.Module,
    tokenizer: Any,
    bundle: Bundle | str | os.PathLike[str],
    prompt: str,
    max_tokens: int = 512,
    **settings: Any,
) -> Page:
    """Answer `prompt` greedily, without and with steering."""
    bundle = load(bundle)
    steering = bundle.with_settings(**settings).on_trial().settings
    engine = HFEngine(unwrapped(model), tokenizer, bundle, recording=Recording(bundle.layer))
    base, steered = (
        engine.generate([bundle.prompt.chat(prompt)], Sampling(max_tokens), each)[0][0]
        for each in (steering.updated({"mode": "score"}), steering)
    )
    base_pieces, pieces = (pieces_of(tokenizer, completion.token_ids or []) for completion in (base, steered))
    shifts, ids = _shifts(bundle, steering, steered), bundle.network.sae.feature_ids.tolist()
    moves = [
        "".join(
            f"\nfeature {ids[index]}: {shift[index]:+.3f}"
            for index in shift.abs().topk(min(FEATURES_PER_TOKEN, len(ids))).indices
        )
        for shift in shifts
    ]
    columns = _column("Base", base, base_pieces, [""] * base.tokens), _column("Steered", steered, pieces, moves)
    legend = "Blue is a high reward and orange a low one. Underlined tokens were steered. Hover over a token for more."
    parts = [tag("p", prompt, class_="text"), tag("div", *columns, class_="columns"), tag("p", legend, class_="note")]
    if shifts.any():
        moved = shifts.abs().sum(0).topk(min(FEATURES_LISTED, len(ids))).indices.tolist()
        kept = {feature.id: feature for feature in kept_features(bundle)}
        rows = [
            [
                tag("a", ids[index], href=f"{'' if kept else 'features.html'}#feature-{ids[index]}"),
                f"{shifts[:, index].abs().mean():.3f}",
                f"{shifts[:, index].mean():+.3f}",
                repr(pieces[shifts[:, index].abs().argmax()]),
            ]
            for index in moved
        ]
        parts += [
            tag("h2", "SAE features that moved most"),
            table([["feature", "mean size", "mean change", "most at"], *rows]),
        ]
        entries = [kept[ids[index]] for index in moved if ids[index] in kept]
        note = "For the links, run lrs features with --out features.html in this page's folder."
        parts.append(rendered("features.html", features=entries) if entries else tag("p", note, class_="note"))
    return Page("Steering trace", parts)
