"""`lrs fit`: collect, train and tune, on one layer or the best of several."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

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
from lrs.training.scope.gate import with_scope_gate
from lrs.training.store import TraceStore
from lrs.training.train import Training


class Trial(NamedTuple):
    bundle: Bundle
    runner: Runner
    validation: Sequence[Problem]
    in_scope: Sequence[str]
    """every problem that is known, for a bundle that still needs its scope gate"""


def validation_of(bundle: Bundle, training: Training, store: TraceStore) -> Trial:
    """The store's validation problems, and a runner that answers them as its traces were made."""
    runner = Runner(
        store.model.id,
        training.engine.for_steering(),
        replace(Sampling(**store.settings["sampling"]), samples=1),
        Grader(training.grader_for(store)),
        store.folder / "answers",
    )
    problems = [Problem(trace.problem, trace.answer) for trace in training.held_out(store).traces(validation=True)]
    return Trial(bundle, runner, problems, [trace.problem for trace in store.traces()])


def _merit(bundle: Bundle) -> tuple[bool, float, float]:
    return bundle.settings.mode == "steer", bundle.steering.get("gain", 0), bundle.validation.get("auroc") or 0


def tune_on(trials: Sequence[Trial], voting: VotingOptions) -> Bundle:
    """Tune each bundle's steering, behind its scope gate. The best then gets its voting thresholds."""
    tuned = []
    for bundle, runner, problems, in_scope in trials:
        if bundle.scope_gate is None:
            bundle = with_scope_gate(bundle, in_scope, runner.model, runner.engine, runner.sampling.seed, runner.folder)
        tuned.append((tune(bundle, runner, problems, len(trials)), runner, problems))
    best, runner, problems = max(tuned, key=lambda trial: _merit(trial[0]))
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
    best, store = max(trained, key=lambda pair: _merit(pair[0]))
    if ranks.rank() > 0:
        return best
    if collection.is_import:  # imported traces have no gold answers to tune on
        in_scope = [trace.problem for trace in store.traces()]
        best = with_scope_gate(best, in_scope, store.model.id, training.engine, training.seed, store.folder / "answers")
    else:
        best = tune_on([validation_of(bundle, training, store) for bundle, store in trained], voting)
    return replace(best, training=best.training | {"layers_tried": list(layers)}) if layers else best
