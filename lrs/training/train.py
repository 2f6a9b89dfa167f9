"""From a trace store to a bundle: the recipes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lrs.about import __version__
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.network import Network, moved
from lrs.core.sae import SAE
from lrs.core.settings import Settings
from lrs.core.tensors import sae_checksum
from lrs.engines.hf.loading import choose_device
from lrs.engines.protocol import Sampling
from lrs.engines.session import Session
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
from lrs.training.score import FOCUS, ScoreStage, sampled_stores
from lrs.training.store import TraceStore
from lrs.training.vectors import difference_sae, vector_settings

PAPER_SETTINGS = Settings(step_size=1.0, steps=2, reward_threshold=0.9, confidence_threshold=0.72)
CLASSIFIER_STEP_SIZE = 0.05
OF_TRACES = ("model_files", "problems", "sampling", "engine", "dtype", "grader_code", "states_per_trace")


@dataclass
class Training:
    """Reads the user's other inputs at once, so that a mistake in them shows before any traces are made."""

    session: Session
    options: TrainOptions = field(default_factory=TrainOptions)
    seed: int = 0
    grader: Grader | None = None
    """by default, the one that graded the traces"""
    steered_traces: bool = True
    """answer the problems again with steering, which needs the grader"""

    def __post_init__(self) -> None:
        if self.options.recipe == "rounds":
            raise LRSError("`recipe` rounds samples as it learns, and cannot train on a store: use lrs fit")
        self.foreign: ForeignSAE | None = read_sae(str(self.options.sae)) if self.options.sae else None
        self.solutions: list[guide.Worked] = []
        if (source := self.options.solutions) is not None:
            problems = read_problems(source, need_answers=False)
            if unsolved := sum(not problem.solution for problem in problems):
                raise LRSError(f"`solutions`: {unsolved} of {len(problems)} rows have no text in a solution column")
            self.solutions = [guide.Worked(problem.text, problem.solution) for problem in problems]

    def check(self, model: ModelInfo, layer: int) -> None:
        if self.foreign:
            self.foreign.check(model, layer)

    def inputs(self, traces: manifest.Settings) -> dict[str, Any]:
        """All that decides the bundle. It may be published, so of a path this has only the last part."""
        sources = {name: source for name in ("sae", "solutions") if (source := getattr(self.options, name)) is not None}
        files = {name: Path(at).name if isinstance(at, str | Path) else "a list" for name, at in sources.items()}
        options = {name: value for name, value in vars(self.options).items() if name != "score_samples"}
        return {
            **(vars(self.options) if self.options.has_guide else options)
            | files
            | {"latents": self.options.latent_count},
            "sae_sha256": self.foreign and sae_checksum(self.foreign.sae),
            "solutions_sha256": digest(self.solutions) if self.solutions else None,
            "seed": self.seed,
            "traces": {name: traces[name] for name in OF_TRACES if name in traces},
        }

    def answers_again(self, has_answers: bool) -> bool:
        """Imported traces have no gold answers to grade against."""
        return self.options.has_guide and self.steered_traces and has_answers

    def stage_count(self, has_answers: bool) -> int:
        trains_sae = self.foreign is None and self.options.recipe != "difference"
        return trains_sae + self.options.has_guide + 2 * self.answers_again(has_answers) + 1

    def run(self, store: TraceStore) -> Bundle:
        with ranks.locked(store.folder):
            return self._bundle(store)

    def _bundle(self, store: TraceStore) -> Bundle:
        store.require_complete()
        self.check(store.model, store.layer)
        self.session.leave_server()
        model, self.device = replace(store.model, id=self.session.name), choose_device(self.session.options.device)
        grader, is_paper = self._grader_identity(store), self.options.recipe == "paper"
        is_vector = self.options.recipe == "difference"
        corpus = Corpus([store], choose_validation(store, self.options.validation_share, self.seed))
        answers_again = self.answers_again(store.has_answers)
        regrader = answers_again and (self.grader or remembered(store.grader, f"the traces in {store.folder}"))
        if self.options.has_guide or model != store.model:
            self._check_model(store)
        self.stages: dict[str, Any] = {}
        sae = difference_sae(corpus) if is_vector else self._sae(corpus, is_paper)
        if is_paper:
            network = Network(sae, self._train(PaperRewardStage, sae, corpus).served(), relative=False)
        elif self.options.has_guide:
            steering = self._guide(sae, store, corpus)
            if regrader:
                corpus = self._with_samples(steering, store, corpus, regrader)
            network = self._train(ScoreStage, steering.sae, corpus).joined_to(steering)
        else:
            network = Network(sae, self._train(TokenRewardStage, sae, corpus).served(), relative=not is_vector)

        network = moved(network, "cpu")
        scorer, figures = calibrate(network, corpus, FOCUS * self.options.has_guide)
        settings = PAPER_SETTINGS if is_paper else Settings(step_size=guide.STEP_SIZE)
        if is_vector:
            settings = vector_settings()
        elif not is_paper and not self.options.has_guide:
            settings = Settings(step_size=CLASSIFIER_STEP_SIZE, reward_threshold=figures["median_reward"])
        seen = [trace.problem for trace in store.traces()] + [solution.problem for solution in self.solutions]
        record = {"lrs_version": __version__, **self.inputs(store.settings), "grader": grader}
        record |= self.foreign.provenance() if self.foreign else {}
        record |= {"traces": record["traces"] | summary(store), "stages": self.stages, "settings": settings.to_dict()}
        return Bundle(
            model,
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
        given = self.grader.identity
        has_own_labels = not store.has_answers and store.grader == "auto"
        cannot_tell = store.version == 1 and store.grader not in BUILT_IN and given not in BUILT_IN
        if given != store.grader and not (has_own_labels or cannot_tell):
            raise LRSError(
                f"the traces in {store.folder} were graded by {store.grader!r}, and this grader is {given!r}: "
                "restore that one, or collect into another folder"
            )
        return given

    def _check_model(self, store: TraceStore) -> None:
        session = self.session
        if not session.info.has_shape_of(store.model):
            raise LRSError(f"{store.folder} holds states of {store.model}, which {session.name} is not")
        if store.settings.get("model_files", session.files) != session.files:
            raise LRSError(
                f"the weights, config or tokenizer of {session.name} are not those that made {store.folder}: "
                "name that model with `model`, or collect into another folder"
            )

    def _train(self, kind: type[Stage], *arguments: Any, model: Any = None) -> Any:
        torch.manual_seed(self.seed)
        stage = kind(*arguments)
        corpus = next(argument for argument in arguments if isinstance(argument, Corpus))
        trainer = Trainer.on(corpus, self.seed, self.device, corpus.stores[0].folder / "checkpoints", model)
        self.stages[stage.name] = trainer.train(stage)
        return stage

    def _sae(self, corpus: Corpus, is_paper: bool) -> SAE:
        if self.foreign:
            return fitted_to(corpus, self.foreign, self.options.latent_count, self.device)
        return self._train(SAEStage, corpus, self.options.latent_count, 3 if is_paper else 32, is_paper).sae()

    def _guide(self, sae: SAE, store: TraceStore, corpus: Corpus) -> Network:
        session, solutions = self.session, self.solutions or guide.own_solutions(corpus)
        model = [session.files, session.options.dtype, sae_checksum(sae)]
        stage = self._train(guide.GuideStage, session.local(), store, sae, corpus, solutions, self.options, model=model)
        return moved(stage.network(), "cpu")

    def _with_samples(self, steering: Network, store: TraceStore, corpus: Corpus, grader: Grader) -> Corpus:
        settings, sampling = store.settings, Sampling(**store.settings["sampling"])
        problems = [Problem(trace.problem, trace.answer) for trace in store.traces()][:: sampling.samples]
        options = CollectOptions(store.layer, settings["states_per_trace"], settings["shard_items"] * sampling.samples)
        bundle = Bundle(self.session.info, store.layer, steering, Settings(step_size=guide.STEP_SIZE, scope="all"))
        collection = Collection(self.session, problems, grader, options, sampling, store.prompt, bundle)
        return Corpus([store, *sampled_stores(collection, self.options.score_samples, store.folder)], corpus.held_out)
