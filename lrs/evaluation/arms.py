"""The ways of answering that an evaluation compares, and running one of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lrs.core.bundle import Bundle
from lrs.core.prompt import PromptStyle
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.resumable import ResumableEngine
from lrs.engines.session import Session
from lrs.errors import LRSError
from lrs.progress import Progress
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
        raise LRSError("the few-shot arm needs `examples`, with a solution column")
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


class Answers:
    """One arm's answers: a row per problem, a column per sample."""

    def __init__(self, completions: list[list[Completion]], grades: list[list[Grade]]) -> None:
        self.completions, self.grades = completions, grades
        self.outcomes = np.array([[grade.outcome for grade in row] for row in grades])
        self.right, self.truncated = self.outcomes == "correct", self.outcomes == "truncated"
        self.in_scope, self.loops = self.each(lambda answer: answer.in_scope), int(self.each(is_looping).sum())

    def __add__(self, more: Answers) -> Answers:
        return Answers(self.completions + more.completions, self.grades + more.grades)

    def each(self, measure: Callable[[Completion], Any]) -> NDArray[Any]:
        return np.array([list(map(measure, row)) for row in self.completions])


@dataclass(frozen=True)
class Runner:
    """Runs every arm on the same batches with the same seeds."""

    session: Session
    sampling: Sampling
    grader: Grader
    folder: Path | None = None
    """keeps the answers, so that a rerun resumes"""

    def answer(self, arm: Arm, requests: Sequence[str], done: Progress) -> list[list[Completion]]:
        if arm.bundle and self.session.options.kind == "server":
            raise LRSError("each arm needs its own bundle, which a server cannot load: set `engine` to hf or vllm")
        chats = [arm.prompt.chat(request, arm.examples) for request in requests]
        engine = ResumableEngine(self.session, self.folder, arm.bundle)
        return engine.generate(chats, self.sampling, arm.bundle.settings if arm.bundle else None, done)

    def run(self, arm: Arm, problems: Sequence[Problem], done: Progress) -> Answers:
        completions = self.answer(arm, [problem.text for problem in problems], done)
        grades = [
            [self.grader(completion.text, problem.answer, completion.truncated) for completion in row]
            for problem, row in zip(problems, completions, strict=True)
        ]
        return Answers(completions, grades)
