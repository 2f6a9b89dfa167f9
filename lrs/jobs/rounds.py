"""`lrs.fit` with the recipe `rounds`, which learns as it samples and so collects no traces to train on."""

import json
import random
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from lrs import progress
from lrs.about import __version__
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load, save
from lrs.engines.hf.signature import check_bundle
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.evaluation.arms import Runner
from lrs.files import digest, write_file
from lrs.jobs.sample import check_sample
from lrs.jobs.tuning.tune import Trial, best_of
from lrs.tasks.problems import Problem, family_key, problem_key
from lrs.training import ranks
from lrs.training.collect import Collection
from lrs.training.corpus import Corpus
from lrs.training.destination import check_same_job
from lrs.training.options import RoundOptions, TrainOptions, VotingOptions
from lrs.training.reward import calibrate
from lrs.training.rounds.run import STEERING, Point, Rounds
from lrs.training.rounds.token_gate import gated
from lrs.training.rounds.warm_start import WarmStart
from lrs.training.train import OF_TRACES

TRAINED = replace(STEERING, scope="auto")


def split(problems: Sequence[Problem], share: float) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems. A family's side depends on nothing else, so it keeps it in a later run."""
    sides: tuple[list[Problem], list[Problem]] = [], []
    for problem in problems:
        sides[random.Random(family_key(problem.text)).random() < share].append(problem)
    if not all(sides):
        raise LRSError(f"{len(problems)} problems are too few to hold {share:.0%} out for validation: add more")
    return sides


@dataclass
class RoundsJob:
    """Refuses what it cannot do at once, before the model is loaded."""

    collection: Collection
    recipe: TrainOptions
    options: RoundOptions

    def __post_init__(self) -> None:
        if self.collection.is_import:
            raise LRSError("`recipe` rounds grades its own samples, so it needs `problems` and not `labelled`")
        if self.collection.session.options.kind != "hf" or ranks.count() > 1:
            raise LRSError("`recipe` rounds runs in one process, on Transformers: drop `engine`, or the launcher")
        self.start = load(self.options.start) if self.options.start else None
        if self.start:
            self._check_start(self.start)
        self.problems = cast(Sequence[Problem], self.collection.items)
        self.training, self.held_out = split(self.problems, self.recipe.validation_share)

    def _check_start(self, start: Bundle) -> None:
        if start.training.get("recipe") != "rounds":
            raise LRSError(f"`start` must be a bundle that `recipe` rounds made, and {start.name!r} is not")
        start.check_model(self.collection.session.info)
        for name, old, new in (
            ("layer", start.layer, self.collection.recording.layer),
            ("latents", start.network.sae.latents, self.recipe.latent_count),
            ("validation_share", start.training["validation_share"], self.recipe.validation_share),
            *((name, old, getattr(self.collection.prompt, name)) for name, old in asdict(start.prompt).items()),
        ):
            if old != new:
                raise LRSError(f"{start.name!r} was made with `{name}` {old!r}, and this run has {new!r}: match it")

    def inputs(self) -> dict[str, Any]:
        """All that decides the bundle."""
        settings, recipe = self.collection.settings(), self.recipe
        return {
            **{"recipe": recipe.recipe, "latents": recipe.latent_count, "validation_share": recipe.validation_share},
            **vars(self.options) | {"start": self.start and self.start.network.digest()},
            "seed": self.collection.sampling.seed,
            "traces": {name: settings[name] for name in OF_TRACES},
        }

    def run(self, root: Path, out: Path | None, voting: VotingOptions, sample_size: int) -> Bundle:
        """Keeps its work under `root`. The bundle is meant for `out`, which must not hold one made in another way."""
        collection, layer = self.collection, self.collection.recording.layer
        if out:
            check_same_job(out, self.inputs(), collection.settings(), [layer])
        folder = root / f"rounds-{digest([__version__, self.inputs(), layer, asdict(collection.prompt)])}"
        looks_first = sample_size > 0 and not folder.exists()
        with ranks.locked(root), progress.stages(looks_first + (self.start is None) + 5 + voting.stages):
            if looks_first:
                check_sample(collection, sample_size)
            return self._bundle(folder, voting)

    def _bundle(self, folder: Path, voting: VotingOptions) -> Bundle:
        collection, options = self.collection, self.options
        session, seed = collection.session, collection.sampling.seed
        sampling = Sampling(self._rollout_tokens, options.rollout_temperature, samples=options.rollouts, seed=seed)
        start = self._start(folder / "start")

        progress.stage(f"learning from {options.token_budget:,} sampled tokens")
        limits = options.token_budget, options.learning_rate
        rounds = Rounds(session.local(), start, self.training, collection.grader, sampling, *limits)
        network, curve = rounds.run(folder / "checkpoint.pt", _show)
        write_file(folder.parent / "curve.json", json.dumps(curve, indent=2).encode())

        bundle = self._measured(replace(start, network=network), folder)
        record = {"lrs_version": __version__, **self.inputs(), "rounds": len(curve), "settings": asdict(TRAINED)}
        seen = start.seen_problems | {problem_key(problem.text) for problem in self.problems}
        bundle = replace(bundle, settings=replace(TRAINED, mode="score"), training=record, seen_problems=seen)
        runner = Runner(session, replace(collection.sampling, samples=1), collection.grader, folder / "answers")
        return best_of([Trial(bundle, runner, self.held_out, [problem.text for problem in self.problems])], voting)

    @property
    def _rollout_tokens(self) -> int:
        return self.options.rollout_tokens or self.collection.sampling.max_tokens

    def _start(self, kept: Path) -> Bundle:
        """With no settings, score or scope gate of its own, which were chosen for the network as it was."""
        collection, layer = self.collection, self.collection.recording.layer
        if self.start:
            check_bundle(collection.session.local().model, self.start)
            network, seen = replace(self.start.network, least_gradient=0.0), self.start.seen_problems
            return Bundle(
                collection.session.info, layer, network, STEERING, prompt=self.start.prompt, seen_problems=seen
            )
        progress.stage("learning to be brief")
        try:
            network = load(kept).network
        except LRSError:  # not made yet, or damaged
            torch.manual_seed(collection.sampling.seed)
            warm = WarmStart(collection.session.local(), layer, collection.prompt, collection.grader)
            network = warm.network(self.training, self.options.brevity, self._rollout_tokens, self.recipe.latent_count)
            shutil.rmtree(kept, ignore_errors=True)
            save(Bundle(collection.session.info, layer, network), kept)
        return Bundle(collection.session.info, layer, network, STEERING, prompt=collection.prompt)

    def _measured(self, bundle: Bundle, folder: Path) -> Bundle:
        """With its token gate and its score, from stock and steered answers to the held-out problems."""
        stock = replace(self.collection, items=self.held_out)
        stores = [stock.run(folder / "stock"), replace(stock, bundle=bundle).run(folder / "steered")]
        families = frozenset(family_key(problem.text) for problem in self.held_out)
        steered = (example.states for example in Corpus(stores[1:], families).examples(validation=True))
        network = gated(bundle.network, steered, self.options.steered_share)
        scorer, figures = calibrate(network, Corpus(stores, families))
        return replace(bundle, network=network, scorer=scorer, validation=figures)


def _show(point: Point) -> None:
    area = point["auroc_within_problem"]
    progress.say(
        f"round {point['round']}: {point['tokens']:,} tokens so far, {point['accuracy']:.0%} right, "
        f"{point['length']:.0f} tokens an answer" + ("" if area is None else f", AUROC within a problem {area:.2f}")
    )
