"""What the rest of the product needs from an engine: prompts in, completions out."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.core.trace import Scorer
from lrs.errors import LRSError
from lrs.progress import Progress, unwatched

if TYPE_CHECKING:
    from torch import Tensor

CONCURRENT_REQUESTS, TIMEOUT = 64, 3600


@dataclass(frozen=True)
class Sampling:
    """All that shapes a sample: no engine applies the penalties or cut-offs in a model's `generation_config.json`."""

    max_tokens: int = 512
    """longest answer, in tokens"""
    temperature: float = 0.0
    """0 decodes greedily"""
    top_p: float = 1.0
    """nucleus sampling"""
    samples: int = 1
    """answers per problem"""
    seed: int = 0
    """seed of every random choice"""

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or self.samples < 1 or self.seed < 0:
            raise LRSError("max_tokens and samples must be at least 1, and seed at least 0")
        if not 0 <= self.temperature < math.inf or not 0 < self.top_p <= 1:
            raise LRSError("temperature must be finite and at least 0, and top_p above 0 and at most 1")
        if self.samples > 1 and self.temperature == 0:
            raise LRSError("greedy samples would all be the same: set a temperature above 0, such as 0.7")

    def seed_for(self, part: int | str) -> int:
        """An independent seed for one part of a job."""
        return random.Random(f"{self.seed} {part}").getrandbits(31)


@dataclass
class Completion:
    """The record of one attempt, from any engine."""

    text: str
    """`<think>reasoning</think>final` if there is a reasoning, whatever the model's own marks"""
    truncated: bool
    """cut off at the token limit, or by `stop_below`, or ended inside its reasoning"""
    tokens: int
    prompt_ids: list[int] | None = None
    token_ids: list[int] | None = None
    """None where the engine does not give them"""
    steering: dict[str, Any] = field(default_factory=dict)
    """`Trace.summary(per_token=True)`, or empty without a bundle"""
    confidence: list[float] | None = None
    """top probability at each generated token"""
    states: Tensor | None = None
    """hidden states of the generated tokens but the last, from an engine that records them"""

    @property
    def reward(self) -> list[float]:
        return self.steering.get("reward", [])

    @property
    def in_scope(self) -> bool:
        return bool(self.steering.get("in_scope"))


@dataclass(frozen=True)
class Recording:
    layer: int
    limit: int = 0
    """most states to keep of one sequence; 0 for all"""

    def positions(self, count: int) -> list[int]:
        """Which of `count` states are kept: the last few, which the score weighs most, and an even spread."""
        if not self.limit or count <= self.limit:
            return list(range(count))
        tail = min(Scorer.tail, self.limit)
        spread = self.limit - tail
        return [index * (count - tail) // spread for index in range(spread)] + list(range(count - tail, count))


class Engine(Protocol):
    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None, done: Progress = unwatched
    ) -> list[list[Completion]]:
        """`sampling.samples` completions of each chat. Without `steering`, the text is stock."""
        ...

    def close(self) -> None:
        """End any process or connection that the engine started."""
