"""Whether a response gives the gold answer."""

import re
from numbers import Real
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.tasks import comparison, custom, votes
from lrs.tasks.reasoning import final_part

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


BUILT_IN = {
    "auto": comparison.by_type,
    "math": comparison.by_value,
    "choice": comparison.by_choice,
    "exact": comparison.by_exact_text,
}

type GraderLike = str | custom.GradingFunction


class Grader:
    """A built-in grader by name, or a function `(response, answer)` that returns a bool or a number in [0, 1]."""

    def __init__(self, kind: GraderLike = "auto") -> None:
        self.name = kind if isinstance(kind, str) else None
        self.is_built_in = self.name in BUILT_IN
        self._built_in = BUILT_IN.get(kind) if isinstance(kind, str) else None
        self._function: custom.GradingFunction | None
        self.identity: str
        """a built-in's name, or the function's name and a hash of its code. It holds no path"""
        if callable(kind):
            self._function, self.identity = kind, custom.identity(kind)
        elif kind in BUILT_IN:
            self._function, self.identity = None, kind
        elif ":" in kind:
            self._function, self.identity = custom.load(kind)
        else:
            known = ", ".join(BUILT_IN)
            raise LRSError(f"the grader must be {known}, FILE.py:FUNCTION or MODULE:FUNCTION; got {kind!r}")

    def stated_answer(self, response: str, question: str) -> str | None:
        """The final answer, found without the gold, for a vote. The user's own function votes as `exact` does."""
        if not (text := final_part(response)):
            return None
        has_options = re.search(r"^\(?A[).] .*\n+\(?B[).] ", question, re.MULTILINE)
        if self.name == "choice" or (self.name == "auto" and has_options):
            return comparison.stated_letter(text)
        if self.name in ("auto", "math"):
            return votes.stated_value(text, question)
        return comparison.plain(comparison.stated_text(text)) or None

    def __call__(self, response: str, answer: str | float, truncated: bool = False) -> Grade:
        if truncated or (text := final_part(response)) is None:
            return Grade("truncated")
        answer = str(answer)
        if self._built_in:
            is_equal, extracted = self._built_in(text, answer.replace("\u2212", "-").strip())
            return Grade("timeout", extracted) if is_equal is None else Grade.of(is_equal, extracted)
        assert self._function
        try:
            credit = self._function(response, answer)
        except Exception as error:  # the user's code may raise anything
            raise LRSError(f"the grader failed on answer {answer!r:.40}: {error!r}") from error
        if not (isinstance(credit, Real) or credit in (True, False)) or not 0 <= credit <= 1:
            raise LRSError(f"the grader must return a bool or a number in [0, 1]; got {credit!r:.40}")
        return Grade.of(credit)
