"""Metacognition as Reward (Chen et al., arXiv 2605.23384):  R = w ((k + r) / n  +  a (1 - 0.3 s))  +  c.

The paper has no `w`, so a wrong answer can score 2 and outrank a right one. Ours is 1 if right, and 1/3 if wrong.
"""

import statistics
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from lrs.engines.protocol import Engine
from lrs.errors import LRSError, LRSWarning
from lrs.rl.completions import Reward, texts_of
from lrs.rl.judge import Case, Judge, knowledge_units
from lrs.rl.scaffold import SCAFFOLD, parse
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem

SHORTCUT_PENALTY = 0.3
WRONG_WEIGHT = 1 / 3
DAPO = {
    "loss_type": "dapo",
    "num_generations": 8,
    "epsilon": 0.2,
    "epsilon_high": 0.28,
    "beta": 0.0,
    "mask_truncated_completions": True,
}
"""for `GRPOConfig`"""


class Terms(NamedTuple):
    """The first two are None where the judge failed."""

    knowledge: float | None
    plan: float | None
    correct: float

    @property
    def weight(self) -> float:
        """Of the first two. A wrong answer keeps some, or a group with no right one would teach nothing."""
        return 1.0 if self.correct else WRONG_WEIGHT


def scaffold_rows(engine: Engine, problems: Sequence[Problem], max_tokens: int = 400) -> list[dict[str, Any]]:
    """Training rows, with knowledge units written by `engine`. Problems that got none are left out, with a warning."""
    rows = [
        {"prompt": list(SCAFFOLD.chat(p.text).messages), "problem": p.text, "answer": p.answer, "units": units}
        for p, units in zip(problems, knowledge_units(engine, problems, max_tokens), strict=True)
        if units
    ]
    if not rows:
        raise LRSError("the model wrote knowledge units for none of the problems: use a stronger one")
    if missing := len(problems) - len(rows):
        warnings.warn(f"left out {missing} of {len(problems)} problems that got no knowledge units", LRSWarning, 2)
    return rows


class MaR:
    """Pass `rewards` to `GRPOTrainer(reward_funcs=...)`, which logs the three terms apart and adds them."""

    def __init__(self, engine: Engine, grader: Grader | None = None) -> None:
        self.judge, self.grade = Judge(engine), grader or Grader()
        self.rewards: list[Reward] = [self.knowledge, self.plan, self.correct]

    def terms(
        self,
        replies: Sequence[str],
        problem: Sequence[str],
        answer: Sequence[str | float],
        units: Sequence[Sequence[str]],
    ) -> list[Terms]:
        rollouts = [parse(reply) for reply in replies]
        cases = {i: Case(problem[i], tuple(units[i]), rollout) for i, rollout in enumerate(rollouts) if rollout}
        verdicts = dict(zip(cases, self.judge(list(cases.values())), strict=True))
        terms = []
        for index, correct in enumerate(self.correct(replies, answer)):
            if index not in cases:  # malformed
                terms.append(Terms(0.0, 0.0, correct))
            elif (verdict := verdicts[index]) is None:
                terms.append(Terms(None, None, correct))
            else:
                coverage = (verdict.listed + verdict.recovered) / len(units[index])
                terms.append(Terms(coverage, verdict.follows_plan * (1 - SHORTCUT_PENALTY * verdict.shortcut), correct))
        if failed := sum(verdict is None for verdict in verdicts.values()):
            warnings.warn(f"the judge gave no readable verdict on {failed} of {len(cases)} rollouts", LRSWarning, 2)
        return terms

    def knowledge(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        return self._process_term("knowledge", completions, **columns)

    def plan(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        return self._process_term("plan", completions, **columns)

    def correct(self, completions: Sequence[Any], answer: Sequence[str | float], **columns: Any) -> list[float]:
        texts = texts_of(completions, columns.get("prompts"))
        return [float(grade.correct) for grade in map(self.grade, texts, answer, strict=True)]

    def _process_term(
        self,
        name: str,
        completions: Sequence[Any],
        problem: Sequence[str],
        answer: Sequence[str | float],
        units: Any,
        **columns: Any,
    ) -> list[float | None]:
        """TRL adds None as zero, so an unjudged rollout takes its group's mean, which gives it no advantage."""
        terms = self.terms(texts_of(completions, columns.get("prompts")), problem, answer, units)
        values = [getattr(found, name) for found in terms]
        if name == "knowledge" and (log := columns.get("log_metric")):
            log("mar/judge_failures", values.count(None) / len(values))
        groups: dict[str, list[float]] = {}
        for text, value in zip(problem, values, strict=True):
            if value is not None:
                groups.setdefault(text, []).append(value)
        means = {text: statistics.fmean(group) for text, group in groups.items()}
        values = [means.get(text) if value is None else value for text, value in zip(problem, values, strict=True)]
        return [value and value * found.weight for value, found in zip(values, terms, strict=True)]

    def labelled(self, rows: Sequence[dict[str, Any]], replies: Sequence[str]) -> list[dict[str, Any]]:
        """Rows for `lrs fit --labelled`, with R / 3 as the label. Unjudged replies are left out, with a warning."""
        terms = self.terms(replies, *([row[name] for row in rows] for name in ("problem", "answer", "units")))
        return [
            {
                "problem": row["prompt"][-1]["content"],
                "response": reply,
                "label": (found.weight * (found.knowledge + found.plan) + found.correct) / 3,
            }
            for row, reply, found in zip(rows, replies, terms, strict=True)
            if found.knowledge is not None and found.plan is not None
        ]
