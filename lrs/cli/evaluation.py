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
from lrs.training.options import TrainOptions, VotingOptions

EXAMPLES = 4


def _runner(arguments: Arguments, model: str, folder: Path | None) -> Any:
    from lrs.evaluation.arms import Runner
    from lrs.tasks.grading import Grader

    options, sampling = flags.read_options(arguments, EngineOptions()), flags.read_options(arguments, Sampling())
    return Runner(model, options, sampling, Grader(arguments.grader or "auto"), folder)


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

    bundle, model = flags.bundle_of(arguments)
    runner = _runner(arguments, model, arguments.out and arguments.out / "answers")
    examples = [p for p in read_problems(arguments.examples) if p.solution][:EXAMPLES] if arguments.examples else []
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
    parser.add_argument("--new-scope", action="store_true", help="train the scope gate again, on these problems")
    flags.add_options(parser, VotingOptions)
    flags.add_generation(parser)


def tune(arguments: Arguments) -> Output | None:
    """Choose a bundle's default settings on validation problems, and record the verdict."""
    from lrs.core.bundle_files import check_destination
    from lrs.evaluation.compare import unseen
    from lrs.training.fit import Trial, tune_on, validation_of
    from lrs.training.store import TraceStore
    from lrs.training.train import Training

    if bool(arguments.problems) == bool(arguments.traces):
        raise LRSError("give either --problems FILE or --traces DIR")
    if not arguments.out and not Path(arguments.bundle).is_dir():
        raise LRSError(f"{arguments.bundle!r} is not a folder to update: pass --out DIR")
    out, voting = arguments.out or Path(arguments.bundle), flags.read_options(arguments, VotingOptions())
    check_destination(out)
    bundle, model = flags.bundle_of(arguments)
    if arguments.new_scope:
        bundle = replace(bundle, scope_gate=None)
    if arguments.problems:
        every = flags.problems_of(arguments)
        problems, _ = unseen(every, bundle.seen_problems, None, 0)
        trial = Trial(bundle, _runner(arguments, model, None), problems, [problem.text for problem in every])
        return saved(tune_on([trial], voting), out)
    store, made = TraceStore(arguments.traces), bundle.training
    if store.settings["sampling"] is None or made.get("traces", {}).get("problems") != store.settings["problems"]:
        raise LRSError(f"{arguments.traces} does not hold this bundle's problems with their answers: pass --problems")
    options = TrainOptions(validation_share=made["validation_share"])
    training = Training(options, flags.read_options(arguments, EngineOptions()), made["seed"], arguments.grader)
    return saved(tune_on([validation_of(bundle, training, store)], voting), out)


COMMANDS = {"tune": (configure_tune, tune), "eval": (configure_eval, evaluate)}
