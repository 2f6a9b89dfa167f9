"""Choosing a bundle's default settings on validation problems, by successive halving."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from lrs.core.bundle import GAIN, Bundle
from lrs.core.settings import LIMITS, Settings
from lrs.evaluation.arms import Arm, Runner
from lrs.evaluation.verdict import Tried, judge
from lrs.tasks.problems import Problem, distinct_key, problem_key

UNSURE = 0.72


def candidates(bundle: Bundle) -> list[Settings]:
    """Around the settings that training chose, which come first and so win ties."""
    trained = Settings(**bundle.training.get("settings", asdict(bundle.settings)) | {"mode": "steer", "scope": "auto"})
    sizes = [min(trained.step_size * factor, LIMITS["step_size"][2]) for factor in (0.7, 1.4)]
    gated = {"reward_threshold": bundle.validation.get("median_reward", 0.5), "confidence_threshold": UNSURE}
    other_gate = gated if trained.reward_threshold == 1 else {"reward_threshold": 1.0}
    return list(
        dict.fromkeys([trained, *(replace(trained, step_size=size) for size in sizes), trained.updated(other_gate)])
    )


def tune(bundle: Bundle, runner: Runner, problems: Sequence[Problem], rivals: int = 1) -> Bundle:
    """The bundle with the best settings and a verdict. Each round doubles the problems and halves the field.

    `rivals` counts the bundles, this one included, that are being chosen among on these problems.
    """
    problems = list({distinct_key(problem.text): problem for problem in problems}.values())
    random.Random(runner.sampling.seed).shuffle(problems)
    field = every = candidates(bundle)
    rounds: dict[Settings | None, list[Tried]] = {settings: [] for settings in [None, *every]}

    def so_far(settings: Settings | None) -> Tried:
        return Tried(*map(np.concatenate, zip(*rounds[settings], strict=True)))

    def rank(settings: Settings) -> tuple[bool, int, int]:
        tried = so_far(settings)
        return tried.looped.sum() > so_far(None).looped.sum(), -tried.right.sum(), every.index(settings)

    start = 0
    for halvings in reversed(range((len(every) - 1).bit_length() + 1)):
        end = -(-len(problems) // 2**halvings)
        for settings in [None, *field] if end > start else ():
            arm = Arm(bundle.prompt, replace(bundle, settings=settings).on_trial() if settings else None)
            rounds[settings].append(runner.run("tuning", arm, problems[start:end]).tried())
        field, start = sorted(field, key=rank)[: -(-len(field) // 2)], end

    (best,) = field
    found = judge(so_far(None), so_far(best), len(every) * rivals)
    return replace(
        bundle,
        settings=replace(best, mode="steer" if found["verdict"] == GAIN else "score"),
        validation=bundle.validation | {"steering": found},
        seen_problems=bundle.seen_problems | {problem_key(problem.text) for problem in problems},
    )
