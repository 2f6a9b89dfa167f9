"""Choosing a bundle's default settings on validation problems, by successive halving."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from lrs import progress
from lrs.core.bundle import GAIN, Bundle
from lrs.core.pushes import MAX_STRENGTH
from lrs.core.settings import LIMITS, Settings
from lrs.evaluation.arms import Answers, Arm, Runner
from lrs.evaluation.verdict import judge
from lrs.tasks.problems import Problem, distinct_key, problem_key

UNSURE = 0.72


def _scaled(settings: Settings, factor: float) -> Settings:
    pushes = {
        feature: max(-MAX_STRENGTH, min(size * factor, MAX_STRENGTH)) for feature, size in settings.pushes.items()
    }
    return settings.updated({"step_size": min(settings.step_size * factor, LIMITS["step_size"][2]), "features": pushes})


def candidates(bundle: Bundle) -> list[Settings]:
    """Around the settings that training chose, which come first and so win ties."""
    trained = Settings(**bundle.training.get("settings", asdict(bundle.settings)) | {"mode": "steer", "scope": "auto"})
    gated = {"reward_threshold": bundle.validation.get("median_reward", 0.5), "confidence_threshold": UNSURE}
    other_gate = gated if trained.reward_threshold == 1 else {"reward_threshold": 1.0}
    resized = [_scaled(trained, factor) for factor in (0.7, 1.4)]
    return list(dict.fromkeys([trained, *resized, trained.updated(other_gate)]))


def choose_settings(bundle: Bundle, runner: Runner, problems: Sequence[Problem], rivals: int = 1) -> Bundle:
    """The bundle with the best settings and a verdict. Each round doubles the problems and halves the field.

    `rivals` counts the bundles, this one included, that are being chosen among on these problems.
    """
    problems = list({distinct_key(problem.text): problem for problem in problems}.values())
    random.Random(runner.sampling.seed).shuffle(problems)
    field = every = candidates(bundle)
    halvings = (len(every) - 1).bit_length()
    rounds = list(pairwise([0, *(-(-len(problems) // 2**left) for left in reversed(range(halvings + 1)))]))
    total = sum((1 + -(-len(every) // 2**past)) * (end - start) for past, (start, end) in enumerate(rounds))
    so_far: dict[Settings | None, Answers] = {}

    def rank(settings: Settings) -> tuple[bool, int, int]:
        return so_far[settings].loops > so_far[None].loops, -so_far[settings].right.sum(), every.index(settings)

    progress.stage(f"trying {len(every)} settings on {len(problems)} problems")
    with progress.bar("tuning", total * runner.sampling.samples) as bar:
        for start, end in rounds:
            for settings in [None, *field] if end > start else ():
                arm = Arm(bundle.prompt, replace(bundle, settings=settings).on_trial() if settings else None)
                answers = runner.run(arm, problems[start:end], bar.update)
                so_far[settings] = so_far[settings] + answers if start else answers
            field = sorted(field, key=rank)[: -(-len(field) // 2)]

    (best,) = field
    found = judge(so_far[None], so_far[best], len(every) * rivals)
    return replace(
        bundle,
        settings=replace(best, mode="steer" if found["verdict"] == GAIN else "score"),
        validation=bundle.validation | {"steering": found},
        seen_problems=bundle.seen_problems | {problem_key(problem.text) for problem in problems},
    )
