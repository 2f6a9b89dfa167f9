"""Commands that look at one thing: a prompt's answer, a file, a machine."""

from collections import Counter
from textwrap import shorten
from typing import Any

import lrs
from lrs.about import SHIPPED_BUNDLE
from lrs.cli.flags import BUNDLE, ENGINE, GRADER, MODEL, SOURCE, STEP, Output, columns, command, flag, options
from lrs.core.prompt import PromptStyle
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.reports.text import aligned, figure, percent

SHOWN_PROBLEMS, SHOWN_FEATURES = 5, 20
PROMPT = flag("prompt", "the user's message")


@command(
    "generate",
    PROMPT,
    BUNDLE,
    *map(options, (Settings, PromptStyle)),
    options(Sampling, "max_tokens", "temperature", "top_p", "seed"),
    ENGINE,
)
def generate(**given: Any) -> Output:
    """Answer a prompt with steering."""
    from lrs.jobs.generate import generate

    answer = generate(**given)
    result = answer.steering
    steered, scored = result.get("steered_tokens", 0), result.get("scored_tokens", 0)
    facts = f"score {figure(result.get('score'), '.2f')}, steered {steered} of {scored} tokens"
    facts += f" ({steered / max(scored, 1):.0%})"
    if result.get("in_scope") is False:
        facts = "out of scope: the model's own answer, with no score (--scope all skips this check)"
    if answer.truncated:
        facts += ", ended by --stop-below" if result.get("dropped") else ", cut off at --max-tokens"
    return Output({"text": answer.text, "truncated": answer.truncated, **result}, f"{answer.text}\n\n{facts}")


@command(
    "view",
    PROMPT,
    flag("--out FILE", "the page (default: trace.html)"),
    BUNDLE,
    STEP,
    options(Sampling, "max_tokens"),
    options(EngineOptions, "device", "dtype"),
)
def view(out: str = "trace.html", **given: Any) -> Output:
    """Show a prompt's base and steered answers as a page, token by token."""
    from lrs.jobs.generate import save_view

    save_view(out=out, **given)
    return Output({"page": out}, f"wrote {out}")


@command(
    "features",
    flag("bundle", f"a shipped name, a folder or a Hub id (default: {SHIPPED_BUNDLE})", nargs="?"),
    flag("--traces DIR", "a store to measure on (default: what the bundle keeps, or else BUNDLE.traces)"),
    flag("--out FILE", "write a page with every feature and its examples"),
    flag("--keep", "save the result in the bundle, with the examples' text"),
    MODEL,
    options(EngineOptions, "device", "dtype"),
)
def features(**given: Any) -> Output:
    """Show what each of a bundle's features responds to, and how steering moves it."""
    found = lrs.features(**given)
    rows = [["feature", "active %", "reward weight", "moved", "strongest at", "promotes"]] + [
        [
            *(each.id, percent(each.share_active), f"{each.reward_weight:+.3f}", f"{each.moved:.3f}"),
            " ".join(dict.fromkeys(repr(example.token) for example in each.examples)),
            " ".join(map(repr, each.promotes[:3])),
        ]
        for each in found[:SHOWN_FEATURES]
    ]
    rest = f"wrote {given['out']}" if "out" in given else "--json or --out FILE shows them all"
    return Output([each.to_dict() for each in found], f"{aligned(rows)}\n\n{len(found)} features; {rest}")


@command("problems", flag("source", SOURCE, metavar="FILE"), columns("problem"))
def problems(**given: Any) -> Output:
    """Show how a problem file is read."""
    from lrs.tasks.problems import read_problems

    found = read_problems(**given)
    lines = [f"{shorten(problem.text, 100)}\n  answer: {problem.answer}" for problem in found[:SHOWN_PROBLEMS]]
    lines.append(f"{len(found)} problems, {sum(bool(problem.solution) for problem in found)} with a worked solution")
    return Output([{"problem": problem.text, "answer": problem.answer} for problem in found], "\n".join(lines))


@command("grade", flag("response", "rows of response and answer", metavar="FILE"), columns("response"), GRADER)
def grade(**given: Any) -> Output:
    """Grade responses against gold answers."""
    from lrs.tasks.grading import OUTCOMES

    grades = lrs.grade(**given)
    counts = Counter(grade.outcome for grade in grades)
    data = [{"correct": grade.correct, **grade._asdict()} for grade in grades]
    return Output(data, aligned([outcome, counts[outcome]] for outcome in OUTCOMES))


@command(
    "check",
    flag("--bundle BUNDLE", "the bundle whose step is checked here"),
    flag("--server URL", "also check a running server, with its default bundle"),
    flag("--tokens N", "answer length for the server's throughput (default: 64)"),
    options(EngineOptions, "device"),
)
def check(bundle: str = SHIPPED_BUNDLE, server: str = "", tokens: int = 64, device: str | None = None) -> Output:
    """Prove that the step is right on this device, and that a server steers."""
    from lrs.engines.hf.loading import choose_device
    from lrs.evaluation.check import check_server, check_step

    words, step = {True: "ok", False: "FAILED"}, check_step(lrs.load(bundle), choose_device(device))
    errors = ", ".join(f"{dtype} {error:.1e}" for dtype, error in step["relative_error"].items())
    lines = [f"{words[step['passed']]}: the {step['backend']} step on {step['device']} against autograd ({errors})"]
    data = {"passed": step["passed"], "step": step}
    if server:
        found = check_server(server, tokens)
        data |= {"passed": step["passed"] and found["passed"], "server": found}
        findings = {name: held for name, held in found.items() if name != "passed" and isinstance(held, bool)}
        lines += [f"{words[held]}: {name.replace('_', ' ')}" for name, held in findings.items()]
        speeds = found["tokens_per_second"].items()
        lines.append("tokens/s: " + ", ".join(f"{mode} {rate:.0f}" for mode, rate in speeds))
    return Output(data, "\n".join(lines), data["passed"])
