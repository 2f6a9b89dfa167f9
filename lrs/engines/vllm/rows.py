"""The worker's bookkeeping: which rows of each forward pass are steered, and how.

State lives in vLLM's own request slots. A new request overwrites its slot, so nothing needs freeing.

The scope gate decides on the device, and the host never waits for it. Until its verdict comes back through
the scheduler, a step or two later, the device turns a request's row off by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lrs.core.network import moved
from lrs.core.scope import ScopeGate
from lrs.core.site import Site
from lrs.engines.vllm import entries
from lrs.engines.vllm.catalog import Choice
from lrs_kernels.layout import KEEP, SETTING_COLUMNS


class Replay(NamedTuple):
    """What a preempted request needs while its generated tokens are recomputed as a prefill."""

    positions: NDArray[np.intp]
    """where it was steered"""
    row: tuple[float, ...]
    confidence: float
    """of its newest token"""


class Rows:
    def __init__(self, sites: list[Site], gates: Sequence[ScopeGate | None], slots: int) -> None:
        self.sites = sites
        self.device = sites[0].settings.device
        self.gates = [moved(gate, self.device) for gate in gates]
        self.awaits_verdict = np.zeros(slots, dtype=np.bool_)
        self.in_scope = torch.ones(slots, dtype=torch.float32, device=self.device)
        self.judged: list[int] = []
        """the requests, by place in the batch, whose prompts end in this forward pass and go to a gate"""
        self.settings = np.zeros((slots, SETTING_COLUMNS), dtype=np.float32)
        self.site_of = np.zeros(slots, dtype=np.intp)
        self.first_scored = np.zeros(slots, dtype=np.int32)
        self.is_on = np.zeros(slots, dtype=np.bool_)
        self.confidence = torch.ones(slots, dtype=torch.float32, device=self.device)
        self.replays: dict[int, Replay] = {}
        self.batch: Any = None
        """the batch whose logits come next; None while every row is off"""
        self.is_clear = True

    def admit(self, slot: int, choice: Choice, prompt_length: int, history: Sequence[int]) -> None:
        """`history` has an entry for each token that the request generated before it was preempted."""
        settings = choice.settings
        self.settings[slot], self.site_of[slot] = settings.row(), choice.position
        self.is_on[slot] = settings.mode != "off"
        self.first_scored[slot] = prompt_length + max(len(history) - 1, 0)
        self.replays.pop(slot, None)
        self.awaits_verdict[slot] = choice.is_gated
        if history:
            self.settle(slot, entries.is_in_scope(history[0]))
        if history and settings.mode == "steer" and self.is_on[slot]:
            past = entries.unpack(history)
            forced = replace(settings, reward_threshold=1).row()
            self.replays[slot] = Replay(
                prompt_length + np.flatnonzero(past.steered), forced, float(past.confidence[-1])
            )

    def settle(self, slot: int, in_scope: bool) -> None:
        """From here on, the gate costs this request nothing, and one that is out of scope is simply off."""
        self.awaits_verdict[slot] = False
        if not in_scope:
            self.settings[slot], self.is_on[slot] = 0, False

    def _to_device(self, values: Any) -> Tensor:
        """Staged afresh each time: with async scheduling, the last step's copy may still be in flight."""
        staged = torch.from_numpy(np.asarray(values))
        return (staged.pin_memory() if self.device.type == "cuda" else staged).to(self.device, non_blocking=True)

    def clear(self) -> None:
        self.batch, self.judged = None, []
        if not self.is_clear:
            for site in self.sites:
                site.settings.zero_()
        self.is_clear = True

    def before_forward(self, batch: Any) -> None:
        """Write every row that the forward pass will see, padding included."""
        slots = batch.idx_mapping_np
        if not self.is_on[slots].any():
            self.clear()
            return
        self.batch, self.judged, self.is_clear = batch, [], False
        count = batch.num_tokens_after_padding
        rows = np.zeros((len(self.sites), count, SETTING_COLUMNS), dtype=np.float32)
        ends = batch.query_start_loc_np[1 : len(slots) + 1]
        # One scheduled token does not mean decode: only the position tells.
        past_prompt = batch.num_computed_tokens_np + batch.num_scheduled_tokens - self.first_scored[slots]
        is_generated = past_prompt > 0
        decoding = slots[is_generated]
        rows[self.site_of[decoding], ends[is_generated] - 1] = self.settings.take(decoding, axis=0)
        if self.replays:
            self._replay(batch, rows)
        awaiting = self.awaits_verdict[slots].nonzero()[0]
        if len(awaiting):
            judged, awaiting = awaiting[past_prompt[awaiting] == 0], awaiting[is_generated[awaiting]]
            rows[self.site_of[slots[judged]], ends[judged] - 1, :2] = np.c_[np.full(len(judged), KEEP), judged]
            self.judged = judged.tolist()
        confidence = self.confidence.index_select(0, batch.idx_mapping)
        for site, settings in zip(self.sites, rows, strict=True):
            site.settings[:count] = self._to_device(settings)
            site.confidence.index_copy_(0, batch.logits_indices, confidence)
        if len(awaiting):
            held_rows, held_slots = self._to_device([ends[awaiting] - 1, slots[awaiting]])
            for site in self.sites:
                site.settings[held_rows, 0] *= self.in_scope[held_slots]

    def _replay(self, batch: Any, rows: NDArray[np.float32]) -> None:
        for index in np.flatnonzero(np.isin(batch.idx_mapping_np, list(self.replays))):
            slot = int(batch.idx_mapping_np[index])
            replay, start = self.replays[slot], batch.num_computed_tokens_np[index]
            end = start + batch.num_scheduled_tokens[index]
            positions = replay.positions[slice(*replay.positions.searchsorted([start, end]))]
            rows[self.site_of[slot], batch.query_start_loc_np[index] + positions - start] = replay.row
            if end > self.first_scored[slot]:
                self.confidence[slot].fill_(replay.confidence)
                del self.replays[slot]

    def after_forward(self, confidence: Tensor) -> Tensor:
        """Each request's entry, on its way to the host: read it only after vLLM's own copy is done."""
        batch, self.batch = self.batch, None
        self.confidence.index_copy_(0, batch.idx_mapping, confidence)
        results = self.sites[0].results.index_select(0, batch.logits_indices)
        for site in self.sites[1:]:
            # A row is off at all sites but its own, and an off row's results are zero.
            results += site.results.index_select(0, batch.logits_indices)
        if self.judged:
            self._judge(batch.idx_mapping_np, results)
        return entries.pack(results, confidence).to("cpu", non_blocking=True)

    def _judge(self, slots: NDArray[np.intp], results: Tensor) -> None:
        for index, (site, gate) in enumerate(zip(self.sites, self.gates, strict=True)):
            if gate and (own := [place for place in self.judged if self.site_of[slots[place]] == index]):
                places, own_slots = self._to_device([own, slots[own]])
                admitted = gate.admits(site.kept[places]).float()
                self.in_scope[own_slots], results[places, 1] = admitted, 1 - admitted
