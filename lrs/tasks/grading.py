"""Whether a response gives the gold answer."""

import re
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.tasks import answers, custom
from lrs.tasks.symbolic import verifier

OUTCOMES = ("correct", "wrong", "truncated", "timeout")


class Grade(NamedTuple):
    outcome: str
    """one of `OUTCOMES`"""
    extracted: str | None = None
    credit: float = 0.0
    """in [0, 1]; between them only from the user's own function"""

    @property
    def correct(self) -> bool:
        return self.outcome == "correct"

    @classmethod
    def of(cls, credit: float, extracted: str | None = None) -> Grade:
        return cls("correct" if credit >= 0.5 else "wrong", extracted, float(credit))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .*$")


def _grade_maths(text: str, gold: str) -> Grade:
    gold_value = answers.as_number(gold)
    found = text if text == gold else answers.maths_answer(text, numeric=gold_value is not None)
    if not found or found == gold:
        return Grade.of(bool(found), found)
    if gold_value is not None and (value := answers.as_number(found)) is not None:
        # Six decimals, as in math-verify, but never a large share of a small answer.
        return Grade.of(abs(value - gold_value) <= min(Fraction(1, 10**6), abs(gold_value) / 10**4), found)
    if gold_value is not None:
        gold = f"\\frac{{{gold_value.numerator}}}{{{gold_value.denominator}}}" if "/" in gold else _digits(gold_value)
    equal = verifier.equal(gold.strip("$"), found.strip("$"))
    return Grade("timeout", found) if equal is None else Grade.of(equal, found)


def _digits(value: Fraction) -> str:
    return str(value.numerator if value.denominator == 1 else float(value))


def _grade_choice(text: str, gold: str) -> Grade:
    letter = answers.as_letter(gold if len(gold) > 3 else gold.upper())
    if letter is None:
        raise LRSError(f"the choice grader needs gold letters from A to J; got {gold!r:.40}")
    found = answers.choice_answer(text)
    return Grade.of(found == letter, found)


def _grade_exact(text: str, gold: str) -> Grade:
    found = answers.exact_answer(text)
    return Grade.of(_plain(found) == _plain(gold), found)


def _grade_by_gold(text: str, gold: str) -> Grade:
    return (_grade_choice if answers.as_letter(gold) else _grade_maths)(text, gold)


BUILT_IN = {"auto": _grade_by_gold, "math": _grade_maths, "choice": _grade_choice, "exact": _grade_exact}


class Grader:
    """A built-in grader by name, or a function `(response, answer)` that returns a bool or a number in [0, 1]."""

    def __init__(self, kind: str | custom.GradingFunction = "auto") -> None:
        self.name = kind if isinstance(kind, str) else None
        self._built_in = BUILT_IN.get(kind) if isinstance(kind, str) else None
        self._function: custom.GradingFunction | None
        if callable(kind):
            self._function, self._identity = kind, custom.identity(kind)
        elif kind in BUILT_IN:
            self._function, self._identity = None, kind
        elif ":" in kind:
            self._function, self._identity = custom.load(kind)
        else:
            known = ", ".join(BUILT_IN)
            raise LRSError(f"the grader must be {known}, FILE.py:FUNCTION or MODULE:FUNCTION; got {kind!r}")

    @property
    def identity(self) -> str:
        """A built-in's name, or the function's name and a hash of its code. It holds no path."""
        return self._identity

    def stated_answer(self, response: str, question: str) -> str | None:
        """The final answer, found without the gold, for a vote. The user's own function votes as `exact` does."""
        text, grade = answers.after_reasoning(response), self._built_in
        has_options = re.search(r"^\(?A[).] .*\n+\(?B[).] ", question, re.MULTILINE)
        if grade is _grade_choice or (grade is _grade_by_gold and has_options):
            return answers.choice_answer(text)
        if grade in (_grade_maths, _grade_by_gold):
            return answers.final_maths(text)
        return _plain(answers.exact_answer(text)) or None

    def __call__(self, response: str, answer: str, truncated: bool = False) -> Grade:
        if truncated:
            return Grade("truncated")
        if self._built_in:
            return self._built_in(answers.after_reasoning(response), answer.strip())
        assert self._function
        try:
            credit = self._function(response, answer)
        except Exception as error:  # the user's code may raise anything
            raise LRSError(f"the grader failed on answer {answer!r:.40}: {error!r}") from error
        if not (isinstance(credit, Real) or credit in (True, False)) or not 0 <= credit <= 1:
            raise LRSError(f"the grader must return a bool or a number in [0, 1]; got {credit!r:.40}")
        return Grade.of(credit)
