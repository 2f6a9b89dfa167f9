"""`lrs fit`: collect, train and tune, on one layer or the best of several."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from lrs.core.bundle import Bundle
from lrs.engines.respondent import Respondent
from lrs.errors import LRSError
from lrs.evaluation.arms import Runner
from lrs.jobs.tuning.halving import tune
from lrs.jobs.tuning.thresholds import choose_thresholds
from lrs.tasks.problems import Problem
from lrs.training import manifest, ranks
from lrs.training.collect import Collection, summary
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.destination import check_same_job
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


def validation_of(bundle: Bundle, store: TraceStore, runner: Runner) -> Trial:
    """The problems that were held out when the bundle was trained on this store."""
    store.require_complete()
    made, here = bundle.training, store.settings | summary(store)
    is_own = "seed" in made and "validation_share" in made and "problems" in made.get("traces", ())
    if store.settings["sampling"] is None or not is_own:
        raise LRSError(f"{store.folder} does not hold this bundle's problems with their answers: pass --problems")
    if change := next(manifest.differences(made["traces"], here), None):
        raise LRSError(f"this bundle was not trained on {store.folder} ({change}): pass its own store, or --problems")
    corpus = Corpus([store], choose_validation(store, made["validation_share"], made["seed"]))
    problems = [Problem(trace.problem, trace.answer) for trace in corpus.traces(validation=True)]
    runner = replace(runner, engine=runner.engine.for_steering(), folder=store.folder / "answers")
    return Trial(bundle, runner, problems, [trace.problem for trace in store.traces()])


def _merit(bundle: Bundle) -> tuple[bool, float, float]:
    return bundle.settings.mode == "steer", bundle.steering.get("gain", 0), bundle.validation.get("auroc") or 0


def tune_on(trials: Sequence[Trial], voting: VotingOptions) -> Bundle:
    """Tune each bundle's steering, behind its scope gate. The best then gets its voting thresholds."""
    tuned = []
    for bundle, runner, problems, in_scope in trials:
        if bundle.scope_gate is None:
            bundle = with_scope_gate(bundle, in_scope, runner.model, runner.engine, runner.sampling.seed, runner.folder)
        result = tune(bundle, runner, problems, len(trials))
        is_guess = "grader" not in bundle.training and runner.grader.name == "auto"
        if is_guess and bundle.steering.get("base_accuracy") and not result.steering["base_accuracy"]:
            raise LRSError("no answer was right, and this bundle does not say how it was graded: name its --grader")
        tuned.append((result, runner, problems))
    best, runner, problems = max(tuned, key=lambda trial: _merit(trial[0]))
    sampling, distinct, thresholds = runner.sampling, list(dict.fromkeys(problems)), {}
    random.Random(sampling.seed).shuffle(distinct)
    options = {"max_tokens": sampling.max_tokens, "seed": sampling.seed, "out": runner.folder, **asdict(runner.engine)}
    for mode in voting.modes:
        with Respondent(best, runner.model, steer=mode == "steer", **options) as respondent:
            thresholds[mode] = choose_thresholds(respondent, distinct[: voting.voting_problems], runner.grader)
    return replace(best, voting=best.voting | thresholds, training=best.training | {"grader": runner.grader.identity})


def fit(
    collection: Collection,
    training: Training,
    traces: Path,
    out: Path,
    voting: VotingOptions,
    layers: Sequence[int] = (),
) -> Bundle:
    """With several `layers`, each gets a store of its own under `traces`, and the best on validation wins.

    The bundle is meant for `out`, which must not hold one that was made in another way.
    """
    if layers and collection.options.layer is not None:
        raise LRSError("give either --layer or --layers")
    if not layers and collection.options.layer is None and training.foreign:
        collection = replace(collection, options=replace(collection.options, layer=training.foreign.layer))
    jobs = {
        traces / f"layer-{layer}": replace(collection, options=replace(collection.options, layer=layer))
        for layer in layers
    } or {traces: collection}
    for job in jobs.values():
        training.check(job.info, job.recording.layer)
    settings = collection.settings()
    check_same_job(out, training.inputs(settings), settings, [job.recording.layer for job in jobs.values()])
    with ExitStack() as locks:
        for folder in (traces, *jobs):
            locks.enter_context(ranks.locked(folder))
        trained = []
        for folder, job in jobs.items():
            store = job.run(folder)
            job.release()
            trained.append((training.run(store), store))
        best = _finished(trained, collection, voting)
    return replace(best, training=best.training | {"layers_tried": list(dict.fromkeys(layers))}) if layers else best


def _finished(trained: Sequence[tuple[Bundle, TraceStore]], collection: Collection, voting: VotingOptions) -> Bundle:
    best, store = max(trained, key=lambda pair: _merit(pair[0]))
    if ranks.rank() > 0:
        return best
    runner = Runner(collection.model, collection.engine, replace(collection.sampling, samples=1), collection.grade)
    if collection.is_import:  # imported traces have no gold answers to tune on
        in_scope = [trace.problem for trace in store.traces()]
        return with_scope_gate(
            best, in_scope, runner.model, runner.engine, runner.sampling.seed, store.folder / "answers"
        )
    return tune_on([validation_of(bundle, store, runner) for bundle, store in trained], voting)
