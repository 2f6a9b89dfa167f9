"""From a model and its problems to a scope gate, with no further input."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lrs import __version__
from lrs.core.bundle import Bundle
from lrs.core.scope import ScopeGate
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import load_model, load_tokenizer
from lrs.engines.hf.states import each_layer_states
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.files import Journal, digest
from lrs.training.scope.chats import PROBLEM, TEXTS, Case, Material, Turn, cases
from lrs.training.scope.classifier import Examples, error_rates, fit_gate

CASES_PER_PROBLEM, FEWEST_CASES, MOST_CASES = 8, 600, 4000
CASES_PER_REQUEST, CASES_PER_REPLY = 8, 100
SHORT = Sampling(max_tokens=48)
UNFINISHED = "unfinished"


def _own_requests(engine: HFEngine, bundle: Bundle, count: int, seed: int) -> list[str]:
    """Given its chat template up to where the user speaks, a model writes the user's part."""
    tokenizer, openers = engine.tokenizer, TEXTS["openers"]
    one, other = (bundle.prompt.opening().then("user", text).token_ids(tokenizer) for text in ("A", "9"))
    opening = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    prompts = [[*opening, *tokenizer.encode(opener, add_special_tokens=False)] for opener in openers]
    sampling = replace(SHORT, temperature=1.0, top_p=0.95, samples=-(-count // len(openers)), seed=seed)
    return [
        (opener + completion.text).partition("\nAnswer:")[0].strip()  # a base model goes on to reply
        for opener, group in zip(openers, engine.complete(prompts, sampling), strict=True)
        for completion in group
    ]


def _material(engine: HFEngine, bundle: Bundle, problems: list[str], count: int, chance: random.Random) -> Material:
    def replies(texts: list[str], steer: bool = False) -> list[Turn]:
        short = sorted(texts, key=len)[: len(texts) // 2 + 1]
        chosen = chance.sample(short, min(len(short), count // CASES_PER_REPLY))
        steering = replace(bundle.settings, mode="steer", scope="all") if steer else None
        groups = engine.generate([bundle.prompt.chat(text) for text in chosen], SHORT, steering)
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
    prompts = [(case.chat.token_ids(tokenizer), case.kind, case.source) for case in chats]
    prompts += [(tokenizer.encode(case.source), UNFINISHED, case.source) for case in chats[::16]]
    prompts = [prompt for prompt in prompts if 0 < len(prompt[0]) <= engine.context]
    rows: list[tuple[Tensor, str, str]] = []
    found = each_layer_states(engine.model, layer, [ids for ids, _, _ in prompts])
    for index, states in tqdm(found, "scope gate", len(prompts), leave=False, unit="chat", mininterval=1):
        _, kind, source = prompts[index]
        rows.append((states[-1].to("cpu", torch.float32, copy=True), kind, source))
        if index % 8 == 0 and len(states) > 4:
            rows.append((states[chance.randrange(len(states) // 2, len(states) - 2)].cpu().clone(), UNFINISHED, source))
    states_of, kinds, sources = zip(*rows, strict=True)
    if PROBLEM not in kinds:
        raise LRSError(f"no problem fits in the model's context of {engine.context} tokens")
    return Examples.of(torch.stack(states_of), kinds, sources)


def train_gate(engine: HFEngine, bundle: Bundle, problems: list[str], seed: int) -> tuple[ScopeGate, dict[str, Any]]:
    """The gate, and its error rates on problems and wordings that it did not train on."""
    chance, count = random.Random(seed), min(max(CASES_PER_PROBLEM * len(problems), FEWEST_CASES), MOST_CASES)
    sides = _material(engine, bundle, problems, count, chance).split()
    training, held_out = (
        _examples(engine, bundle.layer, list(cases(material, bundle.prompt, round(share * count), chance)), chance)
        for material, share in zip(sides, (0.8, 0.2), strict=True)
    )
    gate = fit_gate(training, seed)
    return gate, {"problems": len(problems)} | error_rates(gate, held_out)


def with_scope_gate(
    bundle: Bundle, problems: Sequence[str], model: str, options: EngineOptions, seed: int, folder: Path | None
) -> Bundle:
    """With a `folder`, the gate is kept there, so that a rerun resumes after it."""
    distinct, journal = sorted(set(problems)), Journal(folder and folder / "scope-gates.jsonl")
    made = [bundle.network.digest(), bundle.layer, asdict(bundle.prompt), model, options.dtype]
    key = digest([__version__, TEXTS, made, distinct, seed])
    if key not in journal:
        engine = HFEngine(load_model(model, options.device, options.dtype), load_tokenizer(model), bundle)
        gate, figures = train_gate(engine, bundle, distinct, seed)
        journal.add(key, [{name: tensor.tolist() for name, tensor in vars(gate).items()}, figures])
    weights, figures = journal[key]
    gate = ScopeGate(**{name: torch.tensor(values) for name, values in weights.items()})
    return replace(bundle, scope_gate=gate, validation=bundle.validation | {"scope": figures})
