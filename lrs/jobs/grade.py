"""`lrs.grade`."""

from collections.abc import Sequence
from typing import Any

from lrs.errors import LRSError
from lrs.tasks.formats import Source
from lrs.tasks.grading import Grader, GraderLike
from lrs.tasks.responses import grade_table


def grade(
    response: Source,
    answer: str | float | Sequence[str | float] | None = None,
    grader: GraderLike = "auto",
    *,
    response_column: str | None = None,
    answer_column: str | None = None,
) -> Any:
    """A `Grade` of one response against its answer. Two lists, or a table of both columns, give a list of them."""
    if answer is None:
        return grade_table(response, Grader(grader), response_column, answer_column)
    texts: Any = [response] if isinstance(response, str) else response
    golds: Any = [answer] if isinstance(response, str) else answer
    if isinstance(golds, str | float | int) or len(texts) != len(golds):
        raise LRSError("`response` is a list, so `answer` must be a list of the same length")
    rows = [{"response": text, "answer": gold} for text, gold in zip(texts, golds, strict=True)]
    grades = grade_table(rows, Grader(grader))
    return grades[0] if isinstance(response, str) else grades
