"""A row of named cells, and finding the cell that plays a role."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from lrs.errors import LRSError


class Row(NamedTuple):
    place: str
    """such as "line 7", for messages"""
    cells: dict[str, Any]
    delimiter: str = ""
    """of the text table that it came from, if any"""


class Column(NamedTuple):
    """A column that a reader looks for."""

    role: str
    names: tuple[str, ...]
    chosen: str | None = None
    """the user's own name for it"""
    has_flag: bool = True
    """whether the argument `ROLE_column` can name it"""

    def present(self, names: Iterable[str]) -> list[str]:
        wanted = (column_key(self.chosen),) if self.chosen else self.names
        return [name for name in names if name in wanted]


def column_key(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def text_of(cell: Any) -> str:
    """A list that holds one value is that value."""
    if isinstance(cell, list) and all(item == cell[0] for item in cell[1:]):
        cell = cell[0] if cell else None
    if isinstance(cell, dict | list):
        raise LRSError(f"expected one text or number, got a {type(cell).__name__}: {cell!r:.60}")
    return "" if cell is None or cell != cell else str(cell).replace("\r\n", "\n").strip()


def cell_of(row: Row, column: Column, required: bool = True) -> str:
    """The text in the row's one column for this role."""
    names = column.present(row.cells)
    values = {text for name in names if (text := text_of(row.cells[name]))}
    if len(values) > 1:
        fix = f"choose one with `{column.role}_column`" if column.has_flag else "remove one"
        raise LRSError(f"columns {' and '.join(names)} differ: {fix}")
    if required and not names:
        looked_for = column.chosen or ", ".join(column.names)
        fix = f"name it with `{column.role}_column`" if column.has_flag else "add or rename one"
        raise LRSError(f"no {column.role} column (looked for {looked_for}; found {', '.join(row.cells):.200}): {fix}")
    if required and not values:
        raise LRSError(f"the {column.role} is empty")
    return next(iter(values), "")


def reply_of(row: Row, column: Column) -> str:
    """The column must exist, but an empty cell is a model's empty reply, not a malformed row."""
    return cell_of(row, column, required=not column.present(row.cells))
