"""`lrs solve --compare`: accuracy against tokens, for each way of answering."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from lrs.core.trace import Scorer
from lrs.engines.protocol import Completion
from lrs.errors import LRSError
from lrs.reports.calibration import measure, when_sure
from lrs.reports.ranking import Ranked, ranking
from lrs.reports.statistics import accuracy_interval, paired, ratio_interval
from lrs.voting.pool import MARGINS, SIGNALS, Outcomes, Pool, Recount
from lrs.voting.tally import SAMPLES, Policy

MARGIN_STEPS = 2**14


def _point(outcomes: Outcomes) -> dict[str, Any]:
    return {"accuracy": float(outcomes.right.mean()), "tokens": float(outcomes.tokens.mean())}


def _beside(outcomes: Outcomes, majority: Outcomes) -> dict[str, Any]:
    return {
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


def _majority_curve(pool: Pool) -> list[dict[str, Any]]:
    return [_point(pool.majority(slice(-count, None))) for count in range(1, SAMPLES + 1)]


def _ranking(pool: Pool, scorer: Scorer) -> dict[str, Any]:
    def finished(attempts: list[Completion], right: Any) -> list[Ranked]:
        sampled = ((a, is_right) for a, is_right in zip(attempts[1:], right[1:], strict=True) if not a.truncated)
        return [Ranked.of(is_right, scorer(a.reward), SIGNALS["confidence"](a), a.tokens) for a, is_right in sampled]

    return ranking(
        [finished(row, right) for row, right in zip(pool.attempts, pool.right, strict=True) if row[0].in_scope]
    )


def compare_votes(
    pool: Pool, policies: dict[str, Policy], scorer: Scorer, stock: Pool | None = None, **others: Outcomes
) -> dict[str, Any]:
    """The voting arms are counted on one pool of attempts. If those are steered, `stock` has the model's own samples.

    `others` are arms that ran apart.
    """
    if not (in_scope := np.array([row[0].in_scope for row in pool.attempts])).any():
        raise LRSError("all of these problems are out of the bundle's scope: set `scope` to all to compare anyway")
    recounts = {arm: Recount(pool, arm, policy, scorer) for arm, policy in policies.items()}
    tallies = recounts["latent"].tallies(policies["latent"])
    latent, majority = pool.outcomes(tallies), pool.majority()
    confidence = _at_equal_tokens(recounts["confidence"], policies["confidence"], int(latent.tokens.sum()))
    outcomes = {"greedy": pool.majority(slice(1)), "majority": majority, "confidence": confidence, "latent": latent}
    outcomes |= {"stock_majority": stock.majority()} if stock else {}
    arms = {
        name: _point(found) | {"accuracy_ci95": accuracy_interval(found.right)} | _beside(found, majority)
        for name, found in (outcomes | others).items()
    }
    arms["latent"]["over_confidence"] = paired(confidence.right, latent.right)._asdict()
    stated = np.array(list(map(policies["latent"].confidence, tallies)))
    arms["latent"]["calibration"] = measure(latent.right[in_scope], stated[in_scope])
    arms["latent"]["in_scope_share"] = float(in_scope.mean())
    arms["latent"]["when_sure"] = when_sure(latent.right, stated * in_scope)
    arms["majority"]["curve"] = _majority_curve(pool)
    if stock:
        arms["stock_majority"]["curve"] = _majority_curve(stock)
        arms["latent"]["against_stock"] = _beside(latent, outcomes["stock_majority"])
    for arm, policy in policies.items():
        arms[arm]["curve"] = [_point(recounts[arm].outcomes(replace(policy, margin=margin))) for margin in MARGINS]
    return {"arms": arms, "auroc": _ranking(pool, scorer)}
