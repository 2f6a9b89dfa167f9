"""What one decode step tells about one request, packed into one integer.

Lists of integers cost the least to append, pickle and send. A request's entry `i` comes from
the step that sampled its token `i`: it has that token's confidence, and the reward and gate
of token `i - 1`, which the step read. The first step reads the prompt, which has no reward, so
its gate is set if the request is out of scope.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Entries(NamedTuple):
    reward: NDArray[np.float32]
    steered: NDArray[np.bool_]
    """like `reward`, one per generated token but the last"""
    confidence: NDArray[np.float32]


def pack(results: Tensor, confidence: Tensor) -> Tensor:
    """The reward's sign bit holds the gate."""
    signed = torch.copysign(results[:, 0], 0.5 - results[:, 1])
    return torch.stack([signed, confidence], dim=1).view(torch.int64)[:, 0]


def _signed_reward(entry: int) -> float:
    return struct.unpack_from("f", struct.pack("q", entry))[0]


def reward_of(entry: int) -> float:
    return abs(_signed_reward(entry))


def is_in_scope(first_entry: int) -> bool:
    return math.copysign(1, _signed_reward(first_entry)) > 0


def unpack(entries: Sequence[int]) -> Entries:
    signed, confidence = np.array(entries, dtype=np.int64).view(np.float32).reshape(-1, 2).T
    return Entries(np.abs(signed[1:]), np.signbit(signed[1:]), confidence)
