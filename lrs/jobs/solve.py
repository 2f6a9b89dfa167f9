"""`lrs.solve`, and the other jobs that put questions to a `Respondent`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np

from lrs.core.prompt import PromptStyle
from lrs.engines.respondent import Respondent
from lrs.errors import LRSError
from lrs.files import write_json_lines
from lrs.jobs.inputs import Folder, columns, popped
from lrs.locks import locked
from lrs.metacognition import RULE_SIGNALS
from lrs.metacognition.battery import files, items, probes, tracks
from lrs.metacognition.diagnosis import diagnosis_of, read_diagnosis
from lrs.metacognition.harness import ATTEMPTS, by_harness
from lrs.metacognition.report import diagnosis_page
from lrs.tasks.graders import grader_for, voter_for
from lrs.tasks.grading import Grader, GraderLike
from lrs.tasks.problems import Problem, read_problems, unseen
from lrs.voting.compare import compare_votes
from lrs.voting.live import by_vote, stored_policy, voter
from lrs.voting.pool import SIGNALS, Outcomes, Pool
from lrs.voting.report import comparison_page

MAX_ATTEMPTS = 64


def solve(
    questions: str | Sequence[str],
    respondent: Respondent | None = None,
    *,
    strategy: str = "latent",
    diagnosis: Folder | None = None,
    attempts: int | None = None,
    abstain_below: float = 0.0,
    grader: GraderLike | Grader | None = None,
) -> Any:
    """A `Solution` for one question, or a list for several.

    `grader` says what kind of answer to look for; by default, it is the bundle's.
    """
    if strategy not in ("latent", "harness"):
        raise LRSError(f"the strategy must be latent or harness; got {strategy!r}")
    if not 0 <= abstain_below <= 1 or not (attempts is None or 1 <= attempts <= MAX_ATTEMPTS):
        raise LRSError(f"abstain_below must be from 0 to 1, and attempts from 1 to {MAX_ATTEMPTS}")
    texts = [questions] if isinstance(questions, str) else list(questions)
    if not all(text.strip() for text in texts):
        raise LRSError("a question is empty")
    with nullcontext(respondent) if respondent else Respondent() as asked:
        reader = voter_for(asked.bundle, grader)
        if strategy == "latent":
            solutions = by_vote(texts, asked, reader, attempts)
        else:
            solutions = by_harness(texts, asked, read_diagnosis(diagnosis, asked)[0], reader, attempts or ATTEMPTS)
    solutions = [s if (s.confidence or 0) >= abstain_below and s.answer else replace(s, answer=None) for s in solutions]
    return solutions[0] if isinstance(questions, str) else solutions


@contextmanager
def _respondent(options: dict[str, Any]) -> Iterator[Respondent]:
    style = popped(options, PromptStyle)
    with Respondent(**options) as asked, locked(asked.out):
        asked.prompt = replace(asked.prompt, **style)
        yield asked


def _fresh(problems: list[Problem], asked: Respondent, limit: int | None, anchors: Collection[int] = ()) -> Any:
    seen = {*anchors, *(asked.bundle.seen_problems if asked.bundle else ())}
    return unseen(problems, seen, limit, asked.sampling.seed)


def solve_and_grade(
    problems: str | list[Problem], limit: int | None = None, grader: str | None = None, **options: Any
) -> dict[str, Any]:
    """The solutions and their totals. Those of problems with a gold answer are graded."""
    if limit is not None and limit < 1:
        raise LRSError("limit must be at least 1")
    posed = read_problems(problems, need_answers=False, **columns(options))[:limit]
    how = popped(options, "strategy", "diagnosis", "attempts", "abstain_below")
    with _respondent(options) as asked:
        judge = grader_for(asked.bundle, grader) if any(problem.answer for problem in posed) else None
        solutions = solve([problem.text for problem in posed], asked, grader=judge or grader, **how)
        rows = [
            asdict(found) | ({"correct": found.is_right(problem.answer, judge)} if judge and problem.answer else {})
            for problem, found in zip(posed, solutions, strict=True)
        ]
        if asked.out:
            write_json_lines(asked.out / "solutions.jsonl", rows)
    totals: dict[str, Any] = {"n": len(rows), "abstained": sum(row["answer"] is None for row in rows)}
    totals["unparsed"] = sum(row["unparsed"] for row in rows)
    for name, key in (("tokens", "tokens"), ("attempts", "attempts"), ("accuracy", "correct")):
        if values := [row[key] for row in rows if key in row]:
            totals[name] = fmean(values)
    totals["answered_share"] = 1 - totals["abstained"] / len(rows)
    if given := [row["correct"] for row in rows if "correct" in row and row["answer"] is not None]:
        totals["accuracy_when_answered"] = fmean(given)
    return totals | {"solutions": rows}


def compare_strategies(
    problems: str,
    limit: int | None = None,
    diagnosis: str | None = None,
    grader: str | None = None,
    no_stock: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """With a diagnosis, the harness runs too."""
    posed = read_problems(problems, **columns(options))
    has_harness = options.pop("strategy", None) == "harness" or diagnosis
    with _respondent(options) as asked:
        rule, anchors = read_diagnosis(diagnosis, asked) if has_harness else (None, set())
        (posed, left_out), judge = _fresh(posed, asked, limit, anchors), grader_for(asked.bundle, grader)
        voting = voter(asked)
        policies, others = {arm: stored_policy(voting, arm) for arm in SIGNALS}, {}
        assert asked.bundle is not None
        if rule:
            solutions = by_harness([problem.text for problem in posed], asked, rule, judge)
            right = [solution.is_right(p.answer, judge) for solution, p in zip(solutions, posed, strict=True)]
            others["harness"] = Outcomes(np.array(right), np.array([solution.tokens for solution in solutions]))
        found = {"n": len(posed), "model": asked.session.name, "steered": bool(voting.steer), "left_out": left_out}
        pool = Pool.of(voting, posed, judge)
        stock = Pool.of_stock(asked, posed, judge) if voting.steer and not no_stock else None
        found |= compare_votes(pool, policies, asked.bundle.scorer, stock, **others)
        if asked.out:
            comparison_page(found).save_with(found, asked.out, "comparison")
    return found


def diagnose(
    problems: str, limit: int = 200, signals: Sequence[str] = RULE_SIGNALS, grader: str | None = None, **options: Any
) -> dict[str, Any]:
    posed = read_problems(problems, **columns(options))
    with _respondent(options) as asked:
        found = diagnosis_of(asked, _fresh(posed, asked, limit)[0], grader_for(asked.bundle, grader), signals)
        if asked.out:
            diagnosis_page(found).save_with(found, asked.out, "diagnosis")
    return found


def run_battery(per_track: int = 60, steering: str = "off", **options: Any) -> files.Results:
    source, models = options.pop("items", None), {}
    chosen = items.read_item_file(source) if source else tracks.generated_items(per_track, options.get("seed", 0))
    with _respondent(options | {"steer": steering != "off"}) as asked:
        for asked.steer in {"off": [False], "on": [True], "both": [False, True]}[steering]:
            name = (asked.identity()["model"] or "the server's model") + ", steered" * bool(asked.steer)
            models[name] = probes.administer(asked, chosen)
        if asked.out:
            files.write_results(asked.out, models)
    return models
