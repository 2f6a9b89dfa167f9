"""A whole table, with messages that name the file and the row."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lrs.errors import LRSError
from lrs.tasks.cells import Column, Row
from lrs.tasks.formats import Source, read_rows

_SUMMARY = re.compile(
    r"(?:(?P<total>(?:grand |sub-? ?)?totals?)(?: [a-z]+)?|sum|average|mean|count):?(?: \(?\d+ [a-z]+\)?)?", re.I
)
_FIGURE = re.compile(r"[-+]?[$€£%\d\s.,'()]*|=[A-Z]+\(.*\)")


class Table(NamedTuple):
    source: str
    rows: list[Row]

    def map[Item](self, convert: Callable[..., Item], *others: Iterable[Any]) -> list[Item]:
        """`convert(row, *others' items)` for every row, or name the first that is malformed."""
        items = []
        for row, *more in zip(self.rows, *others, strict=True):
            try:
                items.append(convert(row, *more))
            except LRSError as error:
                raise LRSError(f"{self.source}: {row.place}: {error}") from None
        return items


def _is_summary(row: Row, columns: Sequence[Column]) -> bool:
    """A spreadsheet's closing row: one word such as "Total", and otherwise figures."""
    cells = {name: "" if cell is None else str(cell).strip() for name, cell in row.cells.items()}
    words = [cell for cell in cells.values() if not _FIGURE.fullmatch(cell)]
    if len(words) != 1 or not (label := _SUMMARY.fullmatch(words[0])):
        return False
    # "Sum" may be a real row's topic or answer, if the row has its problem.
    return bool(label["total"]) or any(cells[name] in ("", words[0]) for name in columns[0].present(cells))


def read_table(source: Source, columns: Sequence[Column], allow_lines: bool = False) -> Table:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the list"
    try:
        rows = list(read_rows(source, columns, allow_lines))
    except UnicodeDecodeError:
        raise LRSError(f"{name} is not UTF-8 text: save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')") from None
    except LRSError as error:
        raise LRSError(f"{name}: {error}") from None
    while len(rows) > 1 and _is_summary(rows[-1], columns):
        rows.pop()
    if not rows:
        raise LRSError(f"{name} has no rows")
    return Table(name, rows)


def read_items[Item](source: str, columns: Sequence[Column], convert: Callable[[Row], Item]) -> list[Item]:
    return read_table(source, columns).map(convert)
