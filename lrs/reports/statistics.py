"""Intervals and exact tests for accuracies measured on the same problems."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Z95 = float(stats.norm.ppf(0.975))


class Paired(NamedTuple):
    gain: float
    ci95: tuple[float, float]
    p: float
    """two-sided and exact"""
    fixed: int
    """problems that got better"""
    broken: int


def _per_problem(outcomes: ArrayLike) -> Any:
    """[problems, samples]. Samples of one problem are not independent, so the problem is the unit."""
    array = np.asarray(outcomes, dtype=np.int64)
    return array.reshape(len(array), -1)


def accuracy_interval(outcomes: ArrayLike) -> tuple[float, float]:
    """Wilson's interval. With several samples a problem it is conservative, as it counts problems."""
    right = _per_problem(outcomes)
    share, count = float(right.mean()), len(right)
    spread = Z95 * math.sqrt(share * (1 - share) / count + (Z95 / (2 * count)) ** 2)
    low, high = ((share + Z95**2 / (2 * count) + side * spread) / (1 + Z95**2 / count) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def mean_interval(shares: Sequence[float], least: float = 0.0) -> tuple[float, float]:
    """Student's interval for the mean of values from `least` to 1."""
    if len(shares) < 2:
        return least, 1.0
    mean, spread = float(np.mean(shares)), float(stats.t.ppf(0.975, len(shares) - 1) * stats.sem(shares))
    return max(mean - spread, least), min(mean + spread, 1.0)


def sign_flip_p(differences: Any) -> float:
    """Exact test that each problem's whole-number difference is as likely as its negative.

    With one sample a problem, this is McNemar's exact test.
    """
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    positive_sum: Any = np.ones(1)
    for size, count in zip(sizes, counts, strict=True):
        spaced = np.zeros(size * count + 1)
        spaced[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        positive_sum = np.convolve(positive_sum, spaced)
    smaller = min(differences[differences > 0].sum(), -differences[differences < 0].sum())
    return min(1.0, 2 * float(positive_sum[: smaller + 1].sum()))


def paired(base: ArrayLike, other: ArrayLike) -> Paired:
    """The interval is Bonett and Price's: Wald's, after adding one fixed and one broken problem."""
    before, after = _per_problem(base), _per_problem(other)
    differences, samples = (after - before).sum(axis=1), before.shape[1]
    adjusted = np.append(differences / samples, [1, -1])
    centre, spread = float(adjusted.mean()), Z95 * float(adjusted.std()) / math.sqrt(len(adjusted))
    return Paired(
        gain=float(differences.mean()) / samples,
        ci95=(max(centre - spread, -1.0), min(centre + spread, 1.0)),
        p=sign_flip_p(differences),
        fixed=int((differences > 0).sum()),
        broken=int((differences < 0).sum()),
    )


def auroc(is_right: ArrayLike, scores: ArrayLike) -> float | None:
    """The chance that a right answer outscores a wrong one; None without both."""
    labels = np.asarray(is_right, dtype=bool)
    right, wrong = int(labels.sum()), int((~labels).sum())
    if not right or not wrong:
        return None
    return (float(stats.rankdata(scores)[labels].sum()) - right * (right + 1) / 2) / (right * wrong)


def auroc_interval(is_right: ArrayLike, scores: ArrayLike) -> tuple[float, float]:
    """DeLong's interval, with one tied answer added to each side so that a few answers never look certain."""
    labels, values = np.asarray(is_right, dtype=bool), np.asarray(scores, dtype=float)
    ranks, area, variance = stats.rankdata(values), auroc(labels, values) or 0.0, 0.0
    for side in (labels, ~labels):
        placements = np.append((ranks[side] - stats.rankdata(values[side])) / (~side).sum(), 0.5)
        variance += placements.var(ddof=1) / side.sum()
    spread = float(stats.t.ppf(0.975, max(1, min(labels.sum(), (~labels).sum()) - 1))) * math.sqrt(variance)
    return max(area - spread, 0.0), min(area + spread, 1.0)


def difference_interval(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Newcombe's interval for the difference of two independent rates."""
    (low, high), (other_low, other_high) = accuracy_interval(first), accuracy_interval(second)
    rate, other = float(_per_problem(first).mean()), float(_per_problem(second).mean())
    below, above = math.hypot(rate - low, other_high - other), math.hypot(high - rate, other - other_low)
    return rate - other - below, rate - other + above


def ratio_interval(numerators: Any, denominators: Any) -> tuple[float, float]:
    """For the ratio of two paired sums, by the delta method."""
    ratio = float(numerators.sum() / denominators.sum())
    spread = Z95 * float(np.linalg.norm(numerators - ratio * denominators) / denominators.sum())
    return ratio - spread, ratio + spread


def pass_at_k(outcomes: ArrayLike, k: int) -> float:
    """The unbiased estimate that one of `k` samples is right (Chen et al., arXiv 2107.03374)."""
    right = _per_problem(outcomes)
    samples = right.shape[1]
    return float(np.mean([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right.sum(axis=1)]))
