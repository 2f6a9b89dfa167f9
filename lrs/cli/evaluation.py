"""Commands that measure a bundle on problems."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lrs.cli import flags
from lrs.cli.flags import Arguments, Output, Parser
from lrs.cli.training import saved
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.locks import locked
from lrs.training.options import VotingOptions

EXAMPLES = 4


def _runner(arguments: Arguments, model: str, grader: Any, sampling: Sampling, folder: Path | None = None) -> Any:
    from lrs.evaluation.arms import Runner

    options = flags.read_options(arguments, EngineOptions())
    return Runner(model, options, flags.read_options(arguments, sampling), grader, folder)


def configure_eval(parser: Parser) -> None:
    flags.add_bundle(parser)
    flags.add_problems(parser, required=False)
    parser.add_argument("--limit", type=int, metavar="N", help="a seeded choice of N problems")
    parser.add_argument(
        "--arms",
        nargs="+",
        default=["steered", "random"],
        metavar="ARM",
        help="beside base: steered, random (the default two), ungated, scored, cot, few-shot, or NAME=BUNDLE",
    )
    parser.add_argument("--examples", metavar="FILE", help=f"the few-shot arm shows its first {EXAMPLES} solutions")
    parser.add_argument(
        "--unrelated", metavar="FILE", help="requests of other kinds: count those that steering changes"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the report, and the answers so that a rerun resumes"
    )
    flags.add_options(parser, Settings, flags.STEP_SETTINGS)
    flags.add_generation(parser)


@flags.holding_out
def evaluate(arguments: Arguments) -> Output:
    """Compare base, steered and other arms on the same problems."""
    from lrs.tasks.problems import problem_key, read_problems

    if not arguments.problems and not arguments.unrelated:
        raise LRSError("give --problems FILE, --unrelated FILE, or both")
    problems = flags.problems_of(arguments) if arguments.problems else []
    requests = [p.text for p in read_problems(arguments.unrelated, need_answers=False)] if arguments.unrelated else []
    from lrs.core.bundle_files import load
    from lrs.evaluation.arms import Arm, standard_arm
    from lrs.evaluation.compare import compare, unseen
    from lrs.evaluation.report import arm_rows, headline, report
    from lrs.evaluation.unrelated import side_effects
    from lrs.tasks.graders import grader_for

    bundle, model = flags.bundle_of(arguments)
    grader = grader_for(bundle if problems else None, arguments.grader)
    runner = _runner(arguments, model, grader, Sampling(), arguments.out and arguments.out / "answers")
    examples = (
        [p for p in read_problems(arguments.examples, need_answers=False) if p.solution][:EXAMPLES]
        if arguments.examples
        else []
    )
    arms, steering = {}, bundle.on_trial()
    for name, _, source in (arm.partition("=") for arm in ["base", *arguments.arms]):
        if source and name in arms:
            raise LRSError(f"two arms are named {name!r}")
        other = source and load(source).with_settings(**flags.given(arguments, Settings, ["scope"])).on_trial()
        arms[name] = Arm(other.prompt, other) if other else standard_arm(name, steering, runner.sampling.seed, examples)
    bundles = [bundle, *(arm.bundle for arm in arms.values() if arm.bundle)]
    seen = {key for other in bundles for key in other.seen_problems} | {problem_key(p.text) for p in examples}
    result: dict[str, Any] = {"bundle": bundle.name, "model": model}
    if problems:
        chosen, result["left_out"] = unseen(problems, seen, arguments.limit, runner.sampling.seed)
        result |= compare(runner, arms, chosen)
    if requests:
        result["unrelated"] = side_effects(runner, Arm(bundle.prompt, steering), requests)
    text = headline(result) + (f"\n\n{flags.aligned(arm_rows(result))}" if problems else "")
    return flags.reported(Output(result, text), arguments.out, "report", report)


def configure_tune(parser: Parser) -> None:
    parser.add_argument("--bundle", required=True, help="a folder, which is updated; or any bundle, with --out")
    parser.add_argument("--model", help="by default, the model that the bundle was trained on")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="tune on the validation problems of its own store")
    flags.add_problems(parser, required=False)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the tuned bundle here")
    parser.add_argument(
        "--new-scope", action="store_true", help="train the scope gate again, on these problems and this model"
    )
    flags.add_options(parser, VotingOptions)
    flags.add_generation(parser)


def tune(arguments: Arguments) -> Output | None:
    """Choose a bundle's default settings on validation problems, and record the verdict."""
    if bool(arguments.problems) == bool(arguments.traces):
        raise LRSError("give either --problems FILE or --traces DIR")
    if arguments.traces and (arguments.problem_column or arguments.answer_column):
        raise LRSError("--problem-column and --answer-column are for --problems; a store has no columns")
    if not arguments.out and not Path(arguments.bundle).is_dir():
        raise LRSError(f"{arguments.bundle!r}: no such folder to update. For a shipped or Hub bundle, pass --out DIR")
    from lrs.jobs.fit import tune_on
    from lrs.training import ranks
    from lrs.training.destination import check_same_network

    if ranks.rank() > 0:
        return None
    out, voting = arguments.out or Path(arguments.bundle), flags.read_options(arguments, VotingOptions())
    with locked(out), locked(arguments.traces):
        bundle, model = flags.bundle_of(arguments)
        check_same_network(out, bundle)
        if arguments.new_scope:
            bundle = replace(bundle, scope_gate=None, signature=None)
        return saved(tune_on([_trial(arguments, bundle, model)], voting), out)


def _trial(arguments: Arguments, bundle: Any, model: str) -> Any:
    """A store's problems are answered as its traces were made, but for the flags that are given."""
    from lrs.evaluation.compare import unseen
    from lrs.jobs.fit import Trial, validation_of
    from lrs.tasks.graders import grader_for
    from lrs.training.store import TraceStore

    if arguments.problems:
        runner = _runner(arguments, model, grader_for(bundle, arguments.grader), Sampling())
        every = flags.problems_of(arguments)
        problems, _ = unseen(every, bundle.seen_problems, None, 0)
        return Trial(bundle, runner, problems, [problem.text for problem in every])
    store = TraceStore(arguments.traces)
    sampling = Sampling(**(store.settings["sampling"] or {}) | {"samples": 1})
    runner = _runner(arguments, model, grader_for(bundle, arguments.grader, store.grader), sampling)
    return validation_of(bundle, store, runner)


COMMANDS = {"tune": (configure_tune, tune), "eval": (configure_eval, evaluate)}
