"""Tables of responses that users already have: to grade, or to train on."""

from dataclasses import dataclass

from lrs.errors import LRSError
from lrs.tasks.grading import Grade, Grader
from lrs.tasks.problems import ANSWER, PROBLEM, gold_answer, problem_text
from lrs.tasks.tables import Column, Row, cell_of, read_items, reply_of, text_of

RESPONSE = Column("response", ("response", "completion", "output", "generation", "trace"))
LABEL = Column("label", ("label", "correct", "is_correct", "reward"), has_flag=False)
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class LabelledTrace:
    problem: str
    response: str
    grade: Grade


def _is_truncated(row: Row) -> bool:
    flag = text_of(row.cells.get("truncated")).casefold()
    return flag in ("true", "yes", "1") or row.cells.get("finish_reason") == "length"


def read_label(text: str) -> float:
    try:
        label = TRUTH[text.casefold()] if text.casefold() in TRUTH else float(text)
    except ValueError:
        label = -1
    if not 0 <= label <= 1:
        raise LRSError(f"a label must be true, false or a number in [0, 1] such as 0.5; got {text!r:.40}")
    return label


def grade_table(
    source: str, grader: Grader, response_column: str | None = None, answer_column: str | None = None
) -> list[Grade]:
    response, answer = RESPONSE._replace(chosen=response_column), ANSWER._replace(chosen=answer_column)
    return read_items(
        source,
        [response, answer],
        lambda row: grader(reply_of(row, response), gold_answer(row, answer)[0], _is_truncated(row)),
    )


def read_traces(
    source: str, grader: Grader, problem_column: str | None = None, answer_column: str | None = None
) -> list[LabelledTrace]:
    """Rows of problem, response and label. Without a label, the response is graded against the answer."""
    problem, answer = PROBLEM._replace(chosen=problem_column), ANSWER._replace(chosen=answer_column)

    def convert(row: Row) -> LabelledTrace:
        text = reply_of(row, RESPONSE)
        if LABEL.present(row.cells) or not answer.present(row.cells):
            grade = Grade("truncated") if _is_truncated(row) else Grade.of(read_label(cell_of(row, LABEL)))
        else:
            grade = grader(text, gold_answer(row, answer)[0], _is_truncated(row))
        return LabelledTrace(problem_text(row, problem), text, grade)

    return read_items(source, [problem, RESPONSE], convert)
