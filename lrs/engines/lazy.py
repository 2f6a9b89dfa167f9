"""An engine that is opened only when there is work for it, since loading a model is slow."""

from __future__ import annotations

from dataclasses import dataclass, field

from lrs.core.bundle import Bundle
from lrs.engines.identity import model_identity
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Engine


@dataclass
class LazyEngine:
    options: EngineOptions
    model: str
    bundle: Bundle | None
    current: Engine | None = field(default=None, init=False)
    """None while closed"""
    _files: str | None = field(default=None, init=False)

    @property
    def model_files(self) -> str:
        """The model's identity, which stays that of the loaded weights until `close`. A server tells only a name."""
        if self.options.kind == "server":
            return self.model
        self._files = self._files or model_identity(self.model)
        return self._files

    def open(self) -> Engine:
        self.current = self.current or self.options.open(self.model, self.bundle)
        return self.current

    def close(self) -> None:
        if self.current is not None:
            self.current.close()
        self.current = self._files = None
