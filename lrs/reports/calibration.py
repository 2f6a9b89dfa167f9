"""How well a signal in [0, 1] tells right answers from wrong ones, and how well it is calibrated."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from lrs.reports.statistics import accuracy_interval, auroc, auroc_interval

BINS, RESAMPLES = 10, 1000
SURE = (0.5, 0.7, 0.8, 0.9)
PASS_AUROC, FAIL_AUROC, PASS_ECE, FAIL_ECE = 0.60, 0.55, 0.15, 0.25


def fit_logistic(features: Any, labels: Sequence[bool]) -> list[float]:
    """The weights, then the bias. With one kind of label, only its smoothed rate."""
    if len(set(labels)) < 2:
        return [0.0] * np.shape(features)[1] + [float(logit((sum(labels) + 1) / (len(labels) + 2)))]
    fitted = LogisticRegression().fit(features, labels)
    return [*fitted.coef_[0].tolist(), *fitted.intercept_.tolist()]


def _binned(is_right: Any, scores: Any) -> Any:
    """Rows of each bin's count, sum of scores and number right."""
    bins = np.minimum((scores * BINS).astype(int), BINS - 1)
    return np.array([np.bincount(bins, weights, BINS) for weights in (np.ones(len(bins)), scores, is_right)])


def _error(counts: Any, claimed: Any, right: Any) -> float:
    return float(np.abs(claimed - right).sum() / counts.sum())


def calibration_error(is_right: Any, scores: Any) -> float:
    """ECE, over ten bins of equal width."""
    return _error(*_binned(is_right, scores))


def error_by_problem(problems: Iterable[Any]) -> tuple[float, list[float]]:
    """ECE and its bootstrap interval. Each problem has a row of labels and a row of scores, and is drawn whole."""
    binned, chance = np.array([_binned(*problem) for problem in problems]), np.random.default_rng(0)
    errors = [_error(*chance.choice(binned, len(binned)).sum(0)) for _ in range(RESAMPLES)]
    return _error(*binned.sum(0)), np.quantile(errors, [0.025, 0.975]).tolist()


def when_sure(is_right: Any, scores: Any) -> list[dict[str, Any]]:
    """The share of answers given, and their accuracy, if those under each confidence are withheld."""
    return [
        {"abstain_below": least, "answered_share": float(np.mean(scores >= least))}
        | ({"accuracy": float(kept.mean()), "accuracy_ci95": accuracy_interval(kept)} if len(kept) else {})
        for least in SURE
        for kept in [is_right[scores >= least]]
    ]


def is_usable(is_right: ArrayLike, scores: ArrayLike) -> bool:
    """The paper's bar for AUROC, and an interval that leaves out chance."""
    area = auroc(is_right, scores)
    return area is not None and area >= FAIL_AUROC and auroc_interval(is_right, scores)[0] > 0.5


def measure(is_right: ArrayLike, scores: ArrayLike) -> dict[str, Any]:
    labels, values = np.asarray(is_right, dtype=bool), np.asarray(scores, dtype=float)
    if (area := auroc(labels, values)) is None:
        return {"n": len(labels), "auroc": None, "usable": False, "verdict": "absent"}
    error, interval = error_by_problem(zip(labels[:, None], values[:, None], strict=True))
    figures = {
        "n": len(labels),
        "auroc": area,
        "auroc_ci95": auroc_interval(labels, values),
        "ece": error,
        "ece_ci95": interval,
        "usable": is_usable(labels, values),
        "reliability": [[claimed / n, right / n, int(n)] for n, claimed, right in _binned(labels, values).T if n],
    }
    return figures | {"verdict": verdict([figures])}


def verdict(measured: Iterable[dict[str, Any]]) -> str:
    """The paper's four verdicts, for one signal or for several together."""
    pairs = [(figures["auroc"] or 0, figures.get("ece", 1)) for figures in measured]
    if all(area >= PASS_AUROC and error <= PASS_ECE for area, error in pairs):
        return "calibrated"
    if all(area >= FAIL_AUROC and error <= FAIL_ECE for area, error in pairs):
        return "adequate"
    return "discriminative but miscalibrated" if any(area >= FAIL_AUROC for area, _ in pairs) else "absent"
