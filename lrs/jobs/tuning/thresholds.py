"""Choosing how a bundle votes, on validation problems."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.trace import Scorer
from lrs.engines.respondent import Respondent
from lrs.evaluation.arms import Runner
from lrs.reports.calibration import fit_logistic, is_usable
from lrs.tasks.problems import Problem
from lrs.training.options import VotingOptions
from lrs.voting.pool import MARGINS, SIGNALS, Pool, Recount
from lrs.voting.tally import SAMPLES, Policy

DROPPED_SHARES = (0.15, 0.3, 0.45, 0.6, 0.75)
MOST_DROPPED = (1, 2, 3, None)
ROTATIONS = range(0, SAMPLES, 2)


def _weighing(pool: Pool, arm: str, focus: float) -> tuple[Policy, bool]:
    """A policy with only its weights fitted, and whether the signal is above chance. If not, it is ignored."""
    finished = [
        (problem, index, Scorer(focus=focus).features(signal))
        for problem, row in enumerate(pool.attempts)
        for index, signal in enumerate(map(SIGNALS[arm], row))
        if pool.answers[problem][index] is not None and signal
    ]
    features = np.array([[*pair, index == 0] for _, index, pair in finished]).reshape(-1, 3)
    labels = np.array([pool.right[problem, index] for problem, index, _ in finished], dtype=bool)
    independent = np.array([index == 1 for _, index, _ in finished], dtype=bool)
    usable = is_usable(labels[independent], features[independent, :2].sum(axis=1))
    mean, tail, greedy_bonus, bias = fit_logistic(features * [usable, usable, 1], labels.tolist())
    return Policy(Scorer(mean, tail, bias, focus=focus), greedy_bonus), usable


class _Measured(NamedTuple):
    kept: float
    """the share of problems that both this policy and the whole vote get right"""
    accuracy: float
    tokens: float


def _search(recount: Recount, weighing: Policy, thresholds: Sequence[float], budget: float) -> dict[Policy, _Measured]:
    whole, measured = recount.outcomes(replace(weighing, margin=math.inf)).right, {}
    for stop_below, most_dropped in [(0.0, None), *product(thresholds, MOST_DROPPED)]:
        for margin in MARGINS:
            policy = replace(weighing, margin=margin, stop_below=stop_below, most_dropped=most_dropped)
            right, tokens = map(np.array, zip(*(recount.outcomes(policy, turn) for turn in ROTATIONS), strict=True))
            measured[policy] = _Measured(float((right & whole).mean()), float(right.mean()), float(tokens.mean()))
            if tokens.mean() > budget:  # a wider margin costs more still
                break
    return measured


def _choose(pool: Pool, arm: str, scorer: Scorer, share: float) -> dict[str, Any]:
    """Within the token budget, the policy that keeps most of the whole vote's right answers; else the cheapest.

    Accuracy would choose worse: it also counts a policy's lucky wins, which do not carry over to other problems.
    """
    weighing, usable = _weighing(pool, arm, scorer.focus if arm == "latent" else 0.0)
    recount = Recount(pool, arm, weighing, scorer)
    lowest = [lows[-1] for row in recount.lows for lows in row if len(lows) and np.isfinite(lows[-1])]
    thresholds = np.quantile(lowest, DROPPED_SHARES).tolist() if usable and lowest else []
    budget = share * pool.majority().tokens.mean()
    measured = _search(recount, weighing, thresholds, budget)
    best = max(measured, key=lambda p: (-max(measured[p].tokens, budget), measured[p].kept, -measured[p].tokens))

    runs = [recount.tallies(best, rotation) for rotation in ROTATIONS]
    evidence = [tally.evidence() for tallies in runs for tally in tallies]
    right = np.concatenate([pool.outcomes(tallies).right for tallies in runs])
    policy = replace(best, calibration=tuple(fit_logistic(evidence, right.tolist())))
    _, accuracy, tokens = measured[best]
    figures = {"signal_used": usable, "candidates": len(measured), "accuracy": accuracy, "tokens": tokens}
    return {"policy": asdict(policy) | {"weigher": policy.weigher.to_dict()}, **figures}


def with_thresholds(bundle: Bundle, runner: Runner, problems: Sequence[Problem], options: VotingOptions) -> Bundle:
    """With new entries in `Bundle.voting`, for the modes that `options` name."""
    distinct, most, seed = list(dict.fromkeys(problems)), runner.sampling.max_tokens, runner.sampling.seed
    random.Random(seed).shuffle(distinct)
    voting = dict(bundle.voting)
    if options.stages:
        progress.stage("choosing how attempts vote")
    for mode in options.modes(bundle.settings.mode):
        asked = Respondent(bundle, runner.session, steer=mode == "steer", max_tokens=most, seed=seed, out=runner.folder)
        pool = Pool.of(asked, distinct[: options.voting_problems], runner.grader)
        accuracy, tokens = np.mean(pool.majority(), axis=1).tolist()
        arms = {arm: _choose(pool, arm, bundle.scorer, options.voting_budget) for arm in SIGNALS}
        voting[mode] = {"problems": len(pool.attempts), "majority": {"accuracy": accuracy, "tokens": tokens}, **arms}
    return replace(bundle, voting=voting)
