"""The rounds themselves, with a checkpoint after each."""

import io
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lrs.core.bundle import Bundle
from lrs.core.network import Network, moved
from lrs.core.settings import Settings
from lrs.engines.hf.engine import HFEngine
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.files import read_sealed, write_sealed
from lrs.reports.statistics import auroc
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.training.guide import STEP_SIZE
from lrs.training.rounds.groups import compared, credits
from lrs.training.rounds.learner import Learner
from lrs.training.rounds.update import Updater

STEERING = Settings(step_size=STEP_SIZE, scope="all")
ROUND_PROBLEMS, GROUPS_PER_STEP, SIZE_COST = 32, 10, 0.05
Point = dict[str, Any]
"""of the learning curve: what one round measured, before it learned from those samples"""


@dataclass
class Rounds:
    engine: HFEngine
    start: Bundle
    problems: Sequence[Problem]
    grader: Grader
    sampling: Sampling
    budget: int
    """generated tokens; the round that passes it is the last"""
    learning_rate: float

    def run(self, checkpoint: Path, show: Callable[[Point], None]) -> tuple[Network, list[Point]]:
        """`checkpoint` must be this job's alone."""
        model = self.engine.model
        learner = Learner(moved(self.start.network, model.device))
        updater = Updater(model, self.start.layer, learner, SIZE_COST)
        curve: list[Point] = []
        if kept := read_sealed(checkpoint):
            saved = torch.load(io.BytesIO(kept), map_location=model.device, weights_only=True)
            learner.load_state_dict(saved["learner"])
            updater.optimizer.load_state_dict(saved["optimizer"])
            curve = saved["curve"]
        while (spent := curve[-1]["tokens"] if curve else 0) < self.budget:
            curve.append(self._round(updater, len(curve), spent))
            state = {"learner": learner.state_dict(), "optimizer": updater.optimizer.state_dict(), "curve": curve}
            torch.save(state, buffer := io.BytesIO())
            write_sealed(checkpoint, buffer.getvalue())
            show(curve[-1])
        return moved(learner.network(), "cpu"), curve

    def _problems(self, index: int) -> list[Problem]:
        """Each pass over the problems has its own order."""
        rounds_per_pass = -(-len(self.problems) // ROUND_PROBLEMS)
        passes, place = divmod(index, rounds_per_pass)
        order = random.Random(self.sampling.seed_for(f"pass {passes}")).sample(self.problems, len(self.problems))
        return order[place::rounds_per_pass]

    def _round(self, updater: Updater, index: int, spent: int) -> Point:
        problems, bundle = self._problems(index), replace(self.start, network=moved(updater.learner.network(), "cpu"))
        sampled = self.engine.use(bundle, Recording(bundle.layer)).generate(
            [bundle.prompt.chat(problem.text) for problem in problems],
            replace(self.sampling, seed=self.sampling.seed_for(index)),
            STEERING,
        )
        earned = [credits(own, problem.answer, self.grader) for own, problem in zip(sampled, problems, strict=True)]
        groups = list(filter(None, map(compared, sampled, earned, strict=True)))
        steps = -(-len(groups) // GROUPS_PER_STEP)
        rate = self.learning_rate * min(1, (index + 1) / 3, 2 * (1 - spent / self.budget))
        losses = [updater.step(groups[step::steps], self.sampling.temperature, rate) for step in range(steps)]
        lengths = [completion.tokens for completion in itertools.chain(*sampled)]
        return {
            "round": index + 1,
            "tokens": spent + sum(lengths),
            "accuracy": fmean(credit or 0 for credit in itertools.chain(*earned)),
            "length": fmean(lengths),
            "mixed_share": len(groups) / len(problems),
            "auroc_within_problem": _auroc_within(sampled, earned),
        } | {name: fmean(loss[name] for loss in losses) for name in (losses[0] if losses else ())}


def _auroc_within(sampled: Sequence[Sequence[Completion]], earned: Sequence[Sequence[float | None]]) -> float | None:
    """Among finished answers, since any score can tell that an answer was cut off."""
    areas = []
    for completions, own in zip(sampled, earned, strict=True):
        pairs = [(c, credit) for c, credit in zip(completions, own, strict=True) if not c.truncated]
        is_right = [(credit or 0) >= 0.5 for _, credit in pairs]
        if (area := auroc(is_right, [completion.steering["score"] or 0 for completion, _ in pairs])) is not None:
            areas.append(area)
    return fmean(areas) if areas else None
