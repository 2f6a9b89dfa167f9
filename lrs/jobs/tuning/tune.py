"""`lrs.tune`: a bundle's scope gate, steering settings and voting thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.trace import NO_SCORER
from lrs.engines.protocol import Sampling
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.evaluation.arms import Runner
from lrs.jobs.inputs import BundleLike, Folder, columns, path_of, popped
from lrs.jobs.tuning.halving import choose_settings
from lrs.jobs.tuning.thresholds import with_thresholds
from lrs.locks import locked
from lrs.tasks.formats import Source
from lrs.tasks.graders import grader_for
from lrs.tasks.grading import GraderLike
from lrs.tasks.problems import Problem, read_problems, unseen
from lrs.training import manifest
from lrs.training.collect import summary
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.destination import check_same_network, saved
from lrs.training.options import VotingOptions
from lrs.training.scope.gate import with_scope_gate
from lrs.training.store import TraceStore


class Trial(NamedTuple):
    bundle: Bundle
    runner: Runner
    validation: Sequence[Problem]
    in_scope: Sequence[str]
    """every problem that is known, for a bundle that still needs its scope gate"""

    def gated(self) -> Bundle:
        if self.bundle.scope_gate:
            return self.bundle
        runner = self.runner
        return with_scope_gate(self.bundle, self.in_scope, runner.session, runner.sampling.seed, runner.folder)


def trial_on(store: TraceStore, bundle: Bundle, runner: Runner) -> Trial:
    """On the problems that were held out when the bundle was trained on this store."""
    store.require_complete()
    made, here = bundle.training, store.settings | summary(store)
    if not (store.has_answers and made.keys() >= {"seed", "validation_share"} and "problems" in made.get("traces", ())):
        raise LRSError(f"{store.folder} does not hold this bundle's problems with their answers: pass `problems`")
    if change := next(manifest.differences(made["traces"], here), None):
        raise LRSError(f"this bundle was not trained on {store.folder} ({change}): pass its own store, or `problems`")
    corpus = Corpus([store], choose_validation(store, made["validation_share"], made["seed"]))
    problems = [Problem(trace.problem, trace.answer) for trace in corpus.traces(validation=True)]
    runner.session.leave_server()
    every = [trace.problem for trace in store.traces()]
    return Trial(bundle, replace(runner, folder=store.folder / "answers"), problems, every)


def merit(bundle: Bundle) -> tuple[bool, float, float]:
    return bundle.settings.mode == "steer", bundle.steering.get("gain", 0), bundle.validation.get("auroc") or 0


def best_of(trials: Sequence[Trial], voting: VotingOptions) -> Bundle:
    """Tune each bundle's steering, behind its scope gate. The best then gets its voting thresholds."""
    tuned = []
    for trial in trials:
        before, result = trial.bundle, choose_settings(trial.gated(), trial.runner, trial.validation, len(trials))
        is_guess = "grader" not in before.training and trial.runner.grader.name == "auto"
        if is_guess and before.steering.get("base_accuracy") and not result.steering["base_accuracy"]:
            raise LRSError("no answer was right, and this bundle does not say how it was graded: name its `grader`")
        tuned.append(trial._replace(bundle=result))
    best, runner, problems, _ = max(tuned, key=lambda trial: merit(trial.bundle))
    best = replace(best, training=best.training | {"grader": runner.grader.identity})
    return with_thresholds(best, runner, problems, voting)


def tune(
    bundle: BundleLike,
    problems: Source | None = None,
    *,
    traces: Folder | None = None,
    out: Folder | None = None,
    new_scope: bool = False,
    model: Model | None = None,
    grader: GraderLike | None = None,
    **options: Any,
) -> Bundle:
    """The tuned bundle. It is written to `out`, or else to the folder that `bundle` names, if it names one.

    Further keywords are `tokenizer` and the other flags of `lrs tune`, such as `max_tokens`, `voting` and `engine`.
    """
    named, decoding, votes = columns(options), popped(options, Sampling), popped(options, VotingOptions)
    if (problems is None) == (traces is None):
        raise LRSError("give either `problems` or `traces`")
    if traces and named:
        raise LRSError("`problem_column` and `answer_column` are for `problems`; a store has no columns")
    own = None if isinstance(bundle, Bundle) else Path(bundle).expanduser()
    folder, voting = path_of(out) or (own if own and own.is_dir() else None), VotingOptions(**votes)
    if not progress.is_first_process():
        return load(bundle)
    with locked(folder), locked(stored := path_of(traces)):
        check_same_network(folder, bundle := load(bundle))
        voting = replace(voting, voting="none") if bundle.scorer == NO_SCORER else voting
        bundle = replace(bundle, scope_gate=None, signature=None) if new_scope else bundle
        with Session(model or bundle.model.id, **options) as session:
            if stored:  # its problems are answered as its traces were made, but for the options that are given
                store = TraceStore(stored)
                sampling = Sampling(**(store.settings["sampling"] or {}) | {"samples": 1} | decoding)
                trial = trial_on(store, bundle, Runner(session, sampling, grader_for(bundle, grader, store.grader)))
            else:
                assert problems is not None
                runner = Runner(session, Sampling(**decoding), grader_for(bundle, grader))
                every = read_problems(problems, **named)
                trial = Trial(bundle, runner, unseen(every, bundle.seen_problems, None, 0)[0], [p.text for p in every])
            with progress.stages((bundle.scope_gate is None) + 1 + voting.stages):
                return saved(best_of([trial], voting), folder)
