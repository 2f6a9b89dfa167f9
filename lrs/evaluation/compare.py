"""`lrs eval`: paired arms on problems that the bundle has not seen."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import compress
from typing import Any

import numpy as np

from lrs.errors import LRSError
from lrs.evaluation.arms import Answers, Arm, Runner
from lrs.evaluation.verdict import where_both_finished
from lrs.reports.ranking import Signals, ranking
from lrs.reports.statistics import accuracy_interval, paired, pass_at_k
from lrs.tasks.problems import Problem, distinct_key, problem_key


def unseen(
    problems: Sequence[Problem], seen: Collection[int], limit: int | None, seed: int
) -> tuple[list[Problem], dict[str, int]]:
    """A seeded choice of distinct problems whose keys are not in `seen`, and what was left out."""
    if limit is not None and limit < 1:
        raise LRSError("limit must be at least 1")
    fresh = [problem for problem in problems if problem_key(problem.text) not in seen]
    distinct = list({distinct_key(problem.text): problem for problem in fresh}.values())
    if not distinct:
        raise LRSError(f"the bundle was trained or tuned on all {len(problems)} of these problems: use others")
    left_out = {"seen": len(problems) - len(fresh), "repeated": len(fresh) - len(distinct)}
    return random.Random(seed).sample(distinct, limit) if limit and limit < len(distinct) else distinct, left_out


def describe(answers: Answers, base: Answers | None) -> dict[str, Any]:
    tried = answers.tried()
    right = tried.right
    completions = [completion for row in answers.completions for completion in row]
    scored = sum(completion.steering.get("scored_tokens", 0) for completion in completions)
    figures: dict[str, Any] = {
        "accuracy": float(right.mean()),
        "accuracy_ci95": accuracy_interval(right),
        "tokens": float(np.mean([completion.tokens for completion in completions])),
        "truncated": int(tried.truncated.sum()),
        "looped": int(tried.looped.sum()),
        "timeouts": int(answers.where("timeout").sum()),
        "steered_share": sum(c.steering.get("steered_tokens", 0) for c in completions) / max(scored, 1),
    }
    if (samples := right.shape[1]) > 1:
        sizes = sorted({2**power for power in range(samples.bit_length())} | {samples})
        figures["pass_at_k"] = {str(k): pass_at_k(right, k) for k in sizes}
    if completions[0].steering:
        figures["in_scope_share"] = float(tried.in_scope.mean())
    if scored and any(admitted := list(map(all, tried.in_scope))):
        rows = compress(answers.completions, admitted)
        signals = [[Signals.of(c.steering["score"], c.confidence, c.tokens) for c in row] for row in rows]
        figures["auroc"] = ranking(right[admitted], signals)
    if base is not None:
        figures |= paired(base.where("correct"), right)._asdict()
        if finished := where_both_finished(base.tried(), tried):
            figures["both_finished"] = finished
    return figures


def compare(runner: Runner, arms: Mapping[str, Arm], problems: Sequence[Problem]) -> dict[str, Any]:
    """`arms` must include `base`. Gains are shares, so 0.05 is five points."""
    answers = {name: runner.run(name, arm, problems) for name, arm in arms.items()}
    figures = {name: describe(found, None if name == "base" else answers["base"]) for name, found in answers.items()}
    for name, found in answers.items():
        if bundle := arms[name].bundle:
            figures[name]["settings"] = asdict(bundle.settings)
        if "steered" in answers and name not in ("base", "steered"):
            figures[name]["steered_lead"] = paired(
                found.where("correct"), answers["steered"].where("correct")
            )._asdict()
    return {"n": len(problems), "model": runner.model, "sampling": asdict(runner.sampling), "arms": figures}
