"""The front end's record of each sequence: its entries so far, whether to give it up, and its result."""

from dataclasses import dataclass, field
from typing import Any

from lrs.core.trace import Scorer, Trace, Watch
from lrs.engines.vllm import KEY, entries, metrics
from lrs.engines.vllm.catalog import Served
from lrs.engines.vllm.plan import Choice, Plan


@dataclass(slots=True)
class Record:
    plan: Plan
    bundles: dict[int, Served]
    """by slot, as they were at admission: a name may mean another bundle by now"""
    history: bytearray = field(default_factory=bytearray)
    result: dict[str, Any] | None = None
    watch: Watch | None = None
    is_lone: bool = False
    """its limit is one token, and the engine runs one step more to score that"""

    def choice(self) -> Choice | None:
        return self.plan.verdicts.get(entries.verdict(self.history)) if self.history else None

    def is_scored(self) -> bool:
        return (choice := self.choice()) is not None and choice.settings.mode != "off"

    def gives_up_after(self, before: int, new: int) -> int | None:
        """How many of the `new` tokens to keep, if the score falls under `stop_below` among them."""
        if self.watch is None:
            if (choice := self.choice()) is None or not choice.settings.stop_below:
                return None
            self.watch = Watch(self.bundles[choice.slot].scorer, choice.settings.stop_below)
        for index in range(max(before, 1), before + new):
            if self.watch.gives_up(entries.read(self.history, index, entries.REWARD)):
                return index + 1 - before
        return None

    def finish(self, tokens: int, dropped: bool = False) -> dict[str, Any]:
        """A stop can cut a step's tokens short, so there may be more entries than `tokens`."""
        if self.result is None:
            choice, choices = self.choice(), self.plan.choices
            named = choice or (choices[0] if len(choices) == 1 else None)
            bundle = self.bundles[named.slot] if named else None
            # The mode that ran: a sequence that was aborted before its first token has no entries.
            mode = (choice or choices[0]).settings.mode if self.history and choices else "off"
            is_scored = self.is_scored()
            past = entries.unpack(self.history[: (tokens + self.is_lone) * entries.SIZE] if is_scored else b"")
            scorer, steered = bundle.scorer if bundle else Scorer(), past.steered & (not self.is_lone)
            trace = Trace(mode, past.reward.tolist(), steered.tolist(), scorer, dropped, in_scope=is_scored)
            self.result = {"bundle": bundle and bundle.name, "checksum": bundle and bundle.checksum}
            self.result |= trace.summary(self.plan.per_token)
            if self.plan.per_token:
                self.result["confidence"] = past.confidence[:tokens].tolist()
            metrics.observe(self.result)
        return self.result


def receive(outputs: list[Any], histories: entries.Histories) -> None:
    """The entries of a whole step ride on its first output."""
    if outputs and (carried := outputs[0].kv_transfer_params) and KEY in carried:
        outputs[0].kv_transfer_params = None
        histories.extend(*carried[KEY])
