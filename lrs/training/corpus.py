"""Trace stores split by problem, and streamed one shard at a time."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lrs.errors import LRSError
from lrs.tasks.problems import family_key
from lrs.training.store import StoredTrace, TraceStore


class Example(NamedTuple):
    trace: StoredTrace
    states: Tensor
    sentences: Tensor


def is_usable(trace: StoredTrace) -> bool:
    """A time-out says nothing about the answer. A truncated trace failed to give one, so it counts."""
    return trace.outcome != "timeout" and trace.states > 0


def choose_validation(store: TraceStore, share: float, seed: int) -> frozenset[int]:
    """The families of problems to hold out: `share` of those that were ever solved, and of the others."""
    solved: dict[int, bool] = {}
    labels, truncated = set(), 0
    for trace in filter(is_usable, store.traces()):
        family = family_key(trace.problem)
        solved[family] = solved.get(family, False) or trace.label >= 0.5
        labels.add(trace.label >= 0.5)
        truncated += trace.outcome == "truncated"
    if labels == {True}:
        raise LRSError("every trace is right, so there is nothing to learn from: use harder problems, or sample")
    if len(labels) < 2:
        raise LRSError(
            f"every trace is wrong ({truncated} were cut off), so there is nothing to learn from: "
            "use easier problems or a higher `max_tokens`, and check the answers with lrs problems"
        )
    chance, held_out = random.Random(seed), []
    for outcome in (True, False):
        families = sorted(family for family, is_solved in solved.items() if is_solved == outcome)
        held_out += chance.sample(families, min(max(1, round(share * len(families))), max(len(families) - 1, 0)))
    if not held_out:
        raise LRSError(f"{len(solved)} distinct problems are too few to hold any out for validation: add more")
    return frozenset(held_out)


class Corpus:
    def __init__(self, stores: Sequence[TraceStore], held_out: frozenset[int]) -> None:
        self.stores, self.held_out = stores, held_out

    def is_held_out(self, problem: str) -> bool:
        return family_key(problem) in self.held_out

    def traces(self, validation: bool) -> Iterator[StoredTrace]:
        every = (trace for store in self.stores for trace in store.traces())
        return (trace for trace in every if is_usable(trace) and self.is_held_out(trace.problem) == validation)

    def shards(self, validation: bool, shuffle: bool = False) -> Iterator[list[Example]]:
        """Several stores take turns, shard by shard, so that each list mixes them all."""
        count = max(store.shard_count for store in self.stores)
        for index in torch.randperm(count).tolist() if shuffle else range(count):
            examples: list[Example] = []
            for shard in (store.read(index) for store in self.stores if index < store.shard_count):
                sizes = [trace.states for trace in shard.traces]
                examples += map(
                    Example, shard.traces, shard.states.split(sizes), shard.sentences.split(sizes), strict=True
                )
            if kept := [e for e in examples if is_usable(e.trace) and self.is_held_out(e.trace.problem) == validation]:
                yield kept

    def examples(self, validation: bool) -> Iterator[Example]:
        return (example for shard in self.shards(validation) for example in shard)


def row_batches(columns: Sequence[Tensor], size: int, shuffle: bool) -> Iterator[list[Tensor]]:
    order = torch.randperm(len(columns[0])) if shuffle else torch.arange(len(columns[0]))
    for rows in order.tensor_split(-(-len(order) // size)):
        yield [column[rows] for column in columns]


def moments(parts: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each column of a stream of rows."""
    count, total, squares = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for part in parts:
        rows = part.double()
        count, total, squares = count + len(rows), total + rows.sum(0), squares + rows.square().sum(0)
    mean = total / count
    return mean.float(), (squares / count - mean.square()).clamp_min(0).sqrt().float()
