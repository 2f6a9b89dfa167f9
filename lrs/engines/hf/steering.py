"""Steering one batch, for both `lrs.steer` and the engine: the scope gate, the step, `stop_below` and the traces."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lrs.core.bundle import Bundle
from lrs.core.network import moved
from lrs.core.settings import Settings
from lrs.core.site import NOT_RUN, Site
from lrs.core.trace import Trace, Watch
from lrs.errors import LRSError


def by_sequence(values: Tensor, sequences: Tensor, count: int) -> Sequence[Tensor]:
    """The `values` of each of `count` sequences, in their order. `sequences` says whose each value is."""
    return values[sequences.argsort(stable=True)].split(sequences.bincount(minlength=count).tolist())


class Steering:
    """Begins once the prompts are read. After a first `place`, each pass takes `prepare`, `step` and `collect`.

    Only `step` may be compiled, and only `stop_below` reads the device before `traces`.
    """

    def __init__(self, bundle: Bundle, settings: Settings, site: Site, prompt_ends: Tensor, prompt_length: int) -> None:
        """`prompt_ends` has each sequence's state at the last token of its prompt."""
        self.settings, self.scorer, self.site, self.prompt_length = settings, bundle.scorer, site, prompt_length
        self.in_scope = prompt_ends.new_ones(len(prompt_ends), dtype=torch.bool)
        if gate := bundle.gate_for(settings):
            self.in_scope = moved(gate, prompt_ends.device).admits(prompt_ends)
        self.mode = settings.row()[0]
        site.settings[:] = site.settings.new_tensor(settings.row())
        if settings.features:
            site.pushes[1] = bundle.network.sae.dense(settings.pushes)
        self.has_stepped = False
        self.confidences: list[Tensor | None] = []
        self.passes: list[tuple[Tensor, Tensor, Tensor]] = []
        self.watches: dict[int, Watch] = defaultdict(lambda: Watch(bundle.scorer, settings.stop_below))
        self.dropped: set[int] = set()

    def place(self, sequences: Tensor, is_on: Tensor) -> None:
        """For each row from now on: its sequence, and whether it gets the step."""
        self.sequences, self.is_on, rows = sequences, is_on, len(sequences)
        self.site.settings[:rows, 0] = is_on * self.mode
        self.site.results[:rows] = NOT_RUN

    def prepare(self, confidence: Tensor | None) -> None:
        """`confidence` is that of each row's new token, if it is needed."""
        self.has_stepped = False
        self.confidences.append(confidence)
        if confidence is not None:
            self.site.confidence[: len(confidence)] = confidence

    def step(self, hidden: Tensor) -> None:
        if self.has_stepped:
            raise LRSError("this model runs the steered layer more than once for a token: choose another layer")
        self.has_stepped = True
        if hidden.shape[1] == 1:
            torch.ops.lrs.step(hidden, None, self.site.key)
        else:
            self._step_every_token(hidden)

    def _step_every_token(self, hidden: Tensor) -> None:
        """LongRoPE reads its whole text again when it changes its frequencies. The site keeps the last result."""
        if hidden.shape[1] != self.prompt_length + len(self.confidences):
            raise LRSError(
                f"this model's layers do not keep one state a token: a step of decoding gave {tuple(hidden.shape)}"
            )
        for position, confidence in enumerate(self.confidences, self.prompt_length):
            if confidence is not None:
                self.site.confidence[: len(hidden)] = confidence
            state = hidden[:, position].clone()
            torch.ops.lrs.step(state, None, self.site.key)
            hidden[:, position] = state

    def collect(self) -> None:
        self.passes.append((self.sequences, self.is_on, self.site.results[: len(self.sequences)].clone()))

    def hopeless(self, going_on: Tensor) -> list[bool]:
        """Which rows `stop_below` ends after the pass just collected. It spares those that are not `going_on`."""
        sequences, _, results = (part.tolist() for part in self.passes[-1])
        for sequence, (reward, _) in itertools.compress(zip(sequences, results, strict=True), going_on.tolist()):
            if self.watches[sequence].gives_up(reward):
                self.dropped.add(sequence)
        return [sequence in self.dropped for sequence in sequences]

    def traces(self) -> list[Trace]:
        traces = [
            Trace(self.settings.mode, scorer=self.scorer, dropped=sequence in self.dropped, in_scope=in_scope)
            for sequence, in_scope in enumerate(self.in_scope.tolist())
        ]
        if self.passes and self.settings.mode != "off":
            sequences, is_on, results = (torch.cat(part).cpu() for part in zip(*self.passes, strict=True))
            if (results[:, 1] == NOT_RUN).any():
                raise LRSError("the steered layer was bypassed, perhaps by a graph captured outside this block")
            for trace, result in zip(traces, by_sequence(results[is_on], sequences[is_on], len(traces)), strict=True):
                trace.reward, trace.steered = result[:, 0].tolist(), result[:, 1].bool().tolist()
        return traces
