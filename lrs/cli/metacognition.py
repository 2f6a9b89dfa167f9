"""Commands that decide when to trust an answer, or measure how well a model knows itself."""

from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import Any

from lrs.cli import flags
from lrs.cli.flags import Arguments, Output, Parser
from lrs.core.prompt import PromptStyle
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.files import write_json_lines
from lrs.metacognition import RULE_SIGNALS


def _add_respondent(parser: Parser) -> None:
    parser.add_argument("--bundle", help="without this or --model, a local engine runs the shipped bundle")
    parser.add_argument("--model", help="by default, the model that the bundle was trained on")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the results, and so that a rerun resumes")
    flags.add_options(parser, PromptStyle)
    flags.add_generation(parser, ("max_tokens", "seed"))


def _respondent(arguments: Arguments, steer: bool) -> Any:
    from lrs.engines.respondent import Respondent

    options = flags.given(arguments, Sampling) | flags.given(arguments, EngineOptions)
    options |= flags.given(arguments, Settings, ["scope"])
    respondent = Respondent(arguments.bundle, arguments.model, steer=steer, out=arguments.out, **options)
    respondent.prompt = flags.read_options(arguments, respondent.prompt)
    return respondent


def _grader(arguments: Arguments, respondent: Any) -> Any:
    from lrs.tasks.graders import grader_for

    return grader_for(respondent.bundle, arguments.grader)


def _fresh(arguments: Arguments, problems: Any, respondent: Any, anchors: Any = ()) -> Any:
    from lrs.evaluation.compare import unseen

    seen = {*anchors, *(respondent.bundle.seen_problems if respondent.bundle else ())}
    return unseen(problems, seen, arguments.limit, respondent.sampling.seed)


def configure_diagnose(parser: Parser) -> None:
    flags.add_problems(parser)
    parser.add_argument("--limit", type=int, default=200, metavar="N", help="a seeded N of them (default: 200)")
    parser.add_argument(
        "--signals",
        nargs="+",
        choices=RULE_SIGNALS,
        default=RULE_SIGNALS,
        help="those that the rule may read (default: all; the paper's are fok and jol)",
    )
    parser.add_argument("--steer", action="store_true", help="steer the attempts")
    _add_respondent(parser)


@flags.holding_out
def diagnose(arguments: Arguments) -> Output:
    """Measure which signals know when the model is right, and fit a decision rule."""
    problems = flags.problems_of(arguments)
    from lrs.metacognition import diagnosis, reports

    with _respondent(arguments, arguments.steer) as respondent:
        anchors, _ = _fresh(arguments, problems, respondent)
        found = diagnosis.diagnose(respondent, anchors, _grader(arguments, respondent), arguments.signals)
    text = f"{reports.diagnosis_summary(found)}\n\n{flags.aligned(reports.signal_rows(found))}"
    return flags.reported(Output(found, text), arguments.out, "diagnosis", reports.diagnosis_page)


def configure_solve(parser: Parser) -> None:
    parser.add_argument("question", nargs="?", help="one question, in place of --problems")
    flags.add_problems(parser, required=False)
    parser.add_argument("--limit", type=int, metavar="N", help="the first N problems; with --compare, a seeded N")
    parser.add_argument("--strategy", choices=["latent", "harness"], default="latent", help="(default: latent)")
    parser.add_argument("--diagnosis", metavar="DIR", help="from lrs diagnose; with --compare, adds the harness arm")
    parser.add_argument("--attempts", type=int, metavar="N", help="the most for one problem (latent: 9; harness: 4)")
    parser.add_argument("--abstain-below", type=float, default=0.0, metavar="P", help="the least confidence to answer")
    parser.add_argument("--compare", action="store_true", help="accuracy and tokens beside greedy and other votes")
    parser.add_argument("--steer", action="store_true", help="steer the attempts")
    flags.add_options(parser, Settings, ["scope"])
    _add_respondent(parser)


@flags.holding_out
def solve(arguments: Arguments) -> Output:
    """Answer with a calibrated confidence, spending more tokens only where they are needed."""
    if bool(arguments.question) == bool(arguments.problems):
        raise LRSError("give either a question or --problems FILE")
    if arguments.compare:
        return _compare(arguments)
    if arguments.limit is not None and arguments.limit < 1:
        raise LRSError("limit must be at least 1")
    problems = flags.problems_of(arguments, need_answers=False)[: arguments.limit] if arguments.problems else []
    from lrs.jobs.solve import is_right, solve

    options = {name: getattr(arguments, name) for name in ("strategy", "diagnosis", "attempts", "abstain_below")}
    questions = [problem.text for problem in problems] or [arguments.question]
    with _respondent(arguments, arguments.steer) as respondent:
        grader = _grader(arguments, respondent) if any(problem.answer for problem in problems) else None
        solutions = solve(questions, respondent, grader=grader or arguments.grader, **options)
    rows = [asdict(solution) for solution in solutions]
    for row, solution, problem in zip(rows, solutions, problems, strict=False):
        if grader and problem.answer:
            row["correct"] = is_right(solution, problem.answer, grader)
    if arguments.out:
        write_json_lines(arguments.out / "solutions.jsonl", rows)
    if arguments.question:
        return Output(rows[0], f"{rows[0]['text'] or ''}\n\n{_outcome(rows[0])}".lstrip())
    totals = {"n": len(rows), "abstained": sum(row["answer"] is None for row in rows)}
    totals |= {"unparsed": sum(row["unparsed"] for row in rows)}
    for name, key in (("tokens", "tokens"), ("attempts", "attempts"), ("accuracy", "correct")):
        if values := [row[key] for row in rows if key in row]:
            totals[name] = sum(values) / len(values)  # type: ignore[assignment]
    lines = [f"{shorten(row['question'], 100)}\n  {_outcome(row)}" for row in rows]
    summary = flags.aligned((name, f"{value:.6g}") for name, value in totals.items())
    return Output(totals | {"solutions": rows}, "\n".join([*lines, "", summary]))


