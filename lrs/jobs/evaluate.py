"""`lrs.evaluate`: base, steered and other arms, on problems that the bundle has not seen."""

from collections.abc import Sequence
from typing import Any

from lrs import progress
from lrs.about import SHIPPED_BUNDLE
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.settings import Settings
from lrs.engines.protocol import Sampling
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.evaluation.arms import Arm, Runner, standard_arm
from lrs.evaluation.compare import compare_arms, side_effects
from lrs.evaluation.report import Report
from lrs.files import write_json_lines
from lrs.jobs.inputs import BundleLike, Folder, columns, path_of, popped
from lrs.locks import locked
from lrs.tasks.formats import Source
from lrs.tasks.graders import grader_for
from lrs.tasks.grading import GraderLike
from lrs.tasks.problems import Problem, problem_key, read_problems, unseen

EXAMPLES = 4


def _arms(names: Sequence[str], bundle: Bundle, scope: str | None, seed: int, shots: list[Problem]) -> dict[str, Arm]:
    arms = {}
    for name, _, source in (arm.partition("=") for arm in ["base", *names]):
        if source and name in arms:
            raise LRSError(f"two arms are named {name!r}")
        other = source and load(source).with_settings(**{"scope": scope} if scope else {}).on_trial()
        arms[name] = Arm(other.prompt, other) if other else standard_arm(name, bundle, seed, shots)
    return arms


def evaluate(
    bundle: BundleLike = SHIPPED_BUNDLE,
    problems: Source | None = None,
    *,
    arms: str | Sequence[str] = ("steered", "random"),
    limit: int | None = None,
    examples: Source | None = None,
    unrelated: Source | None = None,
    out: Folder | None = None,
    model: Model | None = None,
    grader: GraderLike | None = None,
    **options: Any,
) -> Report:
    """Further keywords are `tokenizer` and the other flags of `lrs eval`, such as `max_tokens` and `engine`."""
    named, changes, sampling = columns(options), popped(options, Settings), Sampling(**popped(options, Sampling))
    if problems is None and unrelated is None:
        raise LRSError("give `problems`, `unrelated`, or both")
    posed = [] if problems is None else read_problems(problems, **named)
    requests, worked = ([] if at is None else read_problems(at, need_answers=False) for at in (unrelated, examples))
    shots, folder = [example for example in worked if example.solution][:EXAMPLES], path_of(out)
    steering = load(bundle).with_settings(**changes).on_trial()
    chosen = _arms([arms] if isinstance(arms, str) else arms, steering, changes.get("scope"), sampling.seed, shots)
    judge, stages = grader_for(steering if posed else None, grader), len(chosen) * bool(posed) + bool(requests)
    with locked(folder), Session(model or steering.model.id, **options) as session, progress.stages(stages):
        session.expected = [steering, *(arm.bundle for arm in chosen.values() if arm.bundle)]
        runner, found = Runner(session, sampling, judge, folder and folder / "answers"), dict[str, Any]()
        if posed:
            seen = {problem_key(shot.text) for shot in shots}.union(*(each.seen_problems for each in session.expected))
            fresh, found["left_out"] = unseen(posed, seen, limit, sampling.seed)
            found |= {"n": len(fresh), "sampling": sampling}
            found["arms"], found["answers"] = compare_arms(runner, chosen, fresh)
        if requests:
            found["unrelated"] = side_effects(runner, Arm(steering.prompt, steering), [each.text for each in requests])
        report = Report(bundle=steering.name, model=session.name, **found)
        if folder:
            write_json_lines(folder / "answers.jsonl", (answer.to_dict() for answer in report.answers))
            report.page().save_with(report.to_dict(), folder, "report")
    return report
