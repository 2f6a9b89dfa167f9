"""From a trace store to a bundle: the recipes."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lrs import __version__
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.network import Network, moved
from lrs.core.sae import SAE
from lrs.core.settings import Settings
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import choose_device, load_model, load_tokenizer
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.tasks.grading import BUILT_IN
from lrs.tasks.problems import Problem, problem_key, read_problems
from lrs.training import guide, ranks
from lrs.training.collect import Collection, summary
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.foreign import ForeignSAE, read_sae
from lrs.training.loop import Stage, Trainer
from lrs.training.options import CollectOptions, TrainOptions
from lrs.training.reward import PaperRewardStage, TokenRewardStage, calibrate
from lrs.training.sae import SAEStage, fitted_to
from lrs.training.store import TraceStore

PAPER_SETTINGS = Settings(step_size=1.0, steps=2, reward_threshold=0.9, confidence_threshold=0.72)
CLASSIFIER_STEP_SIZE = 0.05


@dataclass
class Training:
    """Reads the user's other inputs at once, so that a mistake in them shows before any traces are made."""

    options: TrainOptions = field(default_factory=TrainOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    seed: int = 0
    grader: str | None = None
    """by default, the one that graded the traces"""

    def __post_init__(self) -> None:
        self.engine = replace(self.engine, device=ranks.device(self.engine.device))
        self.foreign: ForeignSAE | None = read_sae(self.options.sae) if self.options.sae else None
        self.solutions: list[guide.Solution] = []
        if source := self.options.solutions:
            problems = read_problems(source)
            if unsolved := sum(not problem.solution for problem in problems):
                raise LRSError(f"{source}: {unsolved} of {len(problems)} rows have no text in a solution column")
            self.solutions = [guide.Solution(problem.text, problem.solution) for problem in problems]

    def check(self, model: ModelInfo, layer: int) -> None:
        if self.foreign:
            self.foreign.check(model, layer)

    def held_out(self, store: TraceStore) -> Corpus:
        return Corpus([store], choose_validation(store, self.options.validation_share, self.seed))

    def run(self, store: TraceStore) -> Bundle:
        store.require_complete()
        self.check(store.model, store.layer)
        corpus, is_paper = self.held_out(store), self.options.recipe == "paper"
        job = [store.settings, sorted(corpus.held_out)]
        self.trainer = Trainer(self.seed, choose_device(self.engine.device), store.folder / "checkpoints", job)
        if self.options.has_guide:
            self.grader_for(store)
        self.stages: dict[str, Any] = {}
        sae = self._sae(corpus, is_paper)
        if is_paper:
            network = Network(sae, self._train(PaperRewardStage, sae, corpus).served(), relative=False)
        elif self.options.has_guide:
            steering = self._guide(sae, store, corpus)
            corpus = self._with_steered_traces(steering, store, corpus)
            network = guide.with_value(steering, self._train(TokenRewardStage, steering.sae, corpus).served())
        else:
            network = Network(sae, self._train(TokenRewardStage, sae, corpus).served())

        network = moved(network, "cpu")
        scorer, figures = calibrate(network, corpus)
        settings = PAPER_SETTINGS if is_paper else Settings(step_size=guide.STEP_SIZE)
        if not is_paper and not self.options.has_guide:
            settings = Settings(step_size=CLASSIFIER_STEP_SIZE, reward_threshold=figures["median_reward"])
        seen = [trace.problem for trace in store.traces()] + [solution.problem for solution in self.solutions]
        record = self._record(store, settings)
        return Bundle(
            store.model,
            store.layer,
            network,
            replace(settings, mode="score"),  # until tuning shows a gain
            scorer,
            store.prompt,
            record,
            figures,
            frozenset(map(problem_key, seen)),
        )

    def _record(self, store: TraceStore, settings: Settings) -> dict[str, Any]:
        # Only the last part of a path: a bundle may be published.
        files = {name: Path(path).name for name in ("sae", "solutions") if (path := getattr(self.options, name))}
        made = {name: store.settings[name] for name in ("problems", "sampling", "engine")}
        return {
            "lrs_version": __version__,
            **asdict(self.options) | files,
            "seed": self.seed,
            "traces": made | summary(store),
            "stages": self.stages,
            "settings": asdict(settings),
        }

    def _train(self, kind: type[Stage], *arguments: Any) -> Any:
        torch.manual_seed(self.seed)
        stage = kind(*arguments)
        self.stages[stage.name] = self.trainer.train(stage)
        return stage

    def _sae(self, corpus: Corpus, is_paper: bool) -> SAE:
        if self.foreign:
            return fitted_to(corpus, self.foreign, self.options.latents or 256, self.trainer.device)
        latents, top_k = (10, 3) if is_paper else (256, 32)
        return self._train(SAEStage, corpus, self.options.latents or latents, top_k, is_paper).sae()

    def _guide(self, sae: SAE, store: TraceStore, corpus: Corpus) -> Network:
        name = store.model.id
        engine = HFEngine(load_model(name, self.engine.device, self.engine.dtype), load_tokenizer(name))
        solutions = self.solutions or guide.own_solutions(corpus)
        stage = self._train(guide.GuideStage, engine, store, sae, corpus, solutions, self.options)
        return moved(stage.network(), "cpu")

    def _with_steered_traces(self, steering: Network, store: TraceStore, corpus: Corpus) -> Corpus:
        """Steering changes the text, and the reward model must rank that text too."""
        settings = store.settings
        if settings["sampling"] is None:  # imported traces have no gold answers to grade against
            return corpus
        traces = list(store.traces())[:: settings["sampling"]["samples"]]
        collection = Collection(
            store.model.id,
            [Problem(trace.problem, trace.answer) for trace in traces],
            CollectOptions(
                store.layer, settings["states_per_trace"], settings["shard_items"] * settings["sampling"]["samples"]
            ),
            Sampling(**settings["sampling"]),
            store.prompt,
            self.engine.for_steering(),
            self.grader_for(store),
            Bundle(store.model, store.layer, steering, Settings(step_size=guide.STEP_SIZE, scope="all")),
        )
        return Corpus([store, collection.run(store.folder / f"steered-{steering.digest()[:16]}")], corpus.held_out)

    def grader_for(self, store: TraceStore) -> str:
        """A store's file may come from anywhere, so it is never what names code to run."""
        if self.grader is None and store.settings["grader"] not in BUILT_IN:
            raise LRSError(f"these traces were graded by {store.settings['grader']!r}: name it again with --grader")
        return self.grader or store.settings["grader"]
