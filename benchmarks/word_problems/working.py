"""Worked solutions as chains of calculations, and finding such a chain for a known answer."""

from __future__ import annotations

import itertools
import math
import operator
import random
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple

NUMBER_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]
OPERATIONS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "//": operator.floordiv,
    "gcd": lambda left, right: Decimal(math.gcd(int(left), int(right))),
    "lcm": lambda left, right: Decimal(math.lcm(int(left), int(right))),
}


def written(number: Decimal) -> str:
    return f"{number.normalize():f}"


class Step(NamedTuple):
    left: Decimal
    operation: str
    right: Decimal

    @property
    def result(self) -> Decimal:
        return OPERATIONS[self.operation](self.left, self.right)

    def __str__(self) -> str:
        left, right = written(self.left), written(self.right)
        if self.operation in ("%", "//"):
            return f"{left} / {right} = {self.left // self.right} remainder {self.left % self.right}"
        if self.operation in ("gcd", "lcm"):
            name = "greatest common factor" if self.operation == "gcd" else "least common multiple"
            return f"the {name} of {left} and {right}, which is {written(self.result)}"
        return f"{left} {self.operation} {right} = {written(self.result)}"


def solution(problem: str, calculations: list[str], answer: str, chance: random.Random) -> str:
    """The first token is sampled unsteered, so the openings cover those that the model picks by itself."""
    name = re.match(r"(?!(?:The|There|In|If|It|On|At|An|Each|For|Some|After|How|What|One)\b)[A-Z][a-z]+", problem)
    openings = {
        "To solve it, calculate": 55,
        "Let's calculate": 6,
        "The answer comes from": 10,
        "There is a short way: calculate": 5,
        f"{name[0]}'s problem comes down to" if name else "We calculate": 24 if name else 3,
    }
    (opening,) = chance.choices(list(openings), list(openings.values()))
    return f"{opening} {', then '.join(calculations)}.\nAnswer: {answer}"


def _quantities(problem: str) -> list[Decimal]:
    words = {word: value for value, word in enumerate(NUMBER_WORDS) if value > 1} | {"dozen": 12, "twice": 2}
    found = re.findall(rf"\d[\d,]*(?:\.\d+)?|\b(?:{'|'.join(words)})\b", problem.lower())
    return [Decimal(words.get(text) or text.replace(",", "")) for text in found]


def _steps_between(first: Decimal, second: Decimal) -> Iterator[Step]:
    for left, operation, right in [
        *((first, sign, second) for sign in "+-*/"),
        (second, "-", first),
        (second, "/", first),
    ]:
        step = Step(left, operation, right)
        if right and step.result > 0 and step.result == round(step.result, 4):
            yield step


def _chains(start: Decimal, rest: tuple[Decimal, ...]) -> Iterator[list[Step]]:
    for step in _steps_between(start, rest[0]):
        yield from ([step, *tail] for tail in _chains(step.result, rest[1:])) if rest[1:] else ([step],)


def find_steps(problem: str, answer: Decimal) -> list[Step] | None:
    """A chain over the problem's numbers that gives the answer: with as many as possible, in reading order."""
    quantities = _quantities(problem)
    if len(quantities) > 5 or any(quantity != round(quantity, 4) for quantity in quantities):
        return None
    # With four numbers or more, a long chain hits the answer by luck too often.
    for count in (3, 2) if len(quantities) <= 3 else (2, 3):
        for start, *rest in itertools.permutations(quantities, count):
            for chain in _chains(start, tuple(rest)):
                if chain[-1].result == answer:
                    return chain
    return None
