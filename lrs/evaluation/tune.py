"""Choosing a bundle's default settings on validation problems, by successive halving."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from lrs.core.bundle import GAIN, HARM, NO_GAIN, Bundle
from lrs.core.settings import LIMITS, Settings
from lrs.evaluation.arms import Arm, Runner
from lrs.evaluation.statistics import Paired, paired
from lrs.tasks.problems import Problem, problem_key

SIGNIFICANCE = 0.05
UNSURE = 0.72


def candidates(bundle: Bundle) -> list[Settings]:
    """Around the settings that training chose, which come first and so win ties."""
    trained = Settings(**bundle.training.get("settings", asdict(bundle.settings)) | {"mode": "steer"})
    sizes = [min(trained.step_size * factor, LIMITS["step_size"][2]) for factor in (0.7, 1.4)]
    gated = {"reward_threshold": bundle.validation.get("median_reward", 0.5), "confidence_threshold": UNSURE}
    other_gate = gated if trained.reward_threshold == 1 else {"reward_threshold": 1.0}
    return list(
        dict.fromkeys([trained, *(replace(trained, step_size=size) for size in sizes), trained.updated(other_gate)])
    )


def verdict(result: Paired, tried: int) -> str:
    """The winner of several tries must clear a bar that many times higher. Harm gets no such allowance."""
    if result.gain > 0 and result.p * tried < SIGNIFICANCE:
        return GAIN
    return HARM if result.gain < 0 and result.p < SIGNIFICANCE else NO_GAIN


def tune(bundle: Bundle, runner: Runner, problems: Sequence[Problem], rivals: int = 1) -> Bundle:
    """The bundle with the best settings and a verdict. Each round doubles the problems and halves the field.

    `rivals` counts the bundles, this one included, that are being chosen among on these problems.
    """
    problems = list({problem_key(problem.text): problem for problem in problems}.values())
    random.Random(runner.sampling.seed).shuffle(problems)
    field = every = candidates(bundle)
    right: dict[Settings | None, list[np.ndarray]] = {settings: [] for settings in [None, *every]}
    start = 0
    for halvings in reversed(range((len(every) - 1).bit_length() + 1)):
        end = -(-len(problems) // 2**halvings)
        for settings in [None, *field] if end > start else ():
            arm = Arm(bundle.prompt, replace(bundle, settings=settings) if settings else None)
            right[settings].extend(runner.run("tuning", arm, problems[start:end]).where("correct"))
        field = sorted(field, key=lambda settings: (-np.sum(right[settings]), every.index(settings)))
        field, start = field[: -(-len(field) // 2)], end

    (best,) = field
    result = paired(right[None], right[best])
    found = verdict(result, len(every) * rivals)
    figures = {"verdict": found, "problems": len(problems), "candidates": len(every) * rivals}
    accuracy = {"base_accuracy": float(np.mean(right[None])), "steered_accuracy": float(np.mean(right[best]))}
    return replace(
        bundle,
        settings=replace(best, mode="score" if found == HARM else "steer"),
        validation=bundle.validation | {"steering": figures | accuracy | result._asdict()},
        seen_problems=bundle.seen_problems | {problem_key(problem.text) for problem in problems},
    )
