"""Problems with gold answers, from a table or a preset."""

import hashlib
import os
import re
import string
from dataclasses import dataclass
from typing import Any

from lrs.errors import LRSError
from lrs.tasks.answers import last_box
from lrs.tasks.tables import Column, Row, cell_of, read_items, text_of

PROBLEM = Column("problem", ("problem", "question", "input", "prompt"))
ANSWER = Column("answer", ("answer", "target", "expected_answer", "final_answer", "correct_answer", "ground_truth"))
SOLUTION = Column("solution", ("solution", "reference_solution"))
PRESETS = {
    "math500": "HuggingFaceH4/MATH-500:test",
    "aime24": "HuggingFaceH4/aime_2024:train",
    "aime25": "math-ai/aime25:test",
    "amc23": "math-ai/amc23:test",
    "gpqa-diamond": "Idavidrein/gpqa:gpqa_diamond:train",
    "ineqmath": "AI4Math/IneqMath:dev",
}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)


def problem_key(text: str) -> int:
    """Equal for problems that differ only in case, spacing and sentence punctuation."""
    return _hash(re.sub(r"[\s,?!:;'\"]|\.(?!\d)", "", text.casefold()))


def family_key(text: str) -> int:
    """Also equal for word problems that differ only in their numbers, which must not straddle a split."""
    words = re.findall(r"[^\W\d]+", text.casefold())
    return _hash("".join(words)) if len(words) >= 8 else problem_key(text)


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str
    solution: str = ""
    """a worked solution, if the file has one"""


def gold_answer(row: Row, column: Column) -> tuple[str, str]:
    """The final answer, and the worked solution that it ends, if any (as in GSM8K)."""
    cell = cell_of(row, column)
    worked = re.fullmatch(r"(?:.*####|.*\nA:)(.*)", cell, re.DOTALL)
    answer = worked[1].strip() if worked else cell
    if not answer:
        raise LRSError("the answer is empty")
    if re.fullmatch(r"#(N/A|[A-Z/0]{3,5}[!?])", answer):
        raise LRSError(f"the answer is a spreadsheet's error, {answer}")
    if row.decimal_comma and re.fullmatch(r"-?[\d.]+,\d+", answer):
        raise LRSError(f"in a file with semicolons, {answer} may have a decimal comma: write 1.5 or 1500")
    return answer, re.sub(r"<<[^<>]*>>", "", cell) if worked else ""


def _with_choices(text: str, answer: str, cells: dict[str, Any]) -> tuple[str, str]:
    """List the options under the problem, and turn the answer into a letter."""
    wrong = [text_of(cell) for name, cell in cells.items() if re.fullmatch(r"incorrect_answer_\d+", name)]
    listed = cells.get("choices", cells.get("options"))
    if wrong:  # GPQA gives the right option first, so shuffle them, the same way every time
        options = sorted([answer, *wrong], key=lambda option: _hash(text + option))
    elif isinstance(listed, list) and listed:
        options = [text_of(option) for option in listed]
    else:
        return text, answer
    letters = list(string.ascii_uppercase[: len(options)])
    if len(options) > 10 or answer not in ("", *options, *letters):
        raise LRSError(f"with up to 10 choices, the answer must be a choice's letter or text; got {answer!r:.40}")
    lines = [f"({letter}) {option}" for letter, option in zip(letters, options, strict=True)]
    is_letter = not answer or (answer in letters and not wrong)
    return "\n".join([text, "", *lines]), answer if is_letter else letters[options.index(answer)]


def problem_text(row: Row, column: Column) -> str:
    text = cell_of(row, column)
    body = text_of(row.cells.get("body")) if not column.chosen and "question" in row.cells else ""
    return f"{body} {text}" if body else text


def read_problems(
    source: str | os.PathLike[str],
    problem_column: str | None = None,
    answer_column: str | None = None,
    need_answers: bool = True,
) -> list[Problem]:
    """Read a file, a Hub dataset (`owner/name:split`) or a preset. An answer that is not needed may be empty."""
    problem, answer = PROBLEM._replace(chosen=problem_column), ANSWER._replace(chosen=answer_column)

    def convert(row: Row) -> Problem:
        text = problem_text(row, problem)
        solutions = [cell for name in SOLUTION.present(row.cells) if isinstance(cell := row.cells[name], str)]
        solution = text_of(solutions[0]) if solutions else ""
        if not answer_column and not answer.present(row.cells) and (boxed := last_box(solution)):
            return Problem(text, boxed, solution)
        if not need_answers and not answer_column and not cell_of(row, answer, required=False):
            return Problem(*_with_choices(text, "", row.cells), solution)
        gold, worked = gold_answer(row, answer)
        return Problem(*_with_choices(text, gold, row.cells), solution or worked)

    name = os.fspath(source)
    return read_items(name if os.path.isfile(name) else PRESETS.get(name.lower(), name), [problem, answer], convert)
