"""How well the reward tells right answers from wrong ones, beside two signals that need no training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lrs.reports.statistics import auroc, mean_interval


class Signals(NamedTuple):
    reward: float
    confidence: float
    shortness: float

    @classmethod
    def of(cls, score: float | None, confidence: Sequence[float] | None, tokens: int) -> Signals:
        """An answer with no tokens to score ranks last."""
        return cls(score or 0.0, float(np.log(confidence).mean()) if confidence else -np.inf, -tokens)


def ranking(is_right: ArrayLike, signals: Sequence[Sequence[Signals]]) -> dict[str, Any]:
    """Each signal's AUROC over all answers, and among one problem's samples. Both arguments have a row a problem."""
    right, figures = np.asarray(is_right, dtype=bool), dict[str, Any]()
    for name, scores in zip(Signals._fields, np.moveaxis(np.array(signals), -1, 0), strict=True):
        figures[name] = auroc(right.ravel(), scores.ravel())
        if within := [value for value in map(auroc, right, scores, strict=True) if value is not None]:
            figures[f"{name}_within_problem"] = float(np.mean(within))
            figures[f"{name}_within_problem_ci95"] = mean_interval(within)
    return figures
