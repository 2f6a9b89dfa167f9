"""`lrs fit`: collect, train and tune, on one layer or the best of several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lrs.core.bundle import Bundle
from lrs.engines.protocol import Sampling
from lrs.evaluation.arms import Runner
from lrs.evaluation.tune import tune
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.training import ranks
from lrs.training.collect import Collection
from lrs.training.store import TraceStore
from lrs.training.train import Training


def tuned(bundle: Bundle, training: Training, store: TraceStore, rivals: int = 1) -> Bundle:
    """Tune on the store's validation problems. Imported traces have no gold answers, and stay untuned."""
    sampling = store.settings["sampling"]
    if sampling is None or ranks.rank() > 0:
        return bundle
    problems = [Problem(trace.problem, trace.answer) for trace in training.held_out(store).traces(validation=True)]
    runner = Runner(
        store.model.id,
        training.engine.for_steering(),
        replace(Sampling(**sampling), samples=1),
        Grader(training.grader_for(store)),
        store.folder / "answers",
    )
    return tune(bundle, runner, problems, rivals)


def fit(collection: Collection, training: Training, traces: Path, layers: Sequence[int] = ()) -> Bundle:
    """With several `layers`, each gets a store of its own under `traces`, and the best on validation wins."""
    if not layers and collection.options.layer is None and training.foreign:
        collection = replace(collection, options=replace(collection.options, layer=training.foreign.layer))
    jobs = {
        traces / f"layer-{layer}": replace(collection, options=replace(collection.options, layer=layer))
        for layer in layers
    } or {traces: collection}
    for job in jobs.values():
        training.check(job.info, job.recording.layer)
    bundles = []
    for folder, job in jobs.items():
        store = job.run(folder)
        job.release()
        bundles.append(tuned(training.run(store), training, store, len(jobs)))
    best = max(bundles, key=lambda bundle: (bundle.steering.get("gain", 0), bundle.validation["auroc"] or 0))
    return replace(best, training=best.training | {"layers_tried": list(layers)}) if layers else best
