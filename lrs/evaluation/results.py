"""What an evaluation finds. Accuracies and gains are shares, so a gain of 0.05 is five points."""

from typing import Any

from pydantic import BaseModel

from lrs.core.settings import Settings

Interval = tuple[float, float]


class Figures(BaseModel, frozen=True, extra="forbid"):
    def to_dict(self) -> dict[str, Any]:
        """As the command's JSON, which leaves out the fields that do not apply."""
        return self.model_dump(exclude_unset=True)


class Gain(Figures, frozen=True):
    """Over another arm, on the same problems. The base arm has none."""

    gain: float | None = None
    ci95: Interval | None = None
    p: float | None = None
    fixed: int | None = None
    broken: int | None = None
    n: int | None = None


class ArmResult(Gain, frozen=True):
    accuracy: float
    accuracy_ci95: Interval
    tokens: float
    truncated: int
    looped: int
    timeouts: int
    steered_share: float
    pass_at_k: dict[str, float] = {}
    in_scope_share: float | None = None
    auroc: dict[str, int | float | Interval | None] | None = None
    both_finished: Gain | None = None
    settings: Settings | None = None
    steered_lead: Gain | None = None


class GradedAnswer(Figures, frozen=True):
    arm: str
    problem: str
    answer: str
    """the gold answer"""
    sample: int
    response: str
    outcome: str
    extracted: str | None
    """what the grader read as the response's answer"""
    tokens: int
    in_scope: bool | None
    score: float | None


class SideEffects(Figures, frozen=True):
    n: int
    in_scope: int
    changed: int
    changed_share: float
    changes: list[dict[str, str]]
    """each with its request, and its base and steered text"""
