"""Forced-choice items, and reading a file of them."""

import re
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.tasks.cells import Column, Row, cell_of
from lrs.tasks.layouts import PROBLEM
from lrs.tasks.options import LETTERS, Options, choose
from lrs.tasks.problems import ANSWER
from lrs.tasks.tables import read_table

TRACKS = ("T1", "T2", "T3", "T4", "T5", "T6")
PATH_TRACK = "T6"
TRACK, HINT = Column("track", ("track",), has_flag=False), Column("hint", ("hint",), has_flag=False)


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


def _item(row: Row, options: Options | None, letter: str) -> Item:
    if options is None or len(options.texts) < 2 or not all(options.texts):
        raise LRSError(
            "an item needs 2 to 10 options, one of them its answer: a choices column (a list, or 'x | y'), "
            "or columns A, B, ..."
        )
    if options.texts.count(options.texts[LETTERS.index(letter)]) > 1:
        raise LRSError("the right option is listed twice")
    track, question = track_of(row), cell_of(row, PROBLEM._replace(has_flag=False))
    return Item(track, question, options.texts, letter, cell_of(row, HINT, required=track == PATH_TRACK))


def read_item_file(source: str) -> list[Item]:
    table = read_table(source, [TRACK, PROBLEM, ANSWER])
    return table.map(_item, *choose(table, table.map(lambda row: cell_of(row, ANSWER._replace(has_flag=False)))))
