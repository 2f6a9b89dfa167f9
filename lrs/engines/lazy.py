"""An engine that is opened only when there is work for it, since loading a model is slow."""

from __future__ import annotations

from dataclasses import dataclass, field

from lrs.core.bundle import Bundle
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Engine


@dataclass
class LazyEngine:
    options: EngineOptions
    model: str
    bundle: Bundle | None
    current: Engine | None = field(default=None, init=False)
    """None while closed"""

    def open(self) -> Engine:
        self.current = self.current or self.options.open(self.model, self.bundle)
        return self.current

    def close(self) -> None:
        if self.current is not None:
            self.current.close()
        self.current = None
