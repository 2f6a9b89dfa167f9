"""From a trace store to a bundle: the recipes."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lrs.about import __version__
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.network import Network, moved
from lrs.core.sae import SAE
from lrs.core.settings import Settings
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import choose_device, load_info, load_model, load_tokenizer
from lrs.engines.identity import model_identity
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.files import digest
from lrs.tasks.graders import remembered
from lrs.tasks.grading import BUILT_IN, Grader
from lrs.tasks.problems import Problem, problem_key, read_problems
from lrs.training import guide, manifest, ranks
from lrs.training.collect import Collection, summary
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.foreign import ForeignSAE, read_sae
from lrs.training.loop import Stage, Trainer
from lrs.training.options import CollectOptions, TrainOptions
from lrs.training.reward import PaperRewardStage, TokenRewardStage, calibrate
from lrs.training.sae import SAEStage, fitted_to
from lrs.training.store import TraceStore
from lrs.training.tensors import sae_checksum

PAPER_SETTINGS = Settings(step_size=1.0, steps=2, reward_threshold=0.9, confidence_threshold=0.72)
CLASSIFIER_STEP_SIZE = 0.05
OF_TRACES = ("model_files", "problems", "sampling", "engine", "dtype", "grader_code", "states_per_trace")


@dataclass
class Training:
    """Reads the user's other inputs at once, so that a mistake in them shows before any traces are made."""

    options: TrainOptions = field(default_factory=TrainOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    seed: int = 0
    grader: str | None = None
    """by default, the one that graded the traces"""
    model: str | None = None
    """where the traces' model is now, if it has moved"""
    steered_traces: bool = True
    """answer the problems again with steering, which needs the grader"""

    def __post_init__(self) -> None:
        self.engine = replace(self.engine, device=ranks.device(self.engine.device))
        self.foreign: ForeignSAE | None = read_sae(self.options.sae) if self.options.sae else None
        self.solutions: list[guide.Solution] = []
        if source := self.options.solutions:
            problems = read_problems(source, need_answers=False)
            if unsolved := sum(not problem.solution for problem in problems):
                raise LRSError(f"{source}: {unsolved} of {len(problems)} rows have no text in a solution column")
            self.solutions = [guide.Solution(problem.text, problem.solution) for problem in problems]

    def check(self, model: ModelInfo, layer: int) -> None:
        if self.foreign:
            self.foreign.check(model, layer)

    def inputs(self, traces: manifest.Settings) -> dict[str, Any]:
        """All that decides the bundle. It may be published, so of a path this has only the last part."""
        files = {name: Path(path).name for name in ("sae", "solutions") if (path := getattr(self.options, name))}
        return {
            **asdict(self.options) | files | {"latents": self.options.latent_count},
            "sae_sha256": self.foreign and sae_checksum(self.foreign.sae),
            "solutions_sha256": digest(self.solutions) if self.solutions else None,
            "seed": self.seed,
            "traces": {name: traces[name] for name in OF_TRACES if name in traces},
        }

    def run(self, store: TraceStore) -> Bundle:
        with ranks.locked(store.folder):
            return self._bundle(store)

    def _bundle(self, store: TraceStore) -> Bundle:
        store.require_complete()
        self.check(store.model, store.layer)
        self._model, self.device = self.model or store.model.id, choose_device(self.engine.device)
        grader, is_paper = self._grader_identity(store), self.options.recipe == "paper"
        corpus = Corpus([store], choose_validation(store, self.options.validation_share, self.seed))
        # Imported traces have no gold answers to grade against.
        answers_again = self.options.has_guide and self.steered_traces and store.settings["sampling"] is not None
        if answers_again and self.grader is None:
            remembered(store.grader, f"the traces in {store.folder}")
        files = self._model_files(store) if self.options.has_guide or self.model else None
        self.stages: dict[str, Any] = {}
        sae = self._sae(corpus, is_paper)
        if is_paper:
            network = Network(sae, self._train(PaperRewardStage, sae, corpus).served(), relative=False)
        elif self.options.has_guide:
            steering = self._guide(sae, store, corpus, files)
            if answers_again:
                corpus = self._with_steered_traces(steering, store, corpus, self.grader or grader)
            network = guide.with_value(steering, self._train(TokenRewardStage, steering.sae, corpus).served())
        else:
            network = Network(sae, self._train(TokenRewardStage, sae, corpus).served())

        network = moved(network, "cpu")
        scorer, figures = calibrate(network, corpus)
        settings = PAPER_SETTINGS if is_paper else Settings(step_size=guide.STEP_SIZE)
        if not is_paper and not self.options.has_guide:
            settings = Settings(step_size=CLASSIFIER_STEP_SIZE, reward_threshold=figures["median_reward"])
        seen = [trace.problem for trace in store.traces()] + [solution.problem for solution in self.solutions]
        record = {"lrs_version": __version__, **self.inputs(store.settings), "grader": grader}
        record |= {"traces": record["traces"] | summary(store), "stages": self.stages, "settings": asdict(settings)}
        return Bundle(
            replace(store.model, id=self._model),
            store.layer,
            network,
            replace(settings, mode="score"),  # until tuning shows a gain
            scorer,
            store.prompt,
            record,
            figures,
            frozenset(map(problem_key, seen)),
            signature=store.signature(),
        )

    def _grader_identity(self, store: TraceStore) -> str:
        """Labels from two graders must not be mixed."""
        if self.grader is None:
            return store.grader
        given = Grader(self.grader).identity
        has_own_labels = store.settings["sampling"] is None and store.grader == "auto"
        cannot_tell = store.version == 1 and store.grader not in BUILT_IN and given not in BUILT_IN
        if given != store.grader and not (has_own_labels or cannot_tell):
            raise LRSError(
                f"the traces in {store.folder} were graded by {store.grader!r}, and this grader is {given!r}: "
                "restore that one, or collect into another folder"
            )
        return given

    def _model_files(self, store: TraceStore) -> str:
        if not load_info(self._model).has_shape_of(store.model):
            raise LRSError(f"{store.folder} holds states of {store.model}, which {self._model} is not")
        files = model_identity(self._model)
        if store.settings.get("model_files", files) != files:
            raise LRSError(
                f"the weights, config or tokenizer of {self._model} are not those that made {store.folder}: "
                "name that model with --model, or collect into another folder"
            )
        return files

    def _train(self, kind: type[Stage], *arguments: Any, model: Any = None) -> Any:
        torch.manual_seed(self.seed)
        stage = kind(*arguments)
        corpus = next(argument for argument in arguments if isinstance(argument, Corpus))
        job = [[store.digest() for store in corpus.stores], sorted(corpus.held_out), model]
        trainer = Trainer(self.seed, self.device, corpus.stores[0].folder / "checkpoints", job)
        self.stages[stage.name] = trainer.train(stage)
        return stage

    def _sae(self, corpus: Corpus, is_paper: bool) -> SAE:
        if self.foreign:
            return fitted_to(corpus, self.foreign, self.options.latent_count, self.device)
        return self._train(SAEStage, corpus, self.options.latent_count, 3 if is_paper else 32, is_paper).sae()

    def _guide(self, sae: SAE, store: TraceStore, corpus: Corpus, files: str | None) -> Network:
        engine = HFEngine(load_model(self._model, self.engine.device, self.engine.dtype), load_tokenizer(self._model))
        arguments = engine, store, sae, corpus, self.solutions or guide.own_solutions(corpus), self.options
        stage = self._train(guide.GuideStage, *arguments, model=[files, self.engine.dtype, sae_checksum(sae)])
        return moved(stage.network(), "cpu")

    def _with_steered_traces(self, steering: Network, store: TraceStore, corpus: Corpus, grader: str) -> Corpus:
        """Steering changes the text, and the reward model must rank that text too."""
        settings, model = store.settings, replace(store.model, id=self._model)
        traces = list(store.traces())[:: settings["sampling"]["samples"]]
        collection = Collection(
            self._model,
            [Problem(trace.problem, trace.answer) for trace in traces],
            CollectOptions(
                store.layer, settings["states_per_trace"], settings["shard_items"] * settings["sampling"]["samples"]
            ),
            Sampling(**settings["sampling"]),
            store.prompt,
            self.engine.for_steering(),
            grader,
            Bundle(model, store.layer, steering, Settings(step_size=guide.STEP_SIZE, scope="all")),
        )
        return Corpus([store, collection.run(store.folder / f"steered-{steering.digest()[:16]}")], corpus.held_out)
