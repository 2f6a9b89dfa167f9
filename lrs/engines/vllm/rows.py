"""The worker's bookkeeping: which rows of each forward pass are steered, by which bundle, and how.

State is kept by seat, a request's index in vLLM's own tables. A new request overwrites its seat, so nothing
needs freeing.

The scope gates decide on the device, and the host never waits for them. Until the verdict comes back through
the scheduler, a step or two later, a request has rows in every bundle that might take it, and the device turns
the wrong ones off.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lrs.engines.vllm import entries
from lrs.engines.vllm.plan import Plan
from lrs.engines.vllm.slots import Slot
from lrs_kernels.layout import KEEP, SETTING_COLUMNS, STEER

UNUSED = -1
BYPASSED = torch.inf
"""in the results before each forward pass. The op overwrites it in every row that it sees"""
Indices = NDArray[np.intp]


class Script(NamedTuple):
    """Rows for given positions of a prefill, such as those where a preempted request was steered."""

    slot: int
    positions: Indices
    rows: NDArray[np.float32]
    last: int
    """the prefill's last position"""
    confidence: float = 1.0
    """of the token there"""


def _keeping(places: Indices) -> NDArray[np.float32]:
    rows = np.zeros((len(places), SETTING_COLUMNS), dtype=np.float32)
    rows[:, 0], rows[:, 1] = KEEP, places
    return rows


