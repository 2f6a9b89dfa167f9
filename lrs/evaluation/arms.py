"""The ways of answering that an evaluation compares, and running one of them."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from lrs.core.bundle import Bundle
from lrs.core.prompt import PromptStyle
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.resumable import ResumableEngine
from lrs.errors import LRSError
from lrs.evaluation.verdict import Tried
from lrs.tasks.grading import Grade, Grader
from lrs.tasks.problems import Problem

STEP_BY_STEP = "Think step by step, and end with the final answer."
LOOP_LETTERS = 40


@dataclass(frozen=True)
class Arm:
    prompt: PromptStyle
    bundle: Bundle | None = None
    """run with its own settings"""
    examples: tuple[tuple[str, str], ...] = ()


def scrambled(bundle: Bundle, seed: int) -> Bundle:
    """The same gate and the same length of correction, in a random direction.

    Shuffling the correction's coordinates and their signs keeps its norm exactly, on any engine.
    """
    decoder, generator = bundle.network.decoder, torch.Generator().manual_seed(seed)
    order = torch.randperm(decoder.shape[1], generator=generator)
    signs = torch.randint(2, order.shape, generator=generator) * 2 - 1
    return replace(bundle, network=replace(bundle.network, directions=decoder[:, order] * signs))


def standard_arm(name: str, bundle: Bundle, seed: int, examples: Sequence[Problem] = ()) -> Arm:
    prompt = bundle.prompt
    if name == "few-shot" and not examples:
        raise LRSError("the few-shot arm needs --examples FILE, with a solution column")
    arms = {
        "base": lambda: Arm(prompt),
        "steered": lambda: Arm(prompt, bundle),
        "random": lambda: Arm(prompt, scrambled(bundle, seed)),
        "scored": lambda: Arm(prompt, bundle.with_settings(mode="score")),
        "ungated": lambda: Arm(prompt, bundle.with_settings(reward_threshold=1)),
        "cot": lambda: Arm(replace(prompt, instruction=f"{prompt.instruction or ''} {STEP_BY_STEP}".strip())),
        "few-shot": lambda: Arm(prompt, examples=tuple((example.text, example.solution) for example in examples)),
    }
    if name not in arms:
        raise LRSError(f"unknown arm {name!r}: choose from {', '.join(arms)}, or give NAME=BUNDLE")
    return arms[name]()


def is_looping(completion: Completion) -> bool:
    """Cut off while saying, digits aside, what it has said twice before."""
    text = re.sub(r"\d", "0", completion.text)
    return completion.truncated and bool(text) and text.count(text[-LOOP_LETTERS:]) > 2


@dataclass
class Answers:
    """One arm's answers: a row per problem, a column per sample."""

    completions: list[list[Completion]]
    grades: list[list[Grade]]

    def where(self, outcome: str) -> NDArray[np.bool_]:
        return np.array([[grade.outcome == outcome for grade in row] for row in self.grades])

    def tried(self) -> Tried:
        looped = [list(map(is_looping, row)) for row in self.completions]
        in_scope = [[bool(completion.steering.get("in_scope")) for completion in row] for row in self.completions]
        return Tried(self.where("correct"), self.where("truncated"), np.array(looped), np.array(in_scope))


@dataclass(frozen=True)
class Runner:
    """Runs every arm on the same batches with the same seeds."""

    model: str
    engine: EngineOptions
    sampling: Sampling
    grader: Grader
    folder: Path | None = None
    """keeps the answers, so that a rerun resumes"""

    def answer(self, name: str, arm: Arm, requests: Sequence[str]) -> list[list[Completion]]:
        if arm.bundle and self.engine.kind == "server":
            raise LRSError("each arm needs its own bundle, which a server cannot load: use --engine hf or vllm")
        chats = [arm.prompt.chat(request, arm.examples) for request in requests]
        with closing(ResumableEngine(self.engine, self.model, arm.bundle, self.folder, name)) as engine:
            return engine.generate(chats, self.sampling, arm.bundle.settings if arm.bundle else None)

    def run(self, name: str, arm: Arm, problems: Sequence[Problem]) -> Answers:
        completions = self.answer(name, arm, [problem.text for problem in problems])
        grades = [
            [self.grader(completion.text, problem.answer, completion.truncated) for completion in row]
            for problem, row in zip(problems, completions, strict=True)
        ]
        return Answers(completions, grades)
