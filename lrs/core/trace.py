"""Per-token results of one sequence, and the score that sums them up."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any

from lrs.errors import LRSError

REWARD_MARGIN = 1e-6
MOST_FOCUS = 20
GRACE_TOKENS = 16
"""`stop_below` waits for this many scored tokens"""


def _logit(reward: float) -> float:
    reward = min(max(reward, REWARD_MARGIN), 1 - REWARD_MARGIN)
    return math.log(reward / (1 - reward))


@dataclass(frozen=True)
class Scorer:
    """A logistic fit of correctness to a weighted mean of all tokens' reward logits, and the mean of the last few."""

    mean_weight: float = 1.0
    tail_weight: float = 0.0
    bias: float = 0.0
    tail: int = 8
    focus: float = 0.0
    """a token weighs exp(focus * |logit|), so that a telling token is not lost among many that say nothing"""

    def __post_init__(self) -> None:
        if not math.isfinite(self.mean_weight + self.tail_weight + self.bias) or index(self.tail) < 1:
            raise LRSError("the score's weights must be finite, and its tail at least 1")
        if not 0 <= self.focus <= MOST_FOCUS:
            raise LRSError(f"the score's focus must be from 0 to {MOST_FOCUS}; got {self.focus!r}")

    def to_dict(self) -> dict[str, Any]:
        """With no focus, as releases before it wrote a score."""
        return {name: value for name, value in vars(self).items() if name != "focus" or value}

    def weight(self, logit: float) -> float:
        return math.exp(self.focus * abs(logit))

    def features(self, rewards: Sequence[float]) -> tuple[float, float]:
        logits = [_logit(reward) for reward in rewards]
        tail, weights = logits[-self.tail :], list(map(self.weight, logits))
        return math.sumprod(weights, logits) / sum(weights), sum(tail) / len(tail)

    def __call__(self, rewards: Sequence[float]) -> float | None:
        return self.probability(*self.features(rewards)) if rewards else None

    def probability(self, mean: float, tail: float) -> float:
        return 0.5 + 0.5 * math.tanh((self.mean_weight * mean + self.tail_weight * tail + self.bias) / 2)


NO_SCORER = Scorer(0.0, 0.0, 0.0, tail=1)
"""of a bundle with no reward model, whose answers get no score"""


class Watch:
    """The score of a growing sequence, for `stop_below`, at a cost per token that does not grow."""

    def __init__(self, scorer: Scorer, stop_below: float = 0.0) -> None:
        self.scorer, self.stop_below = scorer, stop_below
        self.count, self.total, self.weights = 0, 0.0, 0.0
        self.tail: deque[float] = deque(maxlen=scorer.tail)

    def add(self, reward: float) -> float:
        """The score so far, or infinity while it is too early to tell."""
        self.tail.append(logit := _logit(reward))
        weight = self.scorer.weight(logit)
        self.count, self.total, self.weights = self.count + 1, self.total + weight * logit, self.weights + weight
        if self.count < GRACE_TOKENS:
            return math.inf
        return self.scorer.probability(self.total / self.weights, sum(self.tail) / len(self.tail))

    def gives_up(self, reward: float) -> bool:
        return self.add(reward) < self.stop_below


@dataclass
class Trace:
    """Entry `i` is about generated token `i`. The last is never fed back and has none, unless it is the only one."""

    mode: str
    reward: list[float] = field(default_factory=list)
    steered: list[bool] = field(default_factory=list)
    scorer: Scorer = field(default_factory=Scorer, repr=False)
    dropped: bool = False
    """ended by `stop_below`"""
    in_scope: bool | None = True
    """False if the scope gate left it alone, with stock text and no rewards; None in mode off, which does not ask"""

    def __post_init__(self) -> None:
        if self.mode == "off":
            self.in_scope = None

    @property
    def score(self) -> float | None:
        """The bundle's estimate, in [0, 1], that the answer is right. None if no token was scored."""
        return self.scorer(self.reward) if self.scorer != NO_SCORER else None

    def summary(self, per_token: bool = False) -> dict[str, Any]:
        summary = {
            "mode": self.mode,
            "in_scope": self.in_scope,
            "score": self.score,
            "scored_tokens": len(self.reward),
            "steered_tokens": sum(self.steered),
        } | ({"dropped": True} if self.dropped else {})
        return summary | {"reward": list(self.reward), "steered": list(self.steered)} if per_token else summary
