"""Commands that make bundles, measure them, or move them in and out."""

import shlex
from pathlib import Path
from typing import Any

import lrs
from lrs.cli.flags import BUNDLE, ENGINE, GRADER, MODEL, PROBLEMS, SOURCE, STEP, Output, command, flag, options
from lrs.core.prompt import PromptStyle
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.reports.text import aligned
from lrs.training.options import CollectOptions, RoundOptions, TrainOptions, VotingOptions

OUT = flag("--out DIR", "the bundle's folder", required=True)
COLLECTION = (
    flag("--model MODEL", "a Hub id or a folder", required=True),
    PROBLEMS,
    flag("--labelled FILE", "in place of --problems: rows of problem, response, label"),
    *map(options, (CollectOptions, PromptStyle, Sampling)),
    ENGINE,
)


def _made(bundle: Any, grader: str | None = None, traces: Path | None = None) -> Output:
    """The verdict, and the next command."""
    source = ["--traces", str(traces)] if traces else ["--problems", "NEW_PROBLEMS"]
    words = ["lrs", "eval" if bundle.steering else "tune", "--bundle", bundle.name, *source]
    words += ["--grader", grader] if grader else []
    data = {"bundle": bundle.name, "layer": bundle.layer, "settings": bundle.settings.to_dict()}
    return Output(data | {"validation": bundle.validation}, f"wrote {bundle}\nnext: {shlex.join(words)}")


@command(
    "fit",
    OUT,
    flag("--traces DIR", "the trace store (default: OUT.traces)"),
    flag("--layers N", "try each, and keep the best on validation", nargs="+"),
    flag("--sample-size N", "problems to try first, to see that there is something to learn; 0 skips (default: 32)"),
    *COLLECTION,
    *map(options, (TrainOptions, RoundOptions, VotingOptions)),
)
def fit(**given: Any) -> Output:
    """Collect traces, train a bundle and tune it. A rerun resumes."""
    return _made(lrs.fit(**given), given.get("grader"))


@command("collect", flag("--out DIR", "the trace store's folder", required=True), *COLLECTION)
def collect(**given: Any) -> Output:
    """Generate or import traces, grade them and store their hidden states. A rerun resumes."""
    from lrs.jobs.fit import collect

    return Output(counts := collect(**given), aligned(counts.items()))


@command(
    "train",
    flag("--traces DIR", "a store from lrs collect", required=True),
    OUT,
    flag("--model MODEL", "where the store's model is now, if it has moved"),
    GRADER,
    options(TrainOptions),
    options(Sampling, "seed"),
    ENGINE,
)
def train(**given: Any) -> Output:
    """Train a bundle from a trace store. A rerun resumes."""
    from lrs.jobs.fit import train

    bundle = train(**given)
    can_tune_on_traces = not bundle.steering and bundle.training["traces"]["sampling"]
    return _made(bundle, given.get("grader"), given["traces"] if can_tune_on_traces else None)


@command(
    "tune",
    flag("--bundle BUNDLE", "a folder, which is updated; or any bundle, with --out", required=True),
    MODEL,
    flag("--traces DIR", "tune on the validation problems of its own store"),
    PROBLEMS,
    flag("--out DIR", "write the tuned bundle here"),
    flag("--new-scope", "train the scope gate again, on these problems and this model"),
    *map(options, (VotingOptions, Sampling)),
    ENGINE,
)
def tune(**given: Any) -> Output:
    """Choose a bundle's default settings on validation problems, and record the verdict."""
    if "out" not in given and not Path(given["bundle"]).is_dir():
        raise LRSError(f"{given['bundle']!r}: no such folder to update. For a shipped or Hub bundle, pass --out DIR")
    return _made(lrs.tune(**given), given.get("grader"))


@command(
    "rescore",
    flag("--bundle BUNDLE", "a shipped name, a folder or a Hub id", required=True),
    MODEL,
    PROBLEMS | flag("--problems FILE", SOURCE, required=True),
    OUT,
    options(TrainOptions, "score_samples", "validation_share"),
    options(VotingOptions),
    options(Sampling, "max_tokens", "seed"),
    ENGINE,
)
def rescore(**given: Any) -> Output:
    """Train a bundle's score again on several samples of each problem, and keep its steering. A rerun resumes."""
    return _made(lrs.rescore(**given), given.get("grader"))


@command(
    "eval",
    BUNDLE,
    PROBLEMS,
    flag("--limit N", "a seeded choice of N problems"),
    flag("--arms ARM", "steered, random (the default two), ungated, scored, cot, few-shot, or NAME=BUNDLE", nargs="+"),
    flag("--examples FILE", "the few-shot arm shows its first four solutions"),
    flag("--unrelated FILE", "requests of other kinds: count those that steering changes"),
    flag("--out DIR", "for the report, and the answers so that a rerun resumes"),
    STEP,
    options(Sampling),
    ENGINE,
)
def evaluate(**given: Any) -> Output:
    """Compare base, steered and other arms on the same problems."""
    report = lrs.evaluate(**given)
    return Output(report.to_dict(), f"{report}\n\nwrote {given['out']}/report.html" if "out" in given else str(report))


@command(
    "import",
    flag(
        "sae",
        "a SAELens or sparsify folder, RELEASE:ID, a .pt file of Venhoff et al., or a .gguf or .safetensors vector",
    ),
    flag("--strength P", "what to multiply a vector by, unless a request says otherwise (default: 1)"),
    flag("--reward FILE", "a reward checkpoint of the paper's design", type=Path),
    flag("--traces DIR", "a store: for a missing mean, or to train a reward model"),
    flag("--model MODEL", "by default, the store's or the SAE's own"),
    flag("--layer N", "by default, the store's or the SAE's own"),
    flag("--out DIR", "the bundle's folder; without it, the SAE is only read"),
    GRADER,
)
def import_(**given: Any) -> Output:
    """Make a bundle from a control vector, or from an SAE and perhaps a reward model."""
    if (source := Path(given["sae"]).expanduser()).suffix.lower() in (".gguf", ".safetensors"):
        if not {"sae", "model", "out"} <= given.keys() <= {"sae", "model", "out", "layer", "strength"}:
            raise LRSError("a vector needs --model and --out, and takes only --layer and --strength besides")
        from lrs.jobs.importing import import_vector

        return _made(import_vector(source, **{name: value for name, value in given.items() if name != "sae"}))
    if "strength" in given:
        raise LRSError("--strength is for a vector, in a .gguf or .safetensors file")
    if "out" in given:
        from lrs.jobs.importing import import_sae

        return _made(import_sae(**given), given.get("grader"))
    from lrs.training.foreign import read_sae

    facts = read_sae(given["sae"]).description()
    return Output(facts, aligned(facts.items()) + "\ntrain on it with: lrs fit --sae SAE ...")


@command("export", flag("bundle", "a name, a folder or a Hub id"), flag("--out DIR", "a new folder", required=True))
def export(bundle: str, out: Path) -> Output:
    """Write a bundle's SAE as a SAELens folder."""
    from lrs.training.saelens import export

    export(lrs.load(bundle), out)
    return Output({"sae": str(out)}, f"wrote {out}")


@command(
    "push",
    flag("bundle", "a name or a folder"),
    flag("repository", "OWNER/NAME on the Hub"),
    flag("--public", "a new repository is private without this"),
)
def push(bundle: str, repository: str, public: bool = False) -> Output:
    """Upload a bundle to the Hugging Face Hub."""
    return Output({"url": (address := lrs.push(bundle, repository, private=not public))}, address)
