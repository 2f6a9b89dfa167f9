"""Tables of responses that users already have: to grade, or to train on."""

from dataclasses import dataclass

from lrs.errors import LRSError
from lrs.tasks.answers import after_reasoning
from lrs.tasks.cells import Column, Row, cell_of, reply_of, text_of
from lrs.tasks.comparison import stated_letter
from lrs.tasks.formats import Source
from lrs.tasks.golds import split_worked
from lrs.tasks.grading import Grade, Grader
from lrs.tasks.layouts import CHATS, PROBLEM, REPLY, any_layout, flat, problem_text
from lrs.tasks.numerals import as_number
from lrs.tasks.options import LETTERS, Options
from lrs.tasks.problems import ANSWER, OPTION_ANSWERS, Problem, answer_column_of, posed
from lrs.tasks.reasoning import final_part
from lrs.tasks.tables import read_table

RESPONSE = Column("response", ("response", "completion", "output", "generation", "trace", REPLY))
LABEL = Column("label", ("label", "correct", "is_correct", "reward"), has_flag=False)
TRUTH = dict.fromkeys(("true", "yes", "y", "correct"), 1.0) | dict.fromkeys(
    ("false", "no", "n", "incorrect", "wrong"), 0.0
)
UNFINISHED = ("length", "max_tokens", "error", "abort", "content_filter")


@dataclass(frozen=True)
class LabelledTrace:
    problem: str
    response: str
    grade: Grade


def _is_truncated(row: Row, response: str) -> bool:
    flag, reason = (text_of(row.cells.get(name)).casefold() for name in ("truncated", "finish_reason"))
    return bool(flag and read_label(flag)) or reason in UNFINISHED or final_part(response) is None


def read_label(text: str) -> float:
    number = as_number(text.replace(",", "."))  # below 1, a comma can only be a decimal mark
    label = float(number.value / (100 if number.is_percent else 1)) if number else TRUTH.get(text.casefold(), -1)
    if not 0 <= label <= 1:
        raise LRSError(f"a label must be true, false or a number in [0, 1] such as 0.5; got {text!r:.40}")
    return label


def _gold(row: Row, answer: Column) -> str:
    column = answer_column_of(row, answer, tuple(name for name in OPTION_ANSWERS if name not in LABEL.names))
    if not (gold := split_worked(cell_of(row, column))[0]):
        raise LRSError("the answer is empty")
    return gold


def _graded(row: Row, response: str, gold: str, options: Options | None, grader: Grader) -> Grade:
    grade = grader(response, gold, _is_truncated(row, response))
    if (
        options
        and grade.outcome == "wrong"
        and grader.name != "choice"
        and not stated_letter(after_reasoning(response))
    ):
        return grader(response, options.texts[LETTERS.index(gold)])  # the model may not have been shown letters
    return grade


def grade_table(
    source: Source, grader: Grader, response_column: str | None = None, answer_column: str | None = None
) -> list[Grade]:
    response, answer = RESPONSE._replace(chosen=response_column), ANSWER._replace(chosen=answer_column)
    table = read_table(source, [response._replace(names=(*response.names, *CHATS)), answer])
    table = table._replace(rows=table.map(lambda row: flat(row, response)))
    replies = table.map(lambda row: reply_of(row, response))
    problems = posed(table, table.map(_question), table.map(lambda row: _gold(row, answer)))
    return table.map(
        lambda row, reply, found: _graded(row, reply, found[0].answer, found[1], grader), replies, problems
    )


def _question(row: Row) -> str:
    """It decides the order of shuffled options."""
    return next((text_of(cell) for name in PROBLEM.present(row.cells) if isinstance(cell := row.cells[name], str)), "")


def read_traces(
    source: Source, grader: Grader, problem_column: str | None = None, answer_column: str | None = None
) -> list[LabelledTrace]:
    """Rows of problem, response and label. Without a label, the response is graded against the answer."""
    problem, answer = PROBLEM._replace(chosen=problem_column), ANSWER._replace(chosen=answer_column)

    def gold(row: Row) -> str:
        has_answer = answer_column_of(row, answer).present(row.cells)
        return _gold(row, answer) if has_answer and not LABEL.present(row.cells) else ""

    def trace(row: Row, found: tuple[Problem, Options | None]) -> LabelledTrace:
        text, (asked, options) = reply_of(row, RESPONSE), found
        if asked.answer:
            return LabelledTrace(asked.text, text, _graded(row, text, asked.answer, options, grader))
        grade = Grade("truncated") if _is_truncated(row, text) else Grade.of(read_label(cell_of(row, LABEL)))
        return LabelledTrace(asked.text, text, grade)

    table = read_table(source, [any_layout(problem), RESPONSE])
    table = table._replace(rows=table.map(lambda row: flat(row, problem, RESPONSE)))
    return table.map(trace, posed(table, table.map(lambda row: problem_text(row, problem)), table.map(gold)))