def _outcome(row: dict[str, Any]) -> str:
    answer = "abstained" if row["answer"] is None else f"answer {row['answer']}"
    cost = f"{row['tokens']} tokens in {row['attempts']} attempt{'s' * (row['attempts'] > 1)}"
    trust = f"confidence {flags.figure(row['confidence'], '.2f')}" if row["in_scope"] else "out of scope, so no reward"
    return f"{answer}, {trust}, {cost}"


def _compare(arguments: Arguments) -> Output:
    if arguments.question or arguments.attempts is not None or arguments.abstain_below:
        raise LRSError("--compare needs --problems, and runs each arm as tuned: drop --attempts and --abstain-below")
    problems = flags.problems_of(arguments)
    from lrs.metacognition import reports
    from lrs.metacognition.diagnosis import read_diagnosis
    from lrs.voting.compare import compare

    with _respondent(arguments, arguments.steer) as respondent:
        has_harness = arguments.diagnosis or arguments.strategy == "harness"
        rule, anchors = read_diagnosis(arguments.diagnosis, respondent) if has_harness else (None, set())
        chosen, left_out = _fresh(arguments, problems, respondent, anchors)
        found = compare(respondent, chosen, _grader(arguments, respondent), rule)
    found["left_out"] = left_out
    text = f"{reports.comparison_summary(found)}\n\n{flags.aligned(reports.arm_rows(found))}"
    return flags.reported(Output(found, text), arguments.out, "comparison", reports.comparison_page)


def configure_battery_run(parser: Parser) -> None:
    parser.add_argument("--items", metavar="FILE", help="your own items; by default ours, made from --seed")
    parser.add_argument("--per-track", type=int, default=60, metavar="N", help="how many of ours (default: 60)")
    parser.add_argument("--steering", choices=["off", "on", "both"], default="off", help="(default: off)")
    _add_respondent(parser)


@flags.holding_out
def battery_run(arguments: Arguments) -> Output:
    """Put the monitoring battery's items and probes to a model."""
    from lrs.metacognition.battery.files import write_results
    from lrs.metacognition.battery.items import read_item_file
    from lrs.metacognition.battery.tracks import generated_items

    seed = flags.read_options(arguments, Sampling()).seed
    items = read_item_file(arguments.items) if arguments.items else generated_items(arguments.per_track, seed)
    from lrs.metacognition.battery.probes import administer

    models = {}
    with _respondent(arguments, arguments.steering != "off") as respondent:
        for respondent.steer in {"off": [False], "on": [True], "both": [False, True]}[arguments.steering]:
            name = (respondent.identity()["model"] or "the server's model") + ", steered" * respondent.steer
            models[name] = administer(respondent, items)
    if arguments.out:
        write_results(arguments.out, models)
    return _scored(models)


def configure_battery_score(parser: Parser) -> None:
    parser.add_argument("file_map", metavar="FILE_MAP", help="rows of model, track and path")


def battery_score(arguments: Arguments) -> Output:
    """Score stored battery results."""
    from lrs.metacognition.battery.files import read_results

    return _scored(read_results(arguments.file_map))


def _scored(models: Any) -> Output:
    from lrs.metacognition.battery.scoring import score_model

    def pooled(model: dict[str, Any], name: str) -> str:
        return "" if model[name] is None else "{:.1f} ({:.1f} to {:.1f})".format(model[name], *model[f"{name}_ci95"])

    scores = [score_model(name, tracks) for name, tracks in models.items()]
    rows = [["model", "right", "kept", "delta", "pooled delta (95%)", "profile", "unread", "reward's pooled delta"]]
    for model in scores:
        shares = [flags.figure(model[name], ".1%") for name in ("accuracy", "keep_rate")]
        spoken = [flags.figure(model["delta"], ".1f"), pooled(model, "pooled_delta"), model["profile"]]
        rows.append([model["model"], *shares, *spoken, model["unparsed"], pooled(model, "pooled_latent_delta")])
    has_latent = any(row[-1] for row in rows[1:])
    return Output(scores, flags.aligned(row if has_latent else row[:-1] for row in rows))


COMMANDS = {
    "solve": (configure_solve, solve),
    "diagnose": (configure_diagnose, diagnose),
    "battery run": (configure_battery_run, battery_run),
    "battery score": (configure_battery_score, battery_score),
}
