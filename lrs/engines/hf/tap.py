"""What the engine does after one layer, in each step of one batch: it records states, then steers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lrs.core.bundle import Bundle
from lrs.core.network import moved
from lrs.core.settings import Settings
from lrs.core.site import Site
from lrs.core.trace import Trace, Watch
from lrs.engines.hf.rereading import step_again
from lrs.engines.hf.states import residual_stream
from lrs.errors import LRSError


class Tap:
    def __init__(
        self, bundle: Bundle | None, settings: Settings | None, rows: int, prompt_length: int, width: int, record: bool
    ) -> None:
        self.bundle, self.settings, self.record = bundle, settings, record
        self.rows, self.prompt_length, self.width = rows, prompt_length, width
        self.gate = bundle.gate_for(settings) if bundle and settings else None
        self.prompt_ends: list[Tensor] = []
        self.in_scope = [True] * rows
        self.site: Site | None = None
        self.sequences: list[Tensor] = []
        self.confidences: list[Tensor] = []
        self.recorded: list[Tensor] = []
        self.results: list[Tensor] = []
        self.hopeless: Tensor | bool = False
        """the rows of the last pass that must end"""
        self.watches: list[Watch] = []
        if bundle and settings and settings.stop_below:
            self.watches = [Watch(bundle.scorer, settings.stop_below) for _ in range(rows)]

    def prompts_read(self, copies: int) -> None:
        """Each prompt that was read becomes `copies` rows. An opening that they share was read before them."""
        if self.gate is not None:
            ends = torch.cat(self.prompt_ends)[-(self.rows // copies) :]
            self.in_scope = moved(self.gate, ends.device).admits(ends).repeat_interleave(copies).tolist()

    def expect(self, sequences: Tensor, confidence: Tensor) -> None:
        """The sequence and confidence of each row in the next pass."""
        self.sequences.append(sequences)
        self.confidences.append(confidence)

    def after_layer(self, output: Any) -> None:
        hidden = residual_stream(output, self.width)
        if not self.sequences:
            if self.gate:
                self.prompt_ends.append(hidden[:, -1].clone())
            return
        if self.record:
            self.recorded.append(hidden[:, -1].to("cpu", copy=True))
        if self.bundle is not None and self.settings is not None:
            self.site = self.site or Site(self.bundle.network, hidden.device, self.rows, dtype=hidden.dtype)
            self._steer(hidden, self.site, self.settings)

    def _steer(self, hidden: Tensor, site: Site, settings: Settings) -> None:
        sequences, rows = self.sequences[-1], len(hidden)
        if len(self.sequences) == 1 or len(sequences) < len(self.sequences[-2]):  # the rows have moved
            is_on = site.settings.new_tensor(self.in_scope)[sequences.to(hidden.device), None]
            site.settings[:rows] = torch.where(is_on > 0, is_on.new_tensor(settings.row()), 0)
        if hidden.shape[1] == 1:
            site.confidence[:rows] = self.confidences[-1]
            torch.ops.lrs.step(hidden, None, site.key)
        else:
            step_again(site, hidden, self.prompt_length, self.confidences)
        self.results.append(site.results[:rows].clone())
        if self.watches:
            rewards = zip(sequences.tolist(), self.results[-1][:, 0].tolist(), strict=True)
            verdicts = [self.in_scope[row] and self.watches[row].gives_up(reward) for row, reward in rewards]
            self.hopeless = torch.tensor(verdicts, device=sequences.device)

    def _by_sequence(self, steps: list[Tensor], ids: list[list[int]], empty: Tensor) -> Sequence[Tensor]:
        if list(map(len, steps)) != list(map(len, self.sequences)):
            raise LRSError("this model does not run the chosen layer exactly once for each token")
        if not steps:
            return [empty] * len(ids)
        owners = torch.cat(self.sequences).cpu()
        parts = torch.cat(steps).cpu()[owners.argsort(stable=True)].split(owners.bincount(minlength=len(ids)).tolist())
        return [part[: len(tokens) - 1] for part, tokens in zip(parts, ids, strict=True)]

    def states(self, ids: list[list[int]], dtype: torch.dtype) -> Sequence[Tensor]:
        return self._by_sequence(self.recorded, ids, torch.empty(0, self.width, dtype=dtype))

    def traces(self, ids: list[list[int]]) -> list[Trace]:
        if self.bundle is None or self.settings is None:
            return [Trace("off") for _ in ids]
        mode, results = self.settings.mode, self._by_sequence(self.results, ids, torch.empty(0, 2))
        return [
            Trace(mode, result[:, 0].tolist(), result[:, 1].bool().tolist(), self.bundle.scorer)
            if in_scope
            else Trace(mode, in_scope=False)
            for result, in_scope in zip(results, self.in_scope, strict=True)
        ]
