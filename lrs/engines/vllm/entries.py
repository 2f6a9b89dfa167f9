"""What the step that sampled a token tells about it, as three floats.

Bytes cost the least to append, pickle and send. A request's entry `i` has the confidence of its token `i`, and
the reward and gate of token `i - 1`, which the step read. The first step reads the prompt, which has no reward,
so the scope gates' verdict takes that place.
"""

import struct
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, iconcat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMNS = 3
REWARD, STEERED, CONFIDENCE = range(COLUMNS)
_ENTRY = struct.Struct("3f")
SIZE = _ENTRY.size


class Entries(NamedTuple):
    reward: NDArray[np.float32]
    steered: NDArray[np.bool_]
    """like `reward`, one per generated token but the last"""
    confidence: NDArray[np.float32]


def by_request(table: NDArray[np.float32], starts: NDArray[np.int32], sampled: Sequence[Sequence[int]]) -> list[bytes]:
    """`table` has a row for each row of logits. Those of rejected drafts are left out."""
    if len(table) == len(sampled):
        return table.view(f"V{SIZE}").ravel().tolist()
    whole, offsets = table.tobytes(), (starts * SIZE).tolist()
    return [whole[offset : offset + SIZE * len(tokens)] for offset, tokens in zip(offsets, sampled, strict=False)]


class Histories:
    """The `lrs_history` of each owner. Most steps have the same requests as the last, which are not looked up again."""

    def __init__(self, owners: dict[str, Any]) -> None:
        self.owners = owners
        self.forget()

    def forget(self) -> None:
        """For each new owner, which may have the name of an old one."""
        self.names: list[str] = []
        self.found: list[bytearray] = []

    def extend(self, names: list[str], values: list[bytes]) -> None:
        """Owners that are gone are skipped. No Python loop: this runs in every step."""
        if names != self.names:
            owners = map(self.owners.get, names, repeat(SimpleNamespace(lrs_history=bytearray())))
            self.names, self.found = names, list(map(attrgetter("lrs_history"), owners))
        deque(map(iconcat, self.found, values), maxlen=0)


def read(history: bytes | bytearray, index: int, column: int) -> float:
    return _ENTRY.unpack_from(history, index * SIZE)[column]


def verdict(history: bytes | bytearray) -> int:
    """A key of `Plan.verdicts`; 0 if no gate admitted the request."""
    return int(read(history, 0, REWARD))


def unpack(history: bytes | bytearray) -> Entries:
    reward, steered, confidence = np.frombuffer(bytes(history), dtype=np.float32).reshape(-1, COLUMNS).T
    return Entries(reward[1:], steered[1:] != 0, confidence)
