"""`lrs.fit`, and its first two parts as jobs of their own: collecting traces, and training on them."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.prompt import PromptStyle
from lrs.engines.protocol import Sampling
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.evaluation.arms import Runner
from lrs.jobs.inputs import Folder, columns, path_of, popped
from lrs.jobs.rounds import RoundsJob
from lrs.jobs.sample import check_sample
from lrs.jobs.tuning.tune import Trial, best_of, merit, trial_on
from lrs.tasks.formats import Source
from lrs.tasks.grading import Grader, GraderLike
from lrs.tasks.problems import read_problems
from lrs.tasks.responses import read_traces
from lrs.training import manifest, ranks
from lrs.training.collect import Collection, summary
from lrs.training.destination import check_same_job, saved
from lrs.training.options import CollectOptions, RoundOptions, TrainOptions, VotingOptions
from lrs.training.store import TraceStore
from lrs.training.train import Training


def _session(model: Model, options: dict[str, Any]) -> Session:
    return Session(model, **options | {"device": ranks.device(options.get("device"))})


def _collection(model: Model, grader: GraderLike = "auto", **options: Any) -> Collection:
    named, problems, labelled = columns(options), options.pop("problems", None), options.pop("labelled", None)
    if (problems is None) == (labelled is None):
        raise LRSError("give either `problems` or `labelled`")
    judge = Grader(grader)
    parts: list[Any] = [kind(**popped(options, kind)) for kind in (CollectOptions, Sampling, PromptStyle)]
    items = read_problems(problems, **named) if labelled is None else read_traces(labelled, judge, **named)
    return Collection(_session(model, options), items, judge, *parts)


def collect(out: Path, **options: Any) -> dict[str, int]:
    with (collection := _collection(**options)).session:
        return summary(collection.run(out))


def train(
    traces: Path, out: Path, model: str | None = None, grader: str | None = None, regrade: bool = True, **options: Any
) -> Bundle:
    recipe, sampling = TrainOptions(**popped(options, TrainOptions)), Sampling(**popped(options, Sampling))
    store, judge = TraceStore(traces), Grader(grader) if grader else None
    with _session(model or store.model.id, options) as session, ranks.locked(out):
        training = Training(session, recipe, sampling.seed, judge, regrade)
        check_same_job(out, training.inputs(store.settings), store.settings, [store.layer])
        with progress.stages(training.stage_count(store.has_answers)):
            return saved(training.run(store), out)


def fit(
    model: Model,
    problems: Source | None = None,
    *,
    out: Folder | None = None,
    traces: Folder | None = None,
    layers: Sequence[int] = (),
    sample_size: int = 32,
    labelled: Source | None = None,
    grader: GraderLike = "auto",
    **options: Any,
) -> Bundle:
    """Collect traces, train a bundle and tune it. With `out`, the bundle is saved there, and a rerun resumes.

    Further keywords are `tokenizer` and the other flags of `lrs fit`, such as `solutions`, `max_tokens` and `engine`.
    """
    recipe, voting = TrainOptions(**popped(options, TrainOptions)), VotingOptions(**popped(options, VotingOptions))
    if (of_rounds := popped(options, RoundOptions)) and recipe.recipe != "rounds":
        raise LRSError(f"`{min(of_rounds)}` is for `recipe` rounds")
    collection, folder = _collection(model, grader, problems=problems, labelled=labelled, **options), path_of(out)
    with collection.session as session, ranks.locked(folder), torch.random.fork_rng([]), ExitStack() as held:
        root = path_of(traces) or (folder and Path(f"{folder.resolve()}.traces"))
        root = root or Path(held.enter_context(tempfile.TemporaryDirectory(prefix="lrs-")))
        if recipe.recipe == "rounds":
            if layers:
                raise LRSError("`recipe` rounds trains on one layer: give `layer` in place of `layers`")
            rounds = RoundsJob(collection, recipe, RoundOptions(**of_rounds))
            return saved(rounds.run(root, folder, voting, sample_size), folder)

        training = Training(session, recipe, collection.sampling.seed, collection.grader)
        jobs, settings = _by_layer(collection, training, root, layers), collection.settings()
        if folder:
            check_same_job(folder, training.inputs(settings), settings, [job.recording.layer for job in jobs.values()])
        for place in (root, *jobs):
            held.enter_context(ranks.locked(place))

        has_answers, is_begun = not collection.is_import, any((place / manifest.MANIFEST).exists() for place in jobs)
        looks_first = sample_size > 0 and has_answers and not is_begun and progress.is_first_process()
        last_stages = 2 * len(jobs) + voting.stages if has_answers else 1
        with progress.stages(looks_first + len(jobs) * (1 + training.stage_count(has_answers)) + last_stages):
            if looks_first:
                check_sample(collection, sample_size)
            stores = [job.run(place) for place, job in jobs.items()]
            best = _finished([(store, training.run(store)) for store in stores], collection, voting)
        tried = {"layers_tried": list(dict.fromkeys(layers))} if layers else {}
        return saved(replace(best, training=best.training | tried), folder)


def _by_layer(collection: Collection, training: Training, root: Path, layers: Sequence[int]) -> dict[Path, Collection]:
    """With several layers, each gets a store of its own."""
    own = collection.options.layer
    if layers and own is not None:
        raise LRSError("give either `layer` or `layers`")
    own = training.foreign.layer if own is None and training.foreign else own
    places: dict[Path, int | None] = {root / f"layer-{layer}": layer for layer in layers} or {root: own}
    jobs = {at: replace(collection, options=replace(collection.options, layer=layer)) for at, layer in places.items()}
    for job in jobs.values():
        training.check(job.session.info, job.recording.layer)
    return jobs


def _finished(trained: Sequence[tuple[TraceStore, Bundle]], collection: Collection, voting: VotingOptions) -> Bundle:
    store, best = max(trained, key=lambda pair: merit(pair[1]))
    sampling = replace(collection.sampling, samples=1)
    runner = Runner(collection.session, sampling, collection.grader, store.folder / "answers")
    if not progress.is_first_process():
        return best
    if collection.is_import:  # no gold answers to tune on
        return Trial(best, runner, [], [trace.problem for trace in store.traces()]).gated()
    return best_of([trial_on(*pair, runner) for pair in trained], voting)
