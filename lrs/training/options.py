"""What users can set in training. Each field's docstring is its flag's help."""

from dataclasses import dataclass

from lrs.errors import LRSError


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
    voting: str = "score"
    """choose the thresholds of lrs solve for unsteered attempts (score), steered ones (steer), both, or none"""
    voting_problems: int = 300
    """most validation problems to choose them on; each takes nine attempts"""

    def __post_init__(self) -> None:
        if self.voting not in ("score", "steer", "both", "none") or self.voting_problems < 1:
            raise LRSError("voting must be score, steer, both or none, and voting_problems at least 1")

    @property
    def modes(self) -> list[str]:
        return [mode for mode in ("score", "steer") if self.voting in (mode, "both")]


@dataclass(frozen=True)
class TrainOptions:
    recipe: str = "default"
    """default; paper (the published method); or constant (one vector, as a baseline)"""
    latents: int | None = None
    """SAE features that the reward model reads: 256 by default, 10 for the paper's recipe"""
    sae: str | None = None
    """use this SAE and train none: a SAELens or sparsify folder, RELEASE:ID, or a .pt file of Venhoff et al."""
    solutions: str | None = None
    """problems with a solution column to steer toward; by default, the model's own right traces"""
    guide_passes: int = 1
    """passes over the solutions; 0 steers with the classifier's gradient, and needs no model"""
    validation_share: float = 0.2
    """share of the problems held out"""

    def __post_init__(self) -> None:
        if self.recipe not in ("default", "paper", "constant"):
            raise LRSError(f"the recipe must be default, paper or constant; got {self.recipe!r}")
        if self.latents is not None and not 5 <= self.latents <= 512:
            raise LRSError(f"latents must be from 5 to 512; got {self.latents}")
        if not 0 < self.validation_share < 1 or self.guide_passes < 0:
            raise LRSError("validation_share must lie between 0 and 1, and guide_passes be at least 0")
        if (self.solutions is not None or self.recipe == "constant") and not self.has_guide:
            raise LRSError(
                "`solutions` and `recipe` constant need a guide, which `recipe` paper and `guide_passes` 0 skip"
            )

    @staticmethod
    def usual_latents(recipe: str | None, sae: str | None) -> int:
        return 10 if recipe == "paper" and not sae else 256

    @property
    def latent_count(self) -> int:
        return self.latents or self.usual_latents(self.recipe, self.sae)

    @property
    def has_guide(self) -> bool:
        return self.recipe != "paper" and self.guide_passes > 0
