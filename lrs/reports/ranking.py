"""How well the reward tells right answers from wrong ones, beside two signals that need no training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lrs.reports.statistics import auroc, mean_interval


def signals_of(score: float | None, confidence: Sequence[float] | None, tokens: int) -> tuple[float, float, float]:
    """An answer with no tokens to score ranks last."""
    return score or 0.0, float(np.log(confidence).mean()) if confidence else -np.inf, -tokens


def ranking(is_right: ArrayLike, signals: Sequence[Sequence[tuple[float, float, float]]]) -> dict[str, Any]:
    """Each signal's AUROC over all answers, and among one problem's samples. Both arguments have a row a problem."""
    right, figures = np.asarray(is_right, dtype=bool), dict[str, Any]()
    for name, scores in zip(("reward", "confidence", "shortness"), np.moveaxis(np.array(signals), -1, 0), strict=True):
        figures[name] = auroc(right.ravel(), scores.ravel())
        if within := [value for value in map(auroc, right, scores, strict=True) if value is not None]:
            figures[f"{name}_within_problem"] = float(np.mean(within))
            figures[f"{name}_within_problem_ci95"] = mean_interval(within)
    return figures
