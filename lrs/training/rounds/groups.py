"""The graded samples of one problem, and how far each is to be copied or avoided."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor

from lrs.engines.protocol import Completion
from lrs.tasks.grading import Grader

LENGTH_COST = 0.2
"""the largest share of its credit that an answer loses for being long, so a right one always beats a wrong one"""


class Attempt(NamedTuple):
    ids: list[int]
    credit: float
    advantage: float
    states: Tensor
    """at the layer, before any correction, of each token but the last"""


class Group(NamedTuple):
    prompt: list[int]
    attempts: list[Attempt]


def credits(completions: Sequence[Completion], answer: str, grader: Grader) -> list[float | None]:
    """None where grading timed out, which says nothing about the answer."""
    grades = [grader(completion.text, answer, completion.truncated) for completion in completions]
    return [None if grade.outcome == "timeout" else grade.credit for grade in grades]


def compared(completions: Sequence[Completion], earned: Sequence[float | None]) -> Group | None:
    """Each distinct sample with its advantage. None if all earned the same, and so teach nothing.

    Advantages are divided by the mean reward: a problem that is seldom solved counts as much as an easy one.
    """
    counts = Counter(
        (tuple(completion.token_ids or ()), credit)
        for completion, credit in zip(completions, earned, strict=True)
        if credit is not None
    )
    if len({credit for _, credit in counts}) < 2:
        return None
    longest = max(len(ids) for ids, _ in counts)
    rewards = {(ids, credit): credit * (1 - LENGTH_COST * len(ids) / longest) for ids, credit in counts}
    total = sum(count * rewards[key] for key, count in counts.items())
    states = {tuple(made.token_ids or ()): cast(Tensor, made.states) for made in completions}
    attempts = [
        Attempt(list(ids), credit, count * (rewards[ids, credit] / total - 1 / counts.total()), states[ids])
        for (ids, credit), count in counts.items()
        if len(ids) > 1  # the first token is never steered
    ]
    return Group(completions[0].prompt_ids or [], attempts) if attempts else None
