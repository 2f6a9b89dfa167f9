"""Rows as data sets nest them (chats, instructions, bodies), laid out as plain cells."""

import contextlib
import json
import re
import warnings
from typing import Any

from lrs.errors import LRSError, LRSWarning
from lrs.tasks.cells import Column, Row, cell_of, text_of

PROBLEM = Column("problem", ("problem", "question", "input", "prompt"))
CHATS = ("messages", "conversations", "conversation")
REPLY = "assistant"
"""the cell that takes a chat's last reply"""
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def any_layout(problem: Column) -> Column:
    """For finding a header: every name that may hold the problem."""
    return problem._replace(names=(*problem.names, "instruction", *CHATS))


def _turns(cell: Any) -> list[tuple[str, str]] | None:
    """The role and text of each message, if the cell is a chat."""
    if isinstance(cell, str) and cell.startswith("[{"):  # a chat in a CSV file
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
        if isinstance(cell, str) and re.match(r"\[\{'(?:role|content|from)':", cell):
            raise LRSError("a chat is written in Python's notation: save the file as JSON Lines or Parquet")
    if not (cell and isinstance(cell, list) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in cell)):
        return None
    turns = []
    for message in cell:
        role, content = str(message.get("role", message.get("from"))), message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else [content]
        if any(isinstance(part, dict) and not isinstance(part.get("text"), str) for part in parts):
            raise LRSError("a message has a part that is not text")
        text = "\n".join(text_of(part["text"] if isinstance(part, dict) else part) for part in parts)
        turns.append((_ROLES.get(role.casefold(), role.casefold()), text))
    return turns


def _from_chat(turns: list[tuple[str, str]]) -> tuple[str, str]:
    """The user's message and the reply. Either may be missing."""
    roles = [role for role, _ in turns if role != "system"]
    if roles not in (["user"], ["assistant"], ["user", "assistant"]):
        raise LRSError(f"a chat must be one user message, and at most one reply; got {', '.join(roles):.80}")
    texts = dict(turns)
    if texts.get("system"):
        warnings.warn("system messages in the file are left out: give one with `system`", LRSWarning, stacklevel=1)
    return texts.get("user", ""), texts.get("assistant", "")


def flat(row: Row, *columns: Column) -> Row:
    """With text in place of the chats in `columns`, and of the other nestings that hold a problem."""
    cells = dict(row.cells)
    for name in {name for column in columns for name in column.present(cells)}:
        if turns := _turns(cells[name]):
            asked, reply = _from_chat(turns)
            cells[name] = reply if name not in columns[0].present(cells) or columns[0].role != "problem" else asked
            cells |= {REPLY: reply} if reply else {}
    if "question.stem" in cells:
        cells |= {"question": cells["question.stem"], "choices": cells.get("question.choices")}
    if PROBLEM.present(cells) in ([], ["input"]) and not columns[0].chosen:
        if instruction := text_of(cells.get("instruction")):
            first = instances[0] if isinstance(instances := cells.get("instances"), list) and instances else cells
            given = text_of(first.get("input")) if isinstance(first, dict) else ""
            cells["input"] = f"{instruction}\n\n{given}".strip()
        elif turns := next(filter(None, (_turns(cells.get(name)) for name in CHATS)), None):
            asked, reply = _from_chat(turns)
            cells |= {"prompt": asked} | ({REPLY: reply} if reply else {})
    return row._replace(cells=cells)


def problem_text(row: Row, column: Column) -> str:
    """After its body, unless one of the two already holds the other."""
    text = cell_of(row, column)
    body = text_of(row.cells.get("body")) if not column.chosen and "question" in row.cells else ""
    if not body:
        return text
    in_text, in_body = (f" {' '.join(re.findall(r'\w+|[-+*/=]', part.casefold()))} " for part in (text, body))
    return text if in_body in in_text else body if in_body.endswith(in_text) else f"{body} {text}"
