"""What a user can set per request, and its limits."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from lrs.core.pushes import read_pushes, spelled
from lrs.core.trace import NO_SCORER, Scorer
from lrs.errors import LRSError

MODES = ("off", "score", "steer")
CHOICES = {"mode": MODES, "scope": ("auto", "all")}
LIMITS = {
    "step_size": (Real, 0, 4),
    "steps": (Integral, 1, 8),
    "reward_threshold": (Real, 0, 1),
    "confidence_threshold": (Real, 0, 1),
    "stop_below": (Real, 0, 1),
}


def check_setting(name: str, value: Any, label: str) -> None:
    """Refuse a bad value, calling the setting `label` as the user did."""
    if name == "features":
        read_pushes(value, label)
        return
    if name in CHOICES:
        if not isinstance(value, str) or value not in CHOICES[name]:
            raise LRSError(f"{label} must be one of {', '.join(CHOICES[name])}; got {value!r:.60}")
        return
    kind, low, high = LIMITS[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a finite number"
        raise LRSError(f"{label} must be {noun} from {low} to {high}; got {value!r:.60}")


@dataclass(frozen=True)
class Settings:
    """How one sequence is steered. A token is steered if it is under either threshold."""

    mode: str = "steer"
    """steer, score (rewards only; the text is stock) or off"""
    step_size: float = 0.05
    """length of each gradient step in latent space"""
    steps: int = 1
    """gradient steps per steered token"""
    reward_threshold: float = 1.0
    """steer tokens whose reward is lower; 1 steers every token"""
    confidence_threshold: float = 0.0
    """steer tokens that were sampled with a lower top probability"""
    stop_below: float = 0.0
    """end a sequence once its score so far is lower; 0 never does"""
    scope: str = "auto"
    """auto leaves alone any request that is unlike the bundle's own problems; all skips that check"""
    features: str = ""
    """push or suppress SAE features on the steered tokens, as ID:STRENGTH pairs such as 17:2,40:-1"""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_setting(field.name, getattr(self, field.name), field.name)
        object.__setattr__(self, "features", spelled(self.pushes))
        if self.stop_below and self.mode == "off":
            raise LRSError("stop_below needs scores, which mode off does not give: use mode score")

    @property
    def pushes(self) -> dict[int, float]:
        return read_pushes(self.features) if self.features else {}

    def to_dict(self) -> dict[str, Any]:
        """Without `features` if there are none, so that a release which lacks that setting can read it."""
        return {name: value for name, value in asdict(self).items() if value != ""}

    def check_against(self, known: Collection[int], scorer: Scorer, prefix: str = "") -> None:
        """`known` are a bundle's feature ids."""
        if self.stop_below and scorer == NO_SCORER:
            raise LRSError(f"{prefix}stop_below needs scores, which an imported vector does not give")
        if self.features and (unknown := self.pushes.keys() - known):
            ids = f"its {len(known)} ids lie from {min(known)} to {max(known)}, and lrs features lists them"
            raise LRSError(f"{prefix}features: this bundle has no feature {min(unknown)}; {ids}")

    def updated(self, changes: Mapping[str, Any], prefix: str = "") -> Settings:
        """A copy with `changes`, whose keys are the settings' names after `prefix`."""
        names = [field.name for field in fields(self)]
        for label, value in changes.items():
            name = label.removeprefix(prefix)
            if name not in names or not label.startswith(prefix):
                known = ", ".join(prefix + name for name in names)
                raise LRSError(f"unknown setting {label!r:.60}; the settings are {known}")
            check_setting(name, value, label)
        named = {label.removeprefix(prefix): value for label, value in changes.items()}
        if named.get("mode") == "off":  # a default threshold must not stand in the way of opting out
            named.setdefault("stop_below", 0.0)
        if named.get("features") and "mode" not in named and self.mode != "steer":
            named = {"mode": "steer", "step_size": 0.0} | named  # the reward's own step has shown no gain
        try:
            return replace(self, **named)
        except LRSError as error:  # settings that are each fine, but not together
            raise LRSError(f"{prefix}{error}") from None

    def resolved(self, changes: Mapping[str, Any], has_gate: bool, prefix: str = "") -> Settings:
        """What a request runs with. Without a scope gate, a bundle steers only if told that all is in scope."""
        settings = self.updated(changes, prefix) if changes else self
        if has_gate or settings.scope == "all" or settings.mode != "steer":
            return settings
        if f"{prefix}mode" in changes or changes.get(f"{prefix}features"):
            raise LRSError(
                "this bundle has no scope gate, so it would steer unrelated requests too. Give it one with "
                f'lrs tune --bundle BUNDLE --problems FILE, or steer everything with {prefix}scope="all"'
            )
        return replace(settings, mode="score")

    @property
    def asks_gate(self) -> bool:
        return self.mode != "off" and self.scope == "auto"

    def row(self, place: int = 1) -> tuple[float, ...]:
        """These settings as a row of the step's settings buffer, with any pushes at `place`. A row of zeros is off."""
        # A sigmoid rounds to exactly 1 in fp32, and 1 must still mean every token.
        reward_threshold = math.inf if self.reward_threshold == 1 else self.reward_threshold
        mode = MODES.index(self.mode)
        return (
            mode,
            self.step_size,
            self.steps,
            reward_threshold,
            self.confidence_threshold,
            place * bool(self.features),
        )
