"""Whether validation shows that a bundle helps, which decides whether it steers by default."""

import math
from typing import Any

from scipy.stats import norm

from lrs.core.bundle import GAIN, HARM, NO_GAIN
from lrs.evaluation.arms import Answers
from lrs.reports.statistics import Paired, paired

SIGNIFICANCE, POWER = 0.05, 0.8
SMALLEST_GAIN = 0.03
"""worth asking for more problems to find"""


def where_both_finished(base: Answers, other: Answers) -> dict[str, Any] | None:
    finished = ~(base.truncated | other.truncated).any(axis=1)
    if not finished.any():
        return None
    return {"n": int(finished.sum())} | paired(base.right[finished], other.right[finished])._asdict()


def problems_needed(result: Paired, problems: int, bar: float) -> int:
    """To show the gain that was seen four times in five, if answers go on changing as often as they did."""
    gain = max(result.gain, SMALLEST_GAIN)
    changed = max((result.fixed + result.broken) / problems, gain)
    spread = norm.isf(bar / 2) * math.sqrt(changed) + norm.ppf(POWER) * math.sqrt(changed - gain**2)
    return max(math.ceil((spread / gain) ** 2), problems + 1)


def judge(base: Answers, steered: Answers, candidates: int) -> dict[str, Any]:
    """The winner of several candidates must clear a bar that many times higher. Harm gets no such allowance."""
    result, bar, count = paired(base.right, steered.right), SIGNIFICANCE / candidates, len(base.right)
    finished, loops = where_both_finished(base, steered), (base.loops, steered.loops)
    found: dict[str, Any] = {"verdict": NO_GAIN}
    if result.gain < 0 and result.p < SIGNIFICANCE:
        found["verdict"] = HARM
    elif loops[1] > loops[0]:
        found["reason"] = f"{loops[1]} steered answers loop, against {loops[0]} unsteered"
    elif result.gain > 0 and result.p < bar:
        if finished and finished["gain"] > 0 and finished["p"] < bar:
            found["verdict"] = GAIN
        else:
            found["reason"] = (
                f"{base.truncated.sum()} base answers were cut off, and no gain is shown where both finished; "
                "allow more tokens"
            )
    elif steered.in_scope.mean() < 0.5:
        found["reason"] = f"the scope gate let in only {steered.in_scope.mean():.0%} of them; try lrs tune --new-scope"
    elif result.ci95[1] > SMALLEST_GAIN:
        needed = found["problems_needed"] = problems_needed(result, count, bar)
        points = 100 * max(result.gain, SMALLEST_GAIN)
        found["reason"] = f"too few problems to tell; about {needed:,} would show a gain of {points:.0f} points"
    return found | {
        "problems": count,
        "candidates": candidates,
        "base_accuracy": float(base.right.mean()),
        "steered_accuracy": float(steered.right.mean()),
        **result._asdict(),
        "both_finished": finished,
        "base_looped": loops[0],
        "steered_looped": loops[1],
        "in_scope_share": float(steered.in_scope.mean()),
    }
