"""What the engine does after one layer, in each step of one batch: it records states, then steers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lrs.core.bundle import Bundle
from lrs.core.settings import Settings
from lrs.core.site import Site
from lrs.core.trace import Trace
from lrs.engines.hf.states import residual_stream
from lrs.engines.hf.steering import Steering, by_sequence
from lrs.errors import LRSError

NOT_ONCE = "this model does not run the chosen layer exactly once for each token"


class Tap:
    def __init__(
        self, bundle: Bundle | None, settings: Settings | None, rows: int, prompt_length: int, width: int, record: bool
    ) -> None:
        self.bundle, self.settings, self.record = bundle, settings, record
        self.rows, self.prompt_length, self.width = rows, prompt_length, width
        self.prompt_ends: list[Tensor] = []
        self.steering: Steering | None = None
        self.sequences: list[Tensor] = []
        self.recorded: list[Tensor] = []
        self.hopeless: Tensor | bool = False
        """the rows of the last pass that must end"""

    def ends_of(self, prompts: int) -> Tensor:
        """Each prompt's last state. An opening that they share was read before them."""
        return torch.cat(self.prompt_ends)[-prompts:]

    def prompts_read(self, copies: int) -> None:
        """Each prompt that was read becomes `copies` rows."""
        if self.bundle and self.settings:
            if not self.prompt_ends:
                raise LRSError(NOT_ONCE)
            ends = self.ends_of(self.rows // copies).repeat_interleave(copies, dim=0)
            site = Site(self.bundle.network, ends.device, self.rows, dtype=ends.dtype)
            self.steering = Steering(self.bundle, self.settings, site, ends, self.prompt_length)

    def expect(self, sequences: Tensor, confidence: Tensor) -> None:
        """The sequence and confidence of each row in the next pass."""
        self.sequences.append(sequences)
        if steering := self.steering:
            if len(self.sequences) == 1 or len(sequences) < len(self.sequences[-2]):  # the rows have moved
                steering.place(sequences, steering.in_scope[sequences.to(steering.in_scope.device)])
            steering.prepare(confidence)

    def after_layer(self, output: Any) -> None:
        hidden = residual_stream(output, self.width)
        if not self.sequences:
            self.prompt_ends.append(hidden[:, -1].clone())
        elif self.record:
            self.recorded.append(hidden[:, -1].to("cpu", copy=True))
        if steering := self.steering:
            steering.step(hidden)
            steering.collect()
            if steering.settings.stop_below:
                self.hopeless = torch.tensor(steering.hopeless(steering.is_on), device=steering.sequences.device)

    def states(self, ids: list[list[int]], dtype: torch.dtype) -> Sequence[Tensor]:
        if list(map(len, self.recorded)) != list(map(len, self.sequences)):
            raise LRSError(NOT_ONCE)
        if not self.recorded:
            return [torch.empty(0, self.width, dtype=dtype)] * len(ids)
        parts = by_sequence(torch.cat(self.recorded), torch.cat(self.sequences).cpu(), len(ids))
        return [part[: len(tokens) - 1] for part, tokens in zip(parts, ids, strict=True)]

    def traces(self, ids: list[list[int]]) -> list[Trace]:
        if self.steering and len(self.steering.passes) != len(self.sequences):
            raise LRSError(NOT_ONCE)
        traces = self.steering.traces() if self.steering else [Trace("off") for _ in ids]
        for trace, tokens in zip(traces, ids, strict=True):  # `generate()` goes on running a row that has ended
            del trace.reward[len(tokens) - 1 :], trace.steered[len(tokens) - 1 :]
        return traces
