"""`lrs.rescore`: a new score for a bundle, whose steering stays as it is."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.trace import NO_SCORER
from lrs.engines.hf.loading import choose_device
from lrs.engines.protocol import Sampling
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.evaluation.arms import Runner
from lrs.jobs.inputs import BundleLike, Folder, columns, path_of, popped
from lrs.jobs.tuning.thresholds import with_thresholds
from lrs.jobs.tuning.tune import Trial, best_of
from lrs.tasks.formats import Source
from lrs.tasks.graders import grader_for
from lrs.tasks.grading import GraderLike
from lrs.tasks.problems import family_key, problem_key, read_problems, unseen
from lrs.training import ranks
from lrs.training.collect import Collection
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.destination import check_same_score, saved
from lrs.training.loop import Trainer
from lrs.training.options import CollectOptions, TrainOptions, VotingOptions
from lrs.training.reward import calibrate
from lrs.training.score import FOCUS, ScoreStage, sampled_stores
from lrs.training.train import OF_TRACES


def _check(bundle: Bundle) -> None:
    reward = bundle.network.reward
    if bundle.scorer == NO_SCORER or bundle.network.sae.latents == 1:
        raise LRSError(f"{bundle.name!r} is a plain vector, with no features to score by: use lrs fit")
    if reward.input_norm or [layer.activation for layer in reward.layers] != ["silu"]:
        raise LRSError(f"{bundle.name!r} has the paper's reward model, whose score is its steering too: use lrs fit")


def rescore(
    bundle: BundleLike,
    problems: Source,
    *,
    out: Folder | None = None,
    model: Model | None = None,
    grader: GraderLike | None = None,
    **options: Any,
) -> Bundle:
    """The bundle with a score and voting thresholds learned from these problems. With `out`, a rerun resumes.

    Further keywords are `tokenizer` and the other flags of `lrs rescore`, such as `max_tokens` and `score_samples`.
    """
    _check(bundle := load(bundle))
    recipe = TrainOptions(**popped(options, "score_samples", "validation_share"))
    voting, sampling = (
        VotingOptions(**popped(options, VotingOptions)),
        Sampling(**popped(options, "max_tokens", "seed")),
    )
    posed, judge, folder = read_problems(problems, **columns(options)), grader_for(bundle, grader), path_of(out)
    if ranks.count() > 1:
        raise LRSError("lrs rescore runs in one process: drop the launcher")
    with Session(model or bundle.model.id, **options) as session, ranks.locked(folder), ExitStack() as held:
        held.enter_context(torch.random.fork_rng([]))
        root = Path(f"{folder.resolve()}.traces" if folder else held.enter_context(tempfile.TemporaryDirectory()))
        session.leave_server()
        steering = bundle.with_settings(mode="steer", scope="all", stop_below=0)
        collection = Collection(session, posed, judge, CollectOptions(bundle.layer), sampling, bundle.prompt, steering)
        record = {"from": bundle.network.digest(), "samples": recipe.score_samples}
        record |= {"validation_share": recipe.validation_share}
        record |= {name: value for name, value in collection.settings().items() if name in OF_TRACES}
        record["sampling"] = {"max_tokens": sampling.max_tokens, "seed": sampling.seed}
        check_same_score(folder, record)
        reads_reward = 0 < bundle.settings.reward_threshold < 1
        with progress.stages(3 + reads_reward * (1 + (bundle.scope_gate is None)) + voting.stages):
            stores = sampled_stores(collection, recipe.score_samples, root)
            corpus = Corpus(stores[::-1], choose_validation(stores[0], recipe.validation_share, sampling.seed))
            scored = _scored(bundle, corpus, sampling.seed, choose_device(session.options.device), root)
            scored = replace(scored, training=bundle.training | {"score": record, "grader": judge.identity})
            runner = Runner(session, sampling, judge, root / "answers")
            held_out = [problem for problem in posed if family_key(problem.text) in corpus.held_out]
            if reads_reward:  # so the new score changes which tokens are steered, and the old verdict is void
                fresh = unseen(held_out, bundle.seen_problems, None, 0)[0]
                scored = best_of([Trial(scored, runner, fresh, [problem.text for problem in posed])], voting)
            else:
                scored = with_thresholds(scored, runner, held_out, voting)
        seen = scored.seen_problems | {problem_key(problem.text) for problem in posed}
        return saved(replace(scored, seen_problems=seen), folder)


def _scored(bundle: Bundle, corpus: Corpus, seed: int, device: torch.device, root: Path) -> Bundle:
    torch.manual_seed(seed)
    stage = ScoreStage(bundle.network.sae, corpus)
    Trainer.on(corpus, seed, device, root / "checkpoints").train(stage)
    network = stage.joined_to(bundle.network)
    scorer, figures = calibrate(network, corpus, FOCUS)
    changed = {"network": network, "scorer": scorer, "validation": bundle.validation | figures, "voting": {}}
    return replace(bundle.with_settings(stop_below=0), **changed, name="unsaved", folder=None)  # type: ignore[arg-type]
