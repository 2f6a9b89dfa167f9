"""How one request is steered. The front end decides this once, and the plan travels with the request."""

from __future__ import annotations

from typing import Any, NamedTuple

from lrs.core.settings import Settings
from lrs.engines.vllm import KEY


class Choice(NamedTuple):
    slot: int
    """the place in the model that holds the bundle's weights"""
    settings: Settings


class Plan(NamedTuple):
    gated: tuple[Choice, ...] = ()
    """the first of these whose scope gate admits the request takes it"""
    otherwise: Choice | None = None
    per_token: bool = False
    keeps_prompt: bool = False
    """only leave the prompt's states in the slot, to be compared with a bundle's reference states"""

    @property
    def choices(self) -> tuple[Choice, ...]:
        return (*self.gated, self.otherwise) if self.otherwise else self.gated

    @property
    def verdicts(self) -> dict[int, Choice]:
        """Each choice under the number that picks it. Of several gates that admit, the highest number wins."""
        return dict(zip(range(len(self.gated), -1, -1), self.choices, strict=False))

    @property
    def reads_confidence(self) -> bool:
        return any(settings.mode == "steer" and settings.confidence_threshold for _, settings in self.choices)

    def attach(self, parameters: Any) -> None:
        """As plain lists, which reach every process."""
        choices = [[slot, vars(settings)] for slot, settings in self.choices]
        packed = [choices, len(self.gated), self.per_token, self.keeps_prompt]
        parameters.extra_args = (parameters.extra_args or {}) | {KEY: packed}

    @classmethod
    def of(cls, parameters: Any) -> Plan | None:
        if not (packed := (getattr(parameters, "extra_args", None) or {}).get(KEY)):
            return None
        listed, gates, *flags = packed
        choices = [Choice(slot, Settings(**settings)) for slot, settings in listed]
        return cls(tuple(choices[:gates]), next(iter(choices[gates:]), None), *flags)

    @classmethod
    def keeping_prompt(cls, slot: int) -> Plan:
        return cls(otherwise=Choice(slot, Settings("score")), per_token=True, keeps_prompt=True)
