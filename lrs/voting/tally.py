"""A weighted vote that stops once it is settled. Live solving and recounts of stored attempts share it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from scipy.special import expit

from lrs.core.trace import Scorer

SAMPLES = 8
"""attempts in a majority vote; a settled vote makes at most these and one greedy attempt"""


class Ballot(NamedTuple):
    answer: str | None
    """None for an attempt that was cut off or gave no answer"""
    weight: float
    tokens: int
    attempt: int
    dropped: bool = False


@dataclass(frozen=True)
class Policy:
    weigher: Scorer
    """from a sampled attempt's per-token signal to the chance that it is right"""
    greedy_bonus: float = 0.0
    """added to the weigher's bias for the greedy attempt"""
    margin: float = 1.0
    """the lead, in weight, that settles a vote"""
    stop_below: float = 0.0
    attempts: int = 1 + SAMPLES
    calibration: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    """logistic weights of `Tally.evidence`, then the bias"""
    most_dropped: int | None = None
    """after so many hopeless attempts, more would be hopeless too"""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Policy:
        return replace(cls(**stored), weigher=Scorer(**stored["weigher"]), calibration=tuple(stored["calibration"]))

    def weight(self, signal: list[float], attempt: int) -> float:
        bias = self.weigher.bias + (self.greedy_bonus if attempt == 0 else 0)
        return replace(self.weigher, bias=bias)(signal or [0.5]) or 0.0

    def confidence(self, tally: Tally) -> float:
        return float(expit(sum(a * b for a, b in zip(self.calibration, [*tally.evidence(), 1], strict=True))))


UNWEIGHTED = Policy(Scorer(0.0, 0.0, 0.0), margin=1.0)
"""for a question that is out of scope: each vote weighs a half, so a lead of two settles it"""


class Tally:
    def __init__(self, ballots: Iterable[Ballot] = ()) -> None:
        self.ballots: list[Ballot] = []
        self.weights: dict[str, float] = defaultdict(float)
        self.dropped = 0
        for ballot in ballots:
            self.add(ballot)

    def add(self, ballot: Ballot) -> None:
        self.ballots.append(ballot)
        self.dropped += ballot.dropped
        if ballot.answer is not None:
            self.weights[ballot.answer] += ballot.weight

    @property
    def tokens(self) -> int:
        return sum(ballot.tokens for ballot in self.ballots)

    def evidence(self) -> tuple[float, float, int]:
        """The leader's weight, the runner-up's, and the attempts made."""
        leader, runner_up, *_ = [*sorted(self.weights.values(), reverse=True), 0.0, 0.0]
        return leader, runner_up, len(self.ballots)

    def is_settled(self, policy: Policy) -> bool:
        if self.dropped == policy.most_dropped:
            return True
        leader, runner_up, made = self.evidence()
        # No attempt weighs more than 1, so a lead of the attempts left cannot be lost.
        return leader - runner_up >= min(policy.margin, policy.attempts - made)

    def winner(self) -> Ballot | None:
        """The weightiest attempt that gave the leading answer. Ties go to the earlier."""
        valid = [ballot for ballot in self.ballots if ballot.answer is not None]
        return max(valid, key=lambda ballot: (self.weights[ballot.answer or ""], ballot.weight), default=None)


def settle(ballots: Iterable[Ballot], policy: Policy) -> Tally:
    tally = Tally()
    for ballot in ballots:
        tally.add(ballot)
        if tally.is_settled(policy):
            break
    return tally
