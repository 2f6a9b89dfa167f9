"""`lrs solve --compare`: accuracy against tokens, for each way of answering."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lrs.core.trace import Scorer
from lrs.engines.respondent import Record, Respondent
from lrs.errors import LRSError
from lrs.jobs.solve import by_harness, is_right
from lrs.jobs.tuning.thresholds import MARGINS, replay_of, stored_policy
from lrs.metacognition.rule import Rule
from lrs.reports.calibration import measure
from lrs.reports.ranking import Signals, ranking
from lrs.reports.statistics import accuracy_interval, paired, ratio_interval
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.voting.pool import SIGNALS, Attempt, Outcomes, Pool, Replay
from lrs.voting.tally import SAMPLES, Policy

MATCHING_STEPS = 14


def _point(outcomes: Outcomes) -> Record:
    return {"accuracy": float(outcomes.right.mean()), "tokens": float(outcomes.tokens.mean())}


def _described(outcomes: Outcomes, majority: Outcomes) -> Record:
    return _point(outcomes) | {
        "accuracy_ci95": accuracy_interval(outcomes.right),
        "over_majority": paired(majority.right, outcomes.right)._asdict(),
        "token_share": float(outcomes.tokens.sum() / majority.tokens.sum()),
        "token_share_ci95": ratio_interval(outcomes.tokens, majority.tokens),
    }


def _able_to_spend(replay: Replay, policy: Policy, tokens: int) -> Policy:
    """Allow more drops until the widest margin spends as many tokens; failing that, drop nothing."""
    for most in range(policy.most_dropped or SAMPLES, SAMPLES + 1):
        patient = replace(policy, most_dropped=most)
        if replay.outcomes(replace(patient, margin=policy.attempts)).tokens.sum() >= tokens:
            return patient
    return replace(policy, stop_below=0.0)


def _at_equal_tokens(replay: Replay, policy: Policy, tokens: int) -> Outcomes:
    """At the least margin that spends as many tokens. No label is read in finding it."""
    policy = _able_to_spend(replay, policy, tokens)
    low, high = 0.0, float(policy.attempts)
    for _ in range(MATCHING_STEPS):
        middle = (low + high) / 2
        is_enough = replay.outcomes(replace(policy, margin=middle)).tokens.sum() >= tokens
        low, high = (low, middle) if is_enough else (middle, high)
    return replay.outcomes(replace(policy, margin=high))


def _ranking_of_samples(pool: Pool, scorer: Scorer) -> Record:
    def signals(attempt: Attempt) -> Signals:
        return Signals.of(scorer(attempt.signals["reward"]), attempt.signals["confidence"], attempt.tokens)

    sampled = [attempts[1:] for attempts in pool.attempts if attempts[0].in_scope]
    return ranking([[a.is_right for a in row] for row in sampled], [list(map(signals, row)) for row in sampled])


def compare(respondent: Respondent, problems: Sequence[Problem], grader: Grader, rule: Rule | None = None) -> Record:
    """The voting arms are replayed on one pool of attempts. With a rule, the harness runs too."""
    policies = {arm: stored_policy(respondent, arm) for arm in SIGNALS}
    assert respondent.bundle is not None
    pool = Pool(respondent, problems, grader)
    if not (in_scope := np.array([row[0].in_scope for row in pool.attempts])).any():
        raise LRSError("all of these problems are out of the bundle's scope: pass --scope all to compare anyway")
    replays = {arm: replay_of(pool, arm, policy, respondent.bundle) for arm, policy in policies.items()}
    tallies = replays["latent"].tallies(policies["latent"])
    latent, majority = pool.outcomes(tallies), pool.majority()
    confidence = _at_equal_tokens(replays["confidence"], policies["confidence"], int(latent.tokens.sum()))
    outcomes = {"greedy": pool.majority(range(1)), "majority": majority, "confidence": confidence, "latent": latent}
    if rule:
        solutions = by_harness([problem.text for problem in problems], respondent, rule)
        right = [is_right(solution, p.answer, grader) for solution, p in zip(solutions, problems, strict=True)]
        outcomes["harness"] = Outcomes(np.array(right), np.array([solution.tokens for solution in solutions]))

    arms = {name: _described(found, majority) for name, found in outcomes.items()}
    arms["latent"]["over_confidence"] = paired(confidence.right, latent.right)._asdict()
    stated = np.array(list(map(policies["latent"].confidence, tallies)))
    arms["latent"]["calibration"] = measure(latent.right[in_scope], stated[in_scope])
    arms["latent"]["in_scope_share"] = float(in_scope.mean())
    arms["majority"]["curve"] = [_point(pool.majority(range(1, 2 + count))) for count in range(SAMPLES)]
    for arm, policy in policies.items():
        arms[arm]["curve"] = [_point(replays[arm].outcomes(replace(policy, margin=margin))) for margin in MARGINS]
    made = {"n": len(problems), "model": respondent.model, "steered": respondent.steer}
    return made | {"arms": arms, "auroc": _ranking_of_samples(pool, respondent.bundle.scorer)}
