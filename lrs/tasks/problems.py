"""Problems with gold answers, from a table or a preset."""

import hashlib
import os
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lrs.errors import LRSError
from lrs.tasks.answers import after_reasoning, last_box, statements
from lrs.tasks.cells import Column, Row, cell_of, text_of
from lrs.tasks.comparison import as_letter
from lrs.tasks.formats import Source
from lrs.tasks.golds import split_worked, with_plain_numbers
from lrs.tasks.layouts import PROBLEM, REPLY, any_layout, flat, problem_text
from lrs.tasks.numerals import as_number
from lrs.tasks.options import LETTERS, Options, choose, options_of
from lrs.tasks.tables import Table, read_table

ANSWER = Column("answer", ("answer", "target", "expected_answer", "final_answer", "correct_answer", "ground_truth"))
NESTED_ANSWERS = ("reward_model.ground_truth",)
OPTION_ANSWERS = (
    "answerkey",
    "answer_key",
    "correct_option",
    "answer_index",
    "answer_idx",
    "cop",
    "gold",
    "correct",
    "label",
)
"""in a row with options and no usual answer column"""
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
    """Equal for problems that differ only in case, spacing and punctuation. Bundles store it, so it cannot change."""
    return _hash(re.sub(r"[\s,?!:;'\"]|\.(?!\d)", "", text.casefold()))


def distinct_key(text: str) -> int:
    """For telling repeats apart: as `problem_key`, but punctuation among symbols counts, as in 5! and gcd(1,23)."""
    tokens = ["start", *re.findall(r"\d*\.?\d+|[^\W\d]+|\S", text.casefold()), "end"]
    is_word = [len(token) > 1 and token.isalpha() for token in tokens]
    kept = [
        token
        for n, token in enumerate(tokens)
        if token not in ",?!:;'\"." or not (is_word[n - 1] or (is_word[n + 1] and token not in "!'"))
    ]
    return _hash(" ".join(kept))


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


def answer_column_of(row: Row, answer: Column, option_answers: tuple[str, ...] = OPTION_ANSWERS) -> Column:
    """The usual names, or where the row has none of them, the first of the rarer ones."""
    if answer.chosen or answer.present(row.cells):
        return answer
    rare = [name for name in NESTED_ANSWERS + option_answers if name in row.cells]
    return answer._replace(names=(rare[0],)) if rare and (rare[0] in NESTED_ANSWERS or options_of(row)) else answer


def _shuffled(row: Row, answer: str, text: str) -> Row:
    """GPQA and SciQ list the wrong options apart, so mix the right one in, the same way every time."""
    is_wrong = re.compile(r"(?:incorrect_answer|distractor)_?\d+").fullmatch
    wrong = [option for name, cell in row.cells.items() if is_wrong(name) and (option := text_of(cell))]
    if not (wrong and answer):
        return row
    return row._replace(cells=row.cells | {"choices": sorted([answer, *wrong], key=lambda o: _hash(text + o))})


def posed(table: Table, texts: list[str], answers: list[str]) -> list[tuple[Problem, Options | None]]:
    """With any options listed under the text, and the answer as a letter or a plainly spelled number."""
    rows = table.map(_shuffled, answers, texts)
    answers = [
        answer if row is old else LETTERS[min(row.cells["choices"].index(answer), len(LETTERS) - 1)]
        for row, old, answer in zip(rows, table.rows, answers, strict=True)
    ]
    options, answers = choose(table._replace(rows=rows), answers)
    return [
        (Problem("\n".join([text, "", *found.lines()]) if found and not found.are_in(text) else text, answer), found)
        for text, found, answer in zip(texts, options, with_plain_numbers(table, answers), strict=True)
    ]


def _answer_and_solution(row: Row, column: Column, need_answer: bool) -> tuple[str, str]:
    column = answer_column_of(row, column)
    # An instruction's output is a solution to learn from, but nothing says that it is right enough to be a gold.
    names = [*SOLUTION.present(row.cells), REPLY, *(() if need_answer else ("output", "completion"))]
    cells = [cell[0] if isinstance(cell := row.cells.get(name), list) and cell else cell for name in names]
    solution = next((text for cell in cells if isinstance(cell, str) and (text := text_of(cell))), "")
    if not column.chosen and not column.present(row.cells):
        if solution == row.cells.get(REPLY) and len(solution.split()) == 1:
            return last_box(solution) or solution, ""
        stated = statements(after_reasoning(solution))[0]
        if stated.form == "enclosed" or (stated.form != "prose" and (as_number(stated.text) or as_letter(stated.text))):
            return stated.text, solution
    answer, worked = split_worked(cell_of(row, column, required=need_answer or bool(column.chosen)))
    if need_answer and not answer:
        raise LRSError("the answer is empty")
    return answer, solution or worked


def read_problems(
    source: Source,
    problem_column: str | None = None,
    answer_column: str | None = None,
    need_answers: bool = True,
) -> list[Problem]:
    """Read a file, a Hub dataset (`owner/name:split`), a preset or a list. An unneeded answer may be empty."""
    problem, answer = PROBLEM._replace(chosen=problem_column), ANSWER._replace(chosen=answer_column)
    if isinstance(source, str) and not os.path.isfile(source):
        source = PRESETS.get(source.lower(), source)
    elif isinstance(source, list) and source and all(isinstance(item, Problem) for item in source):
        return source
    table = read_table(source, [any_layout(problem), answer, SOLUTION], not (need_answers or problem_column))
    table = table._replace(rows=table.map(lambda row: flat(row, problem)))
    texts = table.map(lambda row: problem_text(row, problem))
    golds = table.map(lambda row: _answer_and_solution(row, answer, need_answers))
    problems = posed(table, texts, [gold for gold, _ in golds])
    return [replace(found, solution=solution) for (found, _), (_, solution) in zip(problems, golds, strict=True)]


def unseen(
    problems: Sequence[Problem], seen: Collection[int], limit: int | None, seed: int
) -> tuple[list[Problem], dict[str, int]]:
    """A seeded choice of distinct problems whose keys are not in `seen`, and what was left out."""
    if limit is not None and limit < 1:
        raise LRSError("limit must be at least 1")
    fresh = [problem for problem in problems if problem_key(problem.text) not in seen]
    distinct = list({distinct_key(problem.text): problem for problem in fresh}.values())
    if not distinct:
        raise LRSError(f"the bundle was trained or tuned on all {len(problems)} of these problems: use others")
    left_out = {"seen": len(problems) - len(fresh), "repeated": len(fresh) - len(distinct)}
    return random.Random(seed).sample(distinct, limit) if limit and limit < len(distinct) else distinct, left_out
