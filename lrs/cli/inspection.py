"""Commands that look at one thing: a prompt's answer, a file, a machine."""

from collections import Counter
from contextlib import closing
from textwrap import shorten

from lrs.about import SHIPPED_BUNDLE
from lrs.cli import flags
from lrs.cli.flags import Arguments, Output, Parser
from lrs.core.prompt import PromptStyle
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling

SHOWN_PROBLEMS = 5


def configure_generate(parser: Parser) -> None:
    parser.add_argument("prompt")
    flags.add_bundle(parser)
    flags.add_options(parser, Settings)
    flags.add_options(parser, PromptStyle)
    flags.add_generation(parser, ("max_tokens", "temperature", "top_p", "seed"))


def generate(arguments: Arguments) -> Output:
    """Answer a prompt with steering."""
    sampling, options = flags.read_options(arguments, Sampling()), flags.read_options(arguments, EngineOptions())
    bundle, model = flags.bundle_of(arguments)
    settings = bundle.settings_for(flags.given(arguments, Settings))
    chat = flags.read_options(arguments, bundle.prompt).chat(arguments.prompt)
    with closing(options.open(model, bundle)) as engine:
        ((completion,),) = engine.generate([chat], sampling, settings)
    result = completion.steering
    steered, scored = result.get("steered_tokens", 0), result.get("scored_tokens", 0)
    facts = f"score {flags.figure(result.get('score'), '.2f')}, steered {steered} of {scored} tokens"
    facts += f" ({steered / max(scored, 1):.0%})"
    if result.get("in_scope") is False:
        facts = "out of scope: the model's own answer, with no score (--scope all skips this check)"
    if completion.truncated:
        facts += ", ended by --stop-below" if result.get("dropped") else ", cut off at --max-tokens"
    return Output(
        {"text": completion.text, "truncated": completion.truncated, **result}, f"{completion.text}\n\n{facts}"
    )


def configure_view(parser: Parser) -> None:
    parser.add_argument("prompt")
    parser.add_argument("--out", default="trace.html", metavar="FILE", help="the page (default: trace.html)")
    flags.add_bundle(parser)
    flags.add_options(parser, Settings, flags.STEP_SETTINGS)
    flags.add_options(parser, Sampling, ("max_tokens",))
    flags.add_options(parser, EngineOptions, ("device", "dtype"))


def view(arguments: Arguments) -> Output:
    """Show a prompt's base and steered answers as a page, token by token."""
    from lrs.engines.hf.loading import load_model, load_tokenizer
    from lrs.evaluation.view import view

    sampling, options = flags.read_options(arguments, Sampling()), flags.read_options(arguments, EngineOptions())
    bundle, name = flags.bundle_of(arguments)
    model = load_model(name, options.device, options.dtype)
    view(model, load_tokenizer(name), bundle, arguments.prompt, sampling.max_tokens).save(arguments.out)
    return Output({"page": arguments.out}, f"wrote {arguments.out}")


def configure_problems(parser: Parser) -> None:
    parser.add_argument("problems", metavar="FILE", help="a file, a Hub dataset or a preset")
    flags.add_columns(parser, "problem", "answer")


def problems(arguments: Arguments) -> Output:
    """Show how a problem file is read."""
    found = flags.problems_of(arguments)
    lines = [f"{shorten(problem.text, 100)}\n  answer: {problem.answer}" for problem in found[:SHOWN_PROBLEMS]]
    total = f"{len(found)} problems, {sum(bool(problem.solution) for problem in found)} with a worked solution"
    return Output(
        [{"problem": problem.text, "answer": problem.answer} for problem in found], "\n".join([*lines, total])
    )


def configure_grade(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="rows of response and answer")
    flags.add_columns(parser, "response", "answer")
    flags.add_grader(parser)


def grade(arguments: Arguments) -> Output:
    """Grade responses against gold answers."""
    from lrs.tasks.grading import OUTCOMES, Grader
    from lrs.tasks.responses import grade_table

    grader = Grader(arguments.grader or "auto")
    grades = grade_table(arguments.file, grader, arguments.response_column, arguments.answer_column)
    counts = Counter(grade.outcome for grade in grades)
    data = [{"correct": grade.correct, **grade._asdict()} for grade in grades]
    return Output(data, flags.aligned([outcome, counts[outcome]] for outcome in OUTCOMES))


def configure_check(parser: Parser) -> None:
    parser.add_argument("--bundle", default=SHIPPED_BUNDLE, help="the bundle whose step is checked here")
    parser.add_argument("--server", metavar="URL", help="also check a running server, with its default bundle")
    parser.add_argument(
        "--tokens", type=int, default=64, help="answer length for the server's throughput (default: 64)"
    )
    flags.add_options(parser, EngineOptions, ("device",))


def check(arguments: Arguments) -> Output:
    """Prove that the step is right on this device, and that a server steers."""
    from lrs.core.bundle_files import load
    from lrs.engines.hf.loading import choose_device
    from lrs.evaluation.check import check_server, check_step

    words = {True: "ok", False: "FAILED"}
    step = check_step(load(arguments.bundle), choose_device(arguments.device))
    errors = ", ".join(f"{dtype} {error:.1e}" for dtype, error in step["relative_error"].items())
    lines = [f"{words[step['passed']]}: the {step['backend']} step on {step['device']} against autograd ({errors})"]
    data = {"passed": step["passed"], "step": step}
    if arguments.server:
        server = check_server(arguments.server, arguments.tokens)
        data |= {"passed": step["passed"] and server["passed"], "server": server}
        findings = {name: found for name, found in server.items() if name != "passed" and isinstance(found, bool)}
        lines += [f"{words[found]}: {name.replace('_', ' ')}" for name, found in findings.items()]
        lines.append(
            "tokens/s: " + ", ".join(f"{mode} {rate:.0f}" for mode, rate in server["tokens_per_second"].items())
        )
    return Output(data, "\n".join(lines), data["passed"])


COMMANDS = {
    "generate": (configure_generate, generate),
    "view": (configure_view, view),
    "check": (configure_check, check),
    "problems": (configure_problems, problems),
    "grade": (configure_grade, grade),
}
