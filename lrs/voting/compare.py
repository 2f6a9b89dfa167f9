"""`lrs solve --compare`: accuracy against tokens, for each way of answering."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from lrs.core.trace import Scorer
from lrs.errors import LRSError
from lrs.reports.calibration import measure
from lrs.reports.ranking import ranking, signals_of
from lrs.reports.statistics import accuracy_interval, paired, ratio_interval
from lrs.voting.pool import MARGINS, SIGNALS, Outcomes, Pool, Recount
from lrs.voting.tally import SAMPLES, Policy

MARGIN_STEPS = 2**14


def _point(outcomes: Outcomes) -> dict[str, Any]:
    return {"accuracy": float(outcomes.right.mean()), "tokens": float(outcomes.tokens.mean())}


def _described(outcomes: Outcomes, majority: Outcomes) -> dict[str, Any]:
    return _point(outcomes) | {
        "accuracy_ci95": accuracy_interval(outcomes.right),
        "over_majority": paired(majority.right, outcomes.right)._asdict(),
        "token_share": float(outcomes.tokens.sum() / majority.tokens.sum()),
        "token_share_ci95": ratio_interval(outcomes.tokens, majority.tokens),
    }


def _able_to_spend(recount: Recount, policy: Policy, tokens: int) -> Policy:
    """Allow more drops until the widest margin spends as many tokens; failing that, drop nothing."""
    for most in range(policy.most_dropped or SAMPLES, SAMPLES + 1):
        patient = replace(policy, most_dropped=most)
        if recount.outcomes(replace(patient, margin=policy.attempts)).tokens.sum() >= tokens:
            return patient
    return replace(policy, stop_below=0.0)


def _at_equal_tokens(recount: Recount, policy: Policy, tokens: int) -> Outcomes:
    """At the least margin that spends as many tokens. No label is read in finding it."""
    policy = _able_to_spend(recount, policy, tokens)

    def at(step: int) -> Outcomes:
        return recount.outcomes(replace(policy, margin=policy.attempts * step / MARGIN_STEPS))

    return at(bisect_left(range(MARGIN_STEPS), True, lo=1, key=lambda step: bool(at(step).tokens.sum() >= tokens)))


def compare_votes(pool: Pool, policies: dict[str, Policy], scorer: Scorer, **others: Outcomes) -> dict[str, Any]:
    """The voting arms are counted on one pool of attempts. `others` are arms that ran apart."""
    if not (in_scope := np.array([row[0].in_scope for row in pool.attempts])).any():
        raise LRSError("all of these problems are out of the bundle's scope: set `scope` to all to compare anyway")
    recounts = {arm: Recount(pool, arm, policy, scorer) for arm, policy in policies.items()}
    tallies = recounts["latent"].tallies(policies["latent"])
    latent, majority = pool.outcomes(tallies), pool.majority()
    confidence = _at_equal_tokens(recounts["confidence"], policies["confidence"], int(latent.tokens.sum()))
    outcomes = {"greedy": pool.majority(range(1)), "majority": majority, "confidence": confidence, "latent": latent}
    arms = {name: _described(found, majority) for name, found in (outcomes | others).items()}
    arms["latent"]["over_confidence"] = paired(confidence.right, latent.right)._asdict()
    stated = np.array(list(map(policies["latent"].confidence, tallies)))
    arms["latent"]["calibration"] = measure(latent.right[in_scope], stated[in_scope])
    arms["latent"]["in_scope_share"] = float(in_scope.mean())
    arms["majority"]["curve"] = [_point(pool.majority(range(1, 2 + count))) for count in range(SAMPLES)]
    for arm, policy in policies.items():
        arms[arm]["curve"] = [_point(recounts[arm].outcomes(replace(policy, margin=margin))) for margin in MARGINS]
    sampled = [row[1:] for row in pool.attempts if row[0].in_scope]
    signals = [[signals_of(scorer(a.reward), SIGNALS["confidence"](a), a.tokens) for a in row] for row in sampled]
    return {"arms": arms, "auroc": ranking(pool.right[in_scope, 1:], signals)}