class Rows:
    def __init__(self, slots: Sequence[Slot | None], seats: int, device: torch.device) -> None:
        """A slot is None where another pipeline stage holds its layer."""
        self.slots, self.device = slots, device
        self.settings = np.zeros((len(slots), seats, SETTING_COLUMNS), dtype=np.float32)
        self.picked_by = np.full((len(slots), seats), UNUSED, dtype=np.int32)
        """the verdict that gives each seat to each slot"""
        self.awaits_verdict = np.zeros(seats, dtype=np.bool_)
        self.needs_confidence = np.zeros(seats, dtype=np.bool_)
        self.first_scored = np.zeros(seats, dtype=np.int32)
        self.verdicts = torch.zeros(seats, dtype=torch.float32, device=device)
        self.confidence = torch.ones(seats, dtype=torch.float32, device=device)
        self.scripts: dict[int, Script] = {}
        self.batch: Any = None
        """the batch whose results come next; None while every row is off"""
        self.in_use: dict[int, Slot] = {}
        self.judged: list[int] = []
        """the requests, by place in the batch, whose prompts end in this forward pass and go to a gate"""
        self.has_confidence = False
        """whether any request of the batch needs it: it takes a pass over the whole vocabulary"""
        self.steady: tuple[bytes, int] | None = None
        """the seats and padded size of the last pass, if it only decoded and the same rows would serve again"""

    def admit(self, seat: int, plan: Plan, prompt_length: int, history: bytes = b"") -> None:
        """`history` has an entry for each token that the request generated before it was preempted."""
        self.settings[:, seat], self.picked_by[:, seat], self.steady = 0, UNUSED, None
        for verdict, (slot, settings) in plan.verdicts.items():
            if settings.mode != "off":
                self.settings[slot, seat], self.picked_by[slot, seat] = settings.row(1 + seat), verdict
                if settings.features and (held := self.slots[slot]):
                    held.site.pushes[1 + seat] = self.to_device(held.bundle.network.sae.dense(settings.pushes))
        self.awaits_verdict[seat] = bool(plan.gated)
        self.needs_confidence[seat] = (plan.per_token or plan.reads_confidence) and self._is_on(seat)
        self.first_scored[seat] = prompt_length + max(len(history) // entries.SIZE - 1, 0)
        self.scripts.pop(seat, None)
        if plan.keeps_prompt:
            positions = np.arange(prompt_length)
            self.scripts[seat] = Script(plan.choices[0].slot, positions, _keeping(positions), prompt_length - 1)
        elif history:
            self._resume(seat, plan, prompt_length, history)

    def _is_on(self, seat: int) -> bool:
        return self.picked_by[:, seat].max() != UNUSED

    def _resume(self, seat: int, plan: Plan, prompt_length: int, history: bytes) -> None:
        self.settle(seat, verdict := entries.verdict(history))
        if (choice := plan.verdicts.get(verdict)) and choice.settings.mode == "steer":
            past = entries.unpack(history)
            positions = prompt_length + np.flatnonzero(past.steered)
            row = replace(choice.settings, reward_threshold=1).row(1 + seat)
            forced = np.full((len(positions), SETTING_COLUMNS), row, "f")
            self.scripts[seat] = Script(
                choice.slot, positions, forced, self.first_scored[seat], float(past.confidence[-1])
            )

    def settle(self, seat: int, verdict: int) -> None:
        """From here on, the gates cost this request nothing, and one that is out of scope is simply off."""
        others = self.picked_by[:, seat] != verdict
        self.settings[others, seat], self.picked_by[others, seat] = 0, UNUSED
        self.awaits_verdict[seat], self.steady = False, None
        self.needs_confidence[seat] &= self._is_on(seat)

    def staged(self, values: Any) -> Tensor:
        """Made afresh each time: with async scheduling, the last step's copy may still be in flight."""
        tensor = torch.from_numpy(np.asarray(values))
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def to_device(self, values: Any) -> Tensor:
        return self.staged(values).to(self.device, non_blocking=True)

    def clear(self, but: Sequence[int] = ()) -> None:
        for index, slot in self.in_use.items():
            if index not in but:
                slot.site.settings.zero_()
        self.batch, self.judged, self.in_use, self.steady = None, [], {}, None

    def before_forward(self, batch: Any) -> None:
        seats = batch.idx_mapping_np
        has_one_token_each = batch.query_start_loc_np[len(seats)] == len(seats)
        layout = (seats.tobytes(), batch.num_tokens_after_padding) if has_one_token_each else None
        if layout and layout == self.steady:
            self.batch = batch
        elif self._write_rows(batch):
            self.steady = layout
        for slot in self.in_use.values():
            slot.site.results.fill_(BYPASSED)
        if self.batch is not None and self.has_confidence:
            self._write_confidence(batch)

    def _write_rows(self, batch: Any) -> bool:
        """Every row that the forward pass will see, padding included. True if each is a plain generated token."""
        seats, had_scripts = batch.idx_mapping_np, bool(self.scripts)
        highest = self.picked_by.take(seats, axis=1).max(1).tolist()
        used = [index for index, verdict in enumerate(highest) if verdict != UNUSED]
        self.clear(but=used)
        if not used:
            return False
        self.batch, self.has_confidence = batch, bool(np.count_nonzero(self.needs_confidence[seats]))
        self.in_use = {index: slot for index in used if (slot := self.slots[index])}
        first_rows, past_prompt, rows, owners = self._generated(batch)
        count = batch.num_tokens_after_padding
        tables = {index: np.zeros((count, SETTING_COLUMNS), dtype=np.float32) for index in self.in_use}
        for index, table in tables.items():
            table[rows] = self.settings[index].take(owners, axis=0)
        if self.scripts:
            self._follow_scripts(batch, tables)
        if is_awaited := np.count_nonzero(awaiting := self.awaits_verdict[seats]):
            self.judged = np.flatnonzero(awaiting & (past_prompt == 0)).tolist()
            for index, table in tables.items():
                own = self._judged_by(index)
                table[first_rows[own]] = _keeping(own)
        for index, slot in self.in_use.items():
            slot.site.settings[:count].copy_(self.staged(tables[index]), non_blocking=True)
        if is_awaited and (undecided := self.awaits_verdict[owners]).any():
            self._follow_verdicts(rows[undecided], owners[undecided])
        return len(rows) == len(seats) and not (is_awaited or had_scripts)

    def _generated(self, batch: Any) -> tuple[Indices, Indices, Indices, Indices]:
        """Of each request, the first row with logits and how far past the prompt that is. Then every row to score,
        and its seat. One scheduled token does not mean decode: only the position tells.
        """
        seats = batch.idx_mapping_np
        first_rows = batch.query_start_loc_np[1 : len(seats) + 1] - 1
        past_prompt = batch.num_computed_tokens_np + batch.num_scheduled_tokens - self.first_scored[seats]
        if not batch.num_draft_tokens:
            is_generated = past_prompt > 0
            return first_rows, past_prompt, first_rows[is_generated], seats[is_generated]
        drafts = batch.num_draft_tokens_per_req
        first_rows, past_prompt = first_rows - drafts, past_prompt - drafts
        places = np.repeat(np.arange(len(seats)), drafts + 1)
        rows = np.arange(len(places)) + (first_rows - batch.cu_num_logits_np[:-1])[places]
        is_generated = past_prompt[places] > 0  # drafts beside a prompt's last token are only padding
        return first_rows, past_prompt, rows[is_generated], seats[places[is_generated]]

    def _follow_scripts(self, batch: Any, tables: dict[int, NDArray[np.float32]]) -> None:
        for place in np.flatnonzero(np.isin(batch.idx_mapping_np, list(self.scripts))):
            seat = int(batch.idx_mapping_np[place])
            script, start = self.scripts[seat], batch.num_computed_tokens_np[place]
            end = start + batch.num_scheduled_tokens[place]
            if script.slot in tables:
                now = slice(*script.positions.searchsorted([start, end]))
                tables[script.slot][batch.query_start_loc_np[place] + script.positions[now] - start] = script.rows[now]
            if end > script.last:
                self.confidence[seat].fill_(script.confidence)
                del self.scripts[seat]

    def _follow_verdicts(self, rows: Indices, seats: Indices) -> None:
        for index, slot in self.in_use.items():
            where, owners, needed = self.to_device([rows, seats, self.picked_by[index, seats]])
            slot.site.settings[where, 0] *= self.verdicts[owners] == needed

    def _write_confidence(self, batch: Any) -> None:
        confidence = self.confidence.index_select(0, batch.expanded_idx_mapping)
        if batch.num_draft_tokens:  # a guess, which `drafts.cut` checks
            confidence.masked_fill_(batch.expanded_local_pos > 0, 1)
        for slot in self.in_use.values():
            slot.site.confidence.index_copy_(0, batch.logits_indices, confidence)

    def _judged_by(self, index: int) -> Indices:
        judged = np.array(self.judged, dtype=np.intp)
        return judged[self.picked_by[index, self.batch.idx_mapping_np[judged]] > 0]

    def after_forward(self, earlier: Tensor | None = None) -> Tensor:
        """An entry for each row of logits, joined to those of `earlier` pipeline stages.

        Where drafts may need cutting, the confidence column holds each row's confidence threshold.
        """
        batch, table = self.batch, earlier
        for index, slot in self.in_use.items():
            results = slot.site.results
            own = results[: len(batch.idx_mapping_np)] if self.steady else results.index_select(0, batch.logits_indices)
            own = pad(own, (0, 1))
            if self.has_confidence and batch.num_draft_tokens:
                settings = slot.site.settings.index_select(0, batch.logits_indices)
                own[:, entries.CONFIDENCE] = settings[:, 4] * (settings[:, 0] == STEER)
            if self.judged and slot.gate and len(places := self._judged_by(index)):
                verdicts = self.picked_by[index, batch.idx_mapping_np[places]]
                kept, where, given = self.to_device([places, batch.cu_num_logits_np[places], verdicts])
                own[where, entries.REWARD] += slot.gate.admits(slot.site.kept[kept]) * given
            # A row is off in all slots but its own, and an off row's results are zero.
            table = own if table is None else torch.maximum(table, own)
        if table is None:
            table = self.confidence.new_zeros(len(batch.logits_indices), entries.COLUMNS)
        if self.judged:
            seats, where = self.to_device([batch.idx_mapping_np[self.judged], batch.cu_num_logits_np[self.judged]])
            self.verdicts[seats] = table[where, entries.REWARD]
        self.batch = None
        return table
