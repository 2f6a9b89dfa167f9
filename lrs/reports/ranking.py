"""How well the score tells right answers from wrong ones, beside two signals that need no training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lrs.reports.calibration import error_by_problem
from lrs.reports.statistics import auroc, mean_interval
from lrs.reports.text import figure

SIGNALS = {"reward": "score", "confidence": "token confidence", "shortness": "shortness"}


class Ranked(NamedTuple):
    is_right: bool
    reward: float
    confidence: float
    shortness: float

    @classmethod
    def of(cls, is_right: bool, score: float | None, confidence: Sequence[float] | None, tokens: int) -> Ranked:
        """An answer with no tokens to score ranks last."""
        return cls(is_right, score or 0.0, float(np.log(confidence).mean()) if confidence else -np.inf, -tokens)


def ranking(problems: Sequence[Sequence[Ranked]]) -> dict[str, Any]:
    """Each signal's AUROC over all answers, and among one problem's. Give only finished answers: that one was cut
    off is plain without any score.
    """
    tables = [np.array(answers, dtype=float).T for answers in problems if answers]
    if not tables:
        return dict.fromkeys(SIGNALS)
    right, *pooled = np.hstack(tables)
    figures: dict[str, Any] = {name: auroc(right, values) for name, values in zip(SIGNALS, pooled, strict=True)}
    figures["calibration_error"], figures["calibration_error_ci95"] = error_by_problem([table[:2] for table in tables])
    if mixed := [table for table in tables if 0 < table[0].mean() < 1]:
        areas = np.array([[auroc(table[0], values) for values in table[1:]] for table in mixed]).T
        for name, within in zip(SIGNALS, areas, strict=True):
            figures |= {f"{name}_within_problem": within.mean(), f"{name}_within_problem_ci95": mean_interval(within)}
        lead = areas[0] - areas[1]
        figures |= {"lead_over_confidence": lead.mean(), "lead_over_confidence_ci95": mean_interval(lead, least=-1.0)}
        figures["problems_with_both"] = len(mixed)
    return figures


def ranking_rows(figures: dict[str, Any]) -> list[list[str]]:
    def shown(name: str) -> str:
        interval = figures.get(f"{name}_ci95")
        return figure(figures.get(name), ".2f") + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")

    rows = [[label, shown(f"{name}_within_problem"), shown(name), ""] for name, label in SIGNALS.items()]
    rows[0][-1] = shown("calibration_error")
    return [["among finished answers", "AUROC within a problem", "over all problems", "calibration error"], *rows]
