"""Forced-choice items, and reading a file of them."""

import re
import string
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.tasks.problems import ANSWER, PROBLEM
from lrs.tasks.tables import Column, Row, cell_of, read_items, text_of

TRACKS = ("T1", "T2", "T3", "T4", "T5", "T6")
PATH_TRACK = "T6"
TRACK, HINT = Column("track", ("track",), has_flag=False), Column("hint", ("hint",), has_flag=False)
LETTERS = string.ascii_uppercase[:10]


class Item(NamedTuple):
    track: str
    question: str
    options: list[str]
    answer: str
    """the right option's letter"""
    hint: str = ""

    def text(self) -> str:
        return "\n".join([self.question, *(f"({a}) {b}" for a, b in zip(LETTERS, self.options, strict=False))])


def track_of(row: Row) -> str:
    name = cell_of(row, TRACK)
    if (track := "T" + re.sub(r"^t(?:rack)?\s*", "", name.casefold())) not in TRACKS:
        raise LRSError(f"the track must be one of {', '.join(TRACKS)}; got {name!r:.40}")
    return track


def _options(row: Row) -> list[str]:
    listed = row.cells.get("choices", row.cells.get("options"))
    if listed is not None:
        return [text_of(option) for option in (listed if isinstance(listed, list) else text_of(listed).split("|"))]
    cells = {name.removeprefix("option_").removeprefix("choice_"): cell for name, cell in row.cells.items()}
    options = [text_of(cells.get(letter)) for letter in LETTERS.lower()]
    while options and not options[-1]:
        options.pop()
    return options


def _item(row: Row) -> Item:
    track, options, answer = track_of(row), _options(row), cell_of(row, ANSWER._replace(has_flag=False))
    if not 2 <= len(options) <= len(LETTERS) or not all(options):
        raise LRSError("an item needs 2 to 10 options: a choices column (a list, or 'x | y'), or columns A, B, ...")
    named = [LETTERS[index] for index, option in enumerate(options) if option.casefold() == answer.casefold()]
    letters = {*named, *({answer.strip("()").upper()} & set(LETTERS[: len(options)]))}
    if len(letters) != 1:
        raise LRSError(f"the answer must be the letter or the text of exactly one option; got {answer!r:.40}")
    question = cell_of(row, PROBLEM._replace(has_flag=False))
    return Item(track, question, options, letters.pop(), cell_of(row, HINT, required=track == PATH_TRACK))


def read_item_file(source: str) -> list[Item]:
    return read_items(source, [TRACK, PROBLEM, ANSWER], _item)
