"""`lrs fit`: collect, train and tune, on one layer or the best of several."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from lrs.core.bundle import Bundle
from lrs.engines.protocol import Sampling
from lrs.evaluation.arms import Runner
from lrs.evaluation.tune import tune
from lrs.metacognition.respondent import Respondent
from lrs.metacognition.thresholds import choose_thresholds
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.training import ranks
from lrs.training.collect import Collection
from lrs.training.options import VotingOptions
from lrs.training.store import TraceStore
from lrs.training.train import Training

Trial = tuple[Bundle, Runner, Sequence[Problem]]


def validation_of(training: Training, store: TraceStore) -> tuple[Runner, list[Problem]]:
    """The store's validation problems, and a runner that answers them as its traces were made."""
    runner = Runner(
        store.model.id,
        training.engine.for_steering(),
        replace(Sampling(**store.settings["sampling"]), samples=1),
        Grader(training.grader_for(store)),
        store.folder / "answers",
    )
    return runner, [Problem(trace.problem, trace.answer) for trace in training.held_out(store).traces(validation=True)]


def tune_on(trials: Sequence[Trial], voting: VotingOptions) -> Bundle:
    """Tune each bundle's steering. The best then gets its voting thresholds."""
    tuned = [(tune(bundle, runner, problems, len(trials)), runner, problems) for bundle, runner, problems in trials]
    best, runner, problems = max(tuned, key=lambda t: (t[0].steering["gain"], t[0].validation.get("auroc") or 0))
    sampling, distinct, thresholds = runner.sampling, list(dict.fromkeys(problems)), {}
    random.Random(sampling.seed).shuffle(distinct)
    options = {"max_tokens": sampling.max_tokens, "seed": sampling.seed, "out": runner.folder, **asdict(runner.engine)}
    for mode in voting.modes:
        with Respondent(best, runner.model, steer=mode == "steer", **options) as respondent:
            thresholds[mode] = choose_thresholds(respondent, distinct[: voting.voting_problems], runner.grader)
    return replace(best, voting=thresholds)


def fit(
    collection: Collection,
    training: Training,
    traces: Path,
    voting: VotingOptions,
    layers: Sequence[int] = (),
) -> Bundle:
    """With several `layers`, each gets a store of its own under `traces`, and the best on validation wins."""
    if not layers and collection.options.layer is None and training.foreign:
        collection = replace(collection, options=replace(collection.options, layer=training.foreign.layer))
    jobs = {
        traces / f"layer-{layer}": replace(collection, options=replace(collection.options, layer=layer))
        for layer in layers
    } or {traces: collection}
    for job in jobs.values():
        training.check(job.info, job.recording.layer)
    trained = []
    for folder, job in jobs.items():
        store = job.run(folder)
        job.release()
        trained.append((training.run(store), store))
    if collection.is_import or ranks.rank() > 0:  # imported traces have no gold answers to tune on
        best = max((bundle for bundle, _ in trained), key=lambda bundle: bundle.validation["auroc"] or 0)
    else:
        best = tune_on([(bundle, *validation_of(training, store)) for bundle, store in trained], voting)
    return replace(best, training=best.training | {"layers_tried": list(layers)}) if layers else best
