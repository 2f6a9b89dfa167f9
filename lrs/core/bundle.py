"""A trained bundle in memory, and the check that it fits a model."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lrs.core.network import Network
from lrs.core.prompt import PromptStyle
from lrs.core.scope import ScopeGate
from lrs.core.settings import Settings
from lrs.core.signature import Signature
from lrs.core.trace import Scorer
from lrs.errors import LRSError, LRSWarning
from lrs.files import digest

GAIN, NO_GAIN, HARM = "gain shown", "no gain shown", "harmful"


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("lrs").warning(message)  # the lowest level that shows by default


@dataclass(frozen=True)
class ModelInfo:
    id: str
    architecture: str
    hidden_size: int
    num_layers: int

    @classmethod
    def of(cls, config: Any, name: str | None = None) -> ModelInfo:
        """From a Transformers config; of a multimodal model, its text stack."""
        text = config.get_text_config(decoder=True)
        return cls(name or config.name_or_path, text.model_type, text.hidden_size, text.num_hidden_layers)

    def __str__(self) -> str:
        shape = f"{self.architecture}, hidden size {self.hidden_size}, {self.num_layers} layers"
        return f"{self.id or 'an unnamed model'} ({shape})"

    def has_shape_of(self, other: ModelInfo) -> bool:
        return vars(self) | {"id": other.id} == vars(other)

    def check_layer(self, layer: int) -> None:
        if type(layer) is not int or not 0 <= layer < self.num_layers:
            raise LRSError(f"layer {layer!r} is out of range for {self}: choose 0 to {self.num_layers - 1}")


@dataclass(frozen=True)
class Bundle:
    """A network for one layer of one model, with its default settings and its history."""

    model: ModelInfo
    layer: int
    """the state is the output of this decoder layer, counted from 0"""
    network: Network = field(repr=False)
    settings: Settings = field(default_factory=Settings)
    scorer: Scorer = field(default_factory=Scorer)
    prompt: PromptStyle = field(default_factory=PromptStyle)
    training: dict[str, Any] = field(default_factory=dict, repr=False)
    validation: dict[str, Any] = field(default_factory=dict)
    seen_problems: frozenset[int] = field(default=frozenset(), repr=False)
    """hashes of the problems that it was trained or tuned on"""
    voting: dict[str, Any] = field(default_factory=dict, repr=False)
    """the thresholds of `lrs solve`, for attempts made in mode score or steer"""
    name: str = "unsaved"
    scope_gate: ScopeGate | None = field(default=None, repr=False)
    signature: Signature | None = field(default=None, repr=False)
    folder: Path | None = field(default=None, repr=False, compare=False)
    """where it was loaded from or saved"""

    def __post_init__(self) -> None:
        self.model.check_layer(self.layer)
        self.network.check(self.model.hidden_size)
        self.settings.check_against(self.network.sae.feature_ids.tolist(), self.scorer)
        for part in (self.scope_gate, self.signature):
            if part:
                part.check(self.model.hidden_size)

    @property
    def steering(self) -> dict[str, Any]:
        """What tuning measured; empty for an untuned bundle."""
        return self.validation.get("steering", {})

    def verdict(self) -> str:
        said = "not tuned, so no gain shown"
        if found := self.steering:
            gain, reason = f"{100 * found['gain']:+.1f} points", found.get("reason")
            said = f"{found['verdict']} ({gain} on {found['problems']} validation problems, p = {found['p']:.2g})"
            said += f": {reason}" if reason else ""
        if self.settings.resolved({}, bool(self.scope_gate)) != self.settings:
            return f'{said}. It has no scope gate, so it will not steer until you run lrs tune or set scope="all"'
        return f"{said}; its default mode is {self.settings.mode}"

    def __str__(self) -> str:
        figures, lines = self.validation, [f"{self.name}: a bundle for layer {self.layer} of {self.model.id}"]
        if None not in (auroc := figures.get("auroc"), shortness := figures.get("auroc_of_shortness")):
            lines.append(f"validation AUROC {auroc:.3f} on {figures.get('traces')} traces (shortness: {shortness:.3f})")
        if errors := figures.get("scope"):
            lines.append(
                f"scope gate: keeps out {errors['problems_kept_out']:.1%} of held-out problems, "
                f"and lets in {errors['others_let_in']:.1%} of other requests"
            )
        return "\n".join([*lines, f"steering: {self.verdict()}"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def behaviour(self) -> str:
        """A name for all of this bundle that answers and scores depend on, beside the settings."""
        network, gate = self.network, self.scope_gate and self.scope_gate.digest()
        return digest([network.digest(), network.description(), self.layer, self.scorer.to_dict(), gate])

    def announce(self) -> None:
        """Nobody should steer, or think that they do, without knowing the verdict."""
        _say_once(f"lrs: bundle {self.name!r}: {self.verdict()}")

    def with_settings(self, **changes: Any) -> Bundle:
        return replace(self, settings=self.settings.updated(changes))

    def settings_for(self, changes: Mapping[str, Any]) -> Settings:
        """What a request with these settings runs with."""
        settings = self.settings.resolved(changes, bool(self.scope_gate))
        settings.check_against(self.network.sae.feature_ids.tolist(), self.scorer)
        if settings.mode != changes.get("mode", self.settings.mode):
            self.announce()
        return settings

    def on_trial(self) -> Bundle:
        """Set to steer, for a comparison with base: through its scope gate if it has one."""
        return self.with_settings(mode="steer", scope=self.settings.scope if self.scope_gate else "all")

    def gate_for(self, settings: Settings) -> ScopeGate | None:
        return self.scope_gate if settings.asks_gate else None

    def check_model(self, model: ModelInfo) -> None:
        if not self.model.has_shape_of(model):
            raise LRSError(
                f"bundle {self.name!r} was trained on {self.model}, but this model is {model}. "
                f"Train one for it: lrs fit --model {model.id or 'MODEL'} --problems FILE --out DIR"
            )
        if model.id != self.model.id and self.signature is None:
            warnings.warn(
                f"bundle {self.name!r} was trained on {self.model.id}, and this model is named {model.id!r}. "
                "The shapes match, but it has no reference states to check the weights by: lrs tune adds them.",
                LRSWarning,
                stacklevel=3,
            )

    def check_states(self, model: str, states: Tensor, is_quantised: bool) -> None:
        """`states` are an engine's own, for the signature's input."""
        if self.signature and (mismatch := self.signature.mismatch(states, is_quantised)):
            raise LRSError(
                f"bundle {self.name!r} is for {self.model.id or 'another model'}, but this model's states after layer "
                f"{self.layer} {mismatch}. Train a bundle for it with lrs fit --model {model or 'MODEL'}, or "
                "measure this one on it with lrs tune --model MODEL --new-scope"
            )
