"""Commands that decide when to trust an answer, or measure how well a model knows itself."""

from argparse import BooleanOptionalAction
from textwrap import shorten
from typing import Any

from lrs.cli.flags import ENGINE, MODEL, PROBLEMS, SOURCE, Output, command, flag, options
from lrs.core.prompt import PromptStyle
from lrs.core.settings import Settings
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.metacognition import RULE_SIGNALS
from lrs.reports.text import aligned, figure

RESPONDENT = (
    flag("--bundle BUNDLE", "without this or --model, a local engine runs the shipped bundle"),
    MODEL,
    flag("--out DIR", "for the results, and so that a rerun resumes"),
    options(PromptStyle),
    options(Sampling, "max_tokens", "seed"),
    ENGINE,
)


def _wrote(name: str, given: dict[str, Any]) -> str:
    return f"\n\nwrote {given['out'] / name}.html" if "out" in given else ""


@command(
    "solve",
    flag("question", "one question, in place of --problems", nargs="?"),
    PROBLEMS,
    flag("--limit N", "the first N problems; with --compare, a seeded N"),
    flag("--strategy", "(default: latent)", choices=["latent", "harness"]),
    flag("--diagnosis DIR", "from lrs diagnose; with --compare, adds the harness arm"),
    flag("--attempts N", "the most for one problem (latent: 9; harness: 4)"),
    flag("--abstain-below P", "the least confidence to answer"),
    flag("--compare", "accuracy and tokens beside greedy and other votes"),
    flag("--no-stock", "with --compare of steered attempts: leave out the majority of unsteered ones"),
    flag(
        "--steer", "steer the attempts (default: a vote's, if tuning found that better)", action=BooleanOptionalAction
    ),
    options(Settings, "scope"),
    *RESPONDENT,
)
def solve(question: str = "", compare: bool = False, **given: Any) -> Output:
    """Answer with a calibrated confidence, spending more tokens only where they are needed."""
    if bool(question) == ("problems" in given):
        raise LRSError("give either a question or --problems FILE")
    if compare and (question or "attempts" in given or given.pop("abstain_below", 0)):
        raise LRSError("--compare needs --problems, and runs each arm as tuned: drop --attempts and --abstain-below")
    if "no_stock" in given and not compare:
        raise LRSError("--no-stock is for --compare")
    from lrs.jobs.solve import compare_strategies, solve_and_grade
    from lrs.tasks.problems import Problem
    from lrs.voting.report import comparison_summary, comparison_tables

    if compare:
        found = compare_strategies(**given)
        parts = [comparison_summary(found), *map(aligned, comparison_tables(found))]
        return Output(found, "\n\n".join(parts) + _wrote("comparison", given))
    found = solve_and_grade(given.pop("problems", [Problem(question, "")]), **given)
    if question:
        (row,) = found["solutions"]
        return Output(row, f"{row['text'] or ''}\n\n{_outcome(row)}".lstrip())
    lines = [f"{shorten(row['question'], 100)}\n  {_outcome(row)}" for row in found["solutions"]]
    totals = aligned((name, f"{value:.6g}") for name, value in found.items() if name != "solutions")
    return Output(found, "\n".join([*lines, "", totals]))


def _outcome(row: dict[str, Any]) -> str:
    answer = "abstained" if row["answer"] is None else f"answer {row['answer']}"
    cost = (
        f"{row['tokens']} tokens in {row['attempts']} {'steered ' * row['steered']}attempt{'s' * (row['attempts'] > 1)}"
    )
    trust = f"confidence {figure(row['confidence'], '.2f')}" if row["in_scope"] else "out of scope, so no reward"
    return f"{answer}, {trust}, {cost}"


@command(
    "diagnose",
    PROBLEMS | flag("--problems FILE", SOURCE, required=True),
    flag("--limit N", "a seeded N of them (default: 200)"),
    flag("--signals", "what the rule may read (default: all; the paper's: fok jol)", nargs="+", choices=RULE_SIGNALS),
    flag("--steer", "steer the attempts"),
    *RESPONDENT,
)
def diagnose(**given: Any) -> Output:
    """Measure which signals know when the model is right, and fit a decision rule."""
    from lrs.jobs.solve import diagnose
    from lrs.metacognition.report import diagnosis_summary, signal_rows

    found = diagnose(**given)
    return Output(found, f"{diagnosis_summary(found)}\n\n{aligned(signal_rows(found))}{_wrote('diagnosis', given)}")


@command(
    "battery run",
    flag("--items FILE", "your own items; by default ours, made from --seed"),
    flag("--per-track N", "how many of ours (default: 60)"),
    flag("--steering", "(default: off)", choices=["off", "on", "both"]),
    *RESPONDENT,
)
def battery_run(**given: Any) -> Output:
    """Put the monitoring battery's items and probes to a model."""
    from lrs.jobs.solve import run_battery

    return _scored(run_battery(**given))


@command("battery score", flag("file_map", "rows of model, track and path"))
def battery_score(file_map: str) -> Output:
    """Score stored battery results."""
    from lrs.metacognition.battery.files import read_results

    return _scored(read_results(file_map))


def _scored(models: Any) -> Output:
    from lrs.metacognition.battery.scoring import score_model

    def pooled(model: dict[str, Any], name: str) -> str:
        return "" if model[name] is None else "{:.1f} ({:.1f} to {:.1f})".format(model[name], *model[f"{name}_ci95"])

    scores = [score_model(name, tracks) for name, tracks in models.items()]
    rows = [["model", "right", "kept", "delta", "pooled delta (95%)", "profile", "unread", "reward's pooled delta"]]
    for model in scores:
        shares = [figure(model[name], ".1%") for name in ("accuracy", "keep_rate")]
        spoken = [figure(model["delta"], ".1f"), pooled(model, "pooled_delta"), model["profile"]]
        rows.append([model["model"], *shares, *spoken, model["unparsed"], pooled(model, "pooled_latent_delta")])
    has_latent = any(row[-1] for row in rows[1:])
    return Output(scores, aligned(row if has_latent else row[:-1] for row in rows))
