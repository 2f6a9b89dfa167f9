"""What users can set in training. Each field's docstring is its flag's help."""

import math
from dataclasses import dataclass

from lrs.errors import LRSError

RECIPES = ("default", "rounds", "paper", "constant", "difference")


@dataclass(frozen=True)
class CollectOptions:
    layer: int | None = None
    """decoder layer, from 0; by default five eighths of the way up"""
    states_per_trace: int = 512
    """most hidden states kept of one trace; 0 keeps all"""
    shard_size: int = 256
    """most traces in a shard, which is the most work that a crash can lose"""

    def __post_init__(self) -> None:
        if self.states_per_trace < 0 or self.shard_size < 1:
            raise LRSError("states_per_trace must be at least 0, and shard_size at least 1")


@dataclass(frozen=True)
class VotingOptions:
    voting: str = "auto"
    """tune lrs solve for unsteered attempts (score), steered (steer), both or none; auto is both if steering helps"""
    voting_budget: float = 0.3
    """the tokens that lrs solve may spend, as a share of those of a majority vote of eight"""
    voting_problems: int = 300
    """most validation problems to choose them on; each takes nine attempts"""

    def __post_init__(self) -> None:
        if self.voting not in ("auto", "score", "steer", "both", "none") or self.voting_problems < 1:
            raise LRSError("voting must be auto, score, steer, both or none, and voting_problems at least 1")
        if not 0 < self.voting_budget < math.inf:
            raise LRSError("`voting_budget` must be finite and above 0")

    @property
    def stages(self) -> int:
        return self.voting != "none"

    def modes(self, default_mode: str) -> list[str]:
        wanted = {"auto": ("score", default_mode), "both": ("score", "steer")}.get(self.voting, (self.voting,))
        return [mode for mode in ("score", "steer") if mode in wanted]


@dataclass(frozen=True)
class RoundOptions:
    token_budget: int = 500_000
    """tokens to sample in all rounds"""
    learning_rate: float = 2e-4
    """of the rounds; lower it if their accuracy falls"""
    rollouts: int = 6
    """samples of each problem in a round"""
    rollout_temperature: float = 0.65
    """their temperature"""
    rollout_tokens: int | None = None
    """a longer sample counts as wrong; by default, as long as any answer"""
    brevity: str = "Show only the calculation, in one line."
    """before the rounds, steering learns the right answers that this instruction gets"""
    start: str | None = None
    """go on from this bundle, which rounds made"""
    steered_share: float = 1.0
    """share of tokens to steer: those whose gradient is longest"""

    def __post_init__(self) -> None:
        if self.token_budget < 0 or self.rollouts < 2 or (self.rollout_tokens is not None and self.rollout_tokens < 2):
            raise LRSError("`token_budget` must be at least 0, and `rollouts` and `rollout_tokens` at least 2")
        if not (0 < self.rollout_temperature < math.inf and 0 < self.learning_rate < math.inf):
            raise LRSError("`rollout_temperature` and `learning_rate` must be finite and above 0")
        if not 0 < self.steered_share <= 1:
            raise LRSError("`steered_share` must be above 0 and at most 1")


@dataclass(frozen=True)
class TrainOptions:
    recipe: str = "default"
    """default; rounds (from right and wrong alone); paper (as published); constant or difference (one vector)"""
    latents: int | None = None
    """SAE features that the reward model reads: 256 by default, 512 for rounds, 10 for the paper's recipe"""
    sae: str | None = None
    """use this SAE and train none: a SAELens or sparsify folder, RELEASE:ID, or a .pt file of Venhoff et al."""
    solutions: str | None = None
    """problems with a solution column to steer toward; by default, the model's own right traces"""
    guide_passes: int = 1
    """passes over the solutions; 0 steers with the classifier's gradient, and needs no model"""
    score_samples: int = 5
    """steered samples of each problem, from which the score learns which attempt is right"""
    validation_share: float = 0.2
    """share of the problems held out"""

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise LRSError(f"the recipe must be one of {', '.join(RECIPES)}; got {self.recipe!r}")
        if self.latents is not None and not 5 <= self.latents <= 512:
            raise LRSError(f"latents must be from 5 to 512; got {self.latents}")
        if self.recipe == "difference" and (self.sae or self.latents):
            raise LRSError("the difference recipe makes one vector: drop `sae` and `latents`")
        if not 0 < self.validation_share < 1 or self.guide_passes < 0:
            raise LRSError("validation_share must lie between 0 and 1, and guide_passes be at least 0")
        if self.score_samples < 1:
            raise LRSError("`score_samples` must be at least 1")
        if self.recipe == "rounds" and (self.solutions is not None or self.sae or self.guide_passes != 1):
            raise LRSError("`recipe` rounds takes no `solutions`, `sae` or `guide_passes`")
        if (self.solutions is not None or self.recipe == "constant") and not self.has_guide:
            raise LRSError("`solutions` and `recipe` constant need a guide: drop `recipe` or `guide_passes`")

    @staticmethod
    def usual_latents(recipe: str | None, sae: str | None) -> int:
        return 10 if recipe == "paper" and not sae else 512 if recipe == "rounds" else 256

    @property
    def latent_count(self) -> int:
        return self.latents or self.usual_latents(self.recipe, self.sae)

    @property
    def has_guide(self) -> bool:
        return self.recipe not in ("paper", "difference") and self.guide_passes > 0
