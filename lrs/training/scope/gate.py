"""From a model and its problems to a scope gate, with no further input."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrs import progress
from lrs.about import __version__
from lrs.core.bundle import Bundle
from lrs.core.scope import ScopeGate
from lrs.core.signature import Signature
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.signature import signature_of
from lrs.engines.hf.states import each_layer_states
from lrs.engines.protocol import Sampling
from lrs.engines.session import Session
from lrs.errors import LRSError
from lrs.files import Journal, digest
from lrs.training.scope.chats import PROBLEM, TEXTS, Case, Material, Turn, cases
from lrs.training.scope.classifier import Examples, error_rates, fit_gate

CASES_PER_PROBLEM, FEWEST_CASES, MOST_CASES = 8, 600, 5000
CASES_PER_REQUEST, CASES_PER_REPLY = 8, 100
SHORT = Sampling(max_tokens=48)
NOT_A_REQUEST = "not_a_request"


def _own_requests(engine: HFEngine, bundle: Bundle, count: int, seed: int) -> list[str]:
    """Given its chat template up to where the user speaks, a model writes the user's part."""
    tokenizer, openers = engine.tokenizer, TEXTS["openers"]
    one, other = (bundle.prompt.opening().then("user", text).token_ids(tokenizer) for text in ("A", "9"))
    opening = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    prompts = [[*opening, *tokenizer.encode(opener, add_special_tokens=False)] for opener in openers]
    sampling = replace(SHORT, temperature=1.0, top_p=0.95, samples=-(-count // len(openers)), seed=seed)
    with progress.bar("writing other requests", len(prompts) * sampling.samples) as bar:
        groups = engine.complete(prompts, sampling, done=bar.update)
    return [
        (opener + completion.text).partition("\nAnswer:")[0].strip()  # a base model goes on to reply
        for opener, group in zip(openers, groups, strict=True)
        for completion in group
    ]


def _material(engine: HFEngine, bundle: Bundle, problems: list[str], count: int, chance: random.Random) -> Material:
    def replies(texts: list[str], steer: bool = False) -> list[Turn]:
        short = sorted(texts, key=len)[: len(texts) // 2 + 1]
        chosen = chance.sample(short, min(len(short), count // CASES_PER_REPLY))
        steering = replace(bundle.settings, mode="steer", scope="all") if steer else None
        with progress.bar("writing earlier turns", len(chosen)) as bar:
            groups = engine.generate([bundle.prompt.chat(text) for text in chosen], SHORT, steering, bar.update)
        return [(text, group[0].text) for text, group in zip(chosen, groups, strict=True)]

    own = _own_requests(engine, bundle, count // CASES_PER_REQUEST, chance.getrandbits(31))
    requests = [request for request in dict.fromkeys(own + TEXTS["requests"]) if request not in problems]
    return Material(
        problems,
        requests,
        solved=replies(problems) + replies(problems, steer=True),
        chatted=replies(requests) + list(map(tuple, TEXTS["small_talk"])),
        **{name: TEXTS[name] for name in ("tasks", "follow_ups", "framings", "systems")},
    )


def _examples(engine: HFEngine, layer: int, chats: list[Case], chance: random.Random) -> Examples:
    """Each chat's last state. A prompt can also end anywhere else, or be bare text, and is then not ours."""
    tokenizer = engine.tokenizer
    prompts = []
    for chat, kind in chats:
        with suppress(LRSError):  # a system prompt or a thinking switch that this template does not have
            prompts.append((chat.token_ids(tokenizer), kind))
    prompts += [(tokenizer.encode(case.chat.messages[-1]["content"]), NOT_A_REQUEST) for case in chats[::16]]
    prompts = [(ids, kind) for ids, kind in prompts if 0 < len(ids) <= engine.context]
    if not any(kind == PROBLEM for _, kind in prompts):
        raise LRSError(f"no problem fits in the model's context of {engine.context} tokens")
    rows, kinds = [], []
    found = each_layer_states(engine.model, layer, [ids for ids, _ in prompts])
    for index, states in progress.bar("reading chats", len(prompts), "chat", found):
        midway = [chance.randrange(len(states) // 2, len(states) - 2)] if index % 8 == 0 and len(states) > 4 else []
        rows.append(states[[-1, *midway]].to("cpu", torch.float32))
        kinds += [prompts[index][1], *[NOT_A_REQUEST] * len(midway)]
    return Examples(torch.cat(rows), np.array(kinds))


def train_gate(engine: HFEngine, bundle: Bundle, problems: list[str], seed: int) -> tuple[ScopeGate, dict[str, Any]]:
    """The gate, and the error rates of one fitted without some problems and wordings, on those."""
    chance, count = random.Random(seed), min(max(CASES_PER_PROBLEM * len(problems), FEWEST_CASES), MOST_CASES)
    sides = _material(engine, bundle, problems, count, chance).split()
    training, held_out = (
        _examples(engine, bundle.layer, list(cases(material, bundle.prompt, round(share * count), chance)), chance)
        for material, share in zip(sides, (0.8, 0.2), strict=True)
    )
    figures = {"problems": len(problems)} | error_rates(fit_gate(training), held_out)
    whole = Examples(torch.cat([training.states, held_out.states]), np.append(training.kinds, held_out.kinds))
    return fit_gate(whole), figures


def with_scope_gate(
    bundle: Bundle, problems: Sequence[str], session: Session, seed: int, folder: Path | None
) -> Bundle:
    """With a `folder`, the gate is kept there, so that a rerun resumes after it.

    The gate reads this model's states, so the bundle takes this model's name and signature with it.
    """
    progress.stage("training the scope gate")
    distinct, journal = sorted(set(problems)), Journal(folder and folder / "scope-gates.jsonl")
    made = [bundle.network.digest(), bundle.layer, asdict(bundle.prompt), session.files, session.options.dtype]
    key = digest([__version__, TEXTS, made, distinct, seed])
    if key not in journal:
        engine = session.local(bundle)
        gate, figures = train_gate(engine, bundle, distinct, seed)
        parts = gate, signature_of(engine.model, engine.tokenizer, bundle.layer)
        journal.add(key, [figures, *([tensor.tolist() for tensor in vars(part).values()] for part in parts)])
    figures, weights, (ids, states) = journal[key]
    return replace(
        bundle,
        model=replace(bundle.model, id=session.name),
        scope_gate=ScopeGate(*map(torch.tensor, weights)),
        signature=Signature(torch.tensor(ids), torch.tensor(states, dtype=torch.bfloat16)),
        validation=bundle.validation | {"scope": figures},
    )
