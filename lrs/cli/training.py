"""Commands that make bundles, or move them in and out."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lrs.cli import flags
from lrs.cli.flags import Arguments, Output, Parser
from lrs.core.prompt import PromptStyle
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.training.options import CollectOptions, TrainOptions, VotingOptions


def _add_collection(parser: Parser) -> None:
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    flags.add_problems(parser, required=False)
    parser.add_argument("--labelled", metavar="FILE", help="in place of --problems: rows of problem, response, label")
    flags.add_options(parser, CollectOptions)
    flags.add_options(parser, PromptStyle)
    flags.add_generation(parser)


def _collection(arguments: Arguments) -> Any:
    from lrs.tasks.grading import Grader
    from lrs.tasks.responses import read_traces

    if bool(arguments.problems) == bool(arguments.labelled):
        raise LRSError("give either --problems FILE or --labelled FILE")
    grader = arguments.grader or "auto"
    options = [flags.read_options(arguments, kind()) for kind in (CollectOptions, Sampling, PromptStyle, EngineOptions)]
    if arguments.problems:
        items = flags.problems_of(arguments)
    else:
        items = read_traces(arguments.labelled, Grader(grader), arguments.problem_column, arguments.answer_column)
    from lrs.training.collect import Collection

    return Collection(arguments.model, items, *options, grader)  # type: ignore[arg-type, call-arg]


def _training(arguments: Arguments) -> Any:
    from lrs.training.train import Training

    options, engine = flags.read_options(arguments, TrainOptions()), flags.read_options(arguments, EngineOptions())
    return Training(options, engine, flags.read_options(arguments, Sampling()).seed, arguments.grader, arguments.model)


def saved(bundle: Any, out: Path) -> Output | None:
    """Write the bundle and describe it, on the first rank alone."""
    from lrs.core.bundle_files import save
    from lrs.training import ranks
    from lrs.training.destination import with_earlier_tuning

    if ranks.rank() > 0:
        return None
    save(bundle := with_earlier_tuning(bundle, out), out)
    figures, lines = bundle.validation, [f"wrote {out} (layer {bundle.layer})"]
    if figures.keys() >= {"auroc", "traces", "auroc_of_shortness"}:
        lines.append(
            f"validation AUROC {flags.figure(figures['auroc'])} on {figures['traces']} traces "
            f"(shortness alone: {flags.figure(figures['auroc_of_shortness'])})"
        )
    if errors := figures.get("scope"):
        lines.append(
            f"scope gate: keeps out {errors['problems_kept_out']:.1%} of held-out problems, "
            f"and lets in {errors['others_let_in']:.1%} of other requests"
        )
    data = {"bundle": str(out), "layer": bundle.layer, "settings": vars(bundle.settings), "validation": figures}
    return Output(data, "\n".join([*lines, f"steering: {bundle.verdict()}"]))


def configure_fit(parser: Parser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="the trace store (default: OUT.traces)")
    parser.add_argument("--layers", type=int, nargs="+", default=(), help="try each, and keep the best on validation")
    _add_collection(parser)
    flags.add_options(parser, TrainOptions)
    flags.add_options(parser, VotingOptions)


def fit(arguments: Arguments) -> Output | None:
    """Collect traces, train a bundle and tune it. A rerun resumes."""
    voting, collection = flags.read_options(arguments, VotingOptions()), _collection(arguments)
    from lrs.jobs.fit import fit
    from lrs.training import ranks

    out, traces = arguments.out, arguments.traces or Path(f"{arguments.out.resolve()}.traces")
    with ranks.locked(out):
        return saved(fit(collection, _training(arguments), traces, out, voting, arguments.layers), out)


def configure_collect(parser: Parser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the trace store's folder")
    _add_collection(parser)


def collect(arguments: Arguments) -> Output | None:
    """Generate or import traces, grade them and store their hidden states. A rerun resumes."""
    store = _collection(arguments).run(arguments.out)
    from lrs.training import ranks
    from lrs.training.collect import summary

    counts = summary(store)
    return None if ranks.rank() > 0 else Output(counts, flags.aligned(counts.items()))


def configure_train(parser: Parser) -> None:
    parser.add_argument("--traces", required=True, type=Path, metavar="DIR", help="a store from lrs collect")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--model", help="where the store's model is now, if it has moved")
    flags.add_grader(parser)
    flags.add_options(parser, TrainOptions)
    flags.add_generation(parser, ("seed",))


def train(arguments: Arguments) -> Output | None:
    """Train a bundle from a trace store. A rerun resumes."""
    from lrs.training.store import TraceStore

    return _trained(_training(arguments), TraceStore(arguments.traces), arguments.out)


def _trained(training: Any, store: Any, out: Path) -> Output | None:
    from lrs.training import ranks
    from lrs.training.destination import check_same_job

    with ranks.locked(out):
        check_same_job(out, training.inputs(store.settings), store.settings, [store.layer])
        return saved(training.run(store), out)


def configure_import(parser: Parser) -> None:
    parser.add_argument("sae", help="a SAELens or sparsify folder, RELEASE:ID, or a .pt file of Venhoff et al.")
    parser.add_argument("--reward", type=Path, metavar="FILE", help="a reward checkpoint of the paper's design")
    parser.add_argument(
        "--traces", type=Path, metavar="DIR", help="a store: for a missing mean, or to train a reward model"
    )
    parser.add_argument("--model", help="by default, the store's or the SAE's own")
    parser.add_argument("--layer", type=int, help="by default, the store's or the SAE's own")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the bundle's folder; without it, the SAE is only read")
    flags.add_grader(parser)


def import_(arguments: Arguments) -> Output | None:
    """Make a bundle from an SAE, and perhaps a reward model, trained elsewhere."""
    from lrs.training.foreign import read_sae

    if arguments.out and not arguments.reward:
        if not arguments.traces:
            raise LRSError("a bundle needs a reward model: pass --reward FILE, or --traces DIR to train one")
        return _import_by_training(arguments)
    foreign = read_sae(arguments.sae)
    if not arguments.out:
        facts = foreign.description()
        return Output(facts, flags.aligned(facts.items()) + "\ntrain on it with: lrs fit --sae SAE ...")
    from lrs.tasks.grading import Grader
    from lrs.training import ranks
    from lrs.training.destination import check_same_network
    from lrs.training.importing import imported

    with ranks.locked(arguments.out):
        bundle = imported(foreign, arguments.reward, arguments.model, arguments.layer, arguments.traces)
        if arguments.grader:
            bundle = replace(bundle, training=bundle.training | {"grader": Grader(arguments.grader).identity})
        check_same_network(arguments.out, bundle)
        return saved(bundle, arguments.out)


def _import_by_training(arguments: Arguments) -> Output | None:
    from lrs.tasks.grading import BUILT_IN
    from lrs.training import ranks
    from lrs.training.store import TraceStore

    training, store = _training(arguments), TraceStore(arguments.traces)
    if arguments.layer not in (None, store.layer):
        raise LRSError(f"{store.folder} holds states of layer {store.layer}, not {arguments.layer}")
    if arguments.grader is None and store.grader not in BUILT_IN:
        ranks.say("these traces have their own grader: without --grader, the reward model learns no steered text")
        training.steered_traces = False
    return _trained(training, store, arguments.out)


def configure_export(parser: Parser) -> None:
    parser.add_argument("bundle")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")


def export(arguments: Arguments) -> Output:
    """Write a bundle's SAE as a SAELens folder."""
    from lrs.core.bundle_files import load
    from lrs.training.saelens import export

    export(load(arguments.bundle), arguments.out)
    return Output({"sae": str(arguments.out)}, f"wrote {arguments.out}")


def configure_push(parser: Parser) -> None:
    parser.add_argument("bundle")
    parser.add_argument("repository", help="OWNER/NAME on the Hub")
    parser.add_argument("--public", action="store_true", help="a new repository is private without this")


def push(arguments: Arguments) -> Output:
    """Upload a bundle to the Hugging Face Hub."""
    from lrs.core.bundle_files import push

    address = push(arguments.bundle, arguments.repository, private=not arguments.public)
    return Output({"url": address}, address)


COMMANDS = {
    "fit": (configure_fit, fit),
    "collect": (configure_collect, collect),
    "train": (configure_train, train),
    "import": (configure_import, import_),
    "export": (configure_export, export),
    "push": (configure_push, push),
}
