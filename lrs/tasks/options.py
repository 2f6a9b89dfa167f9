"""A multiple-choice question's options, in the layouts that data sets use, and which of them an answer names."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lrs.errors import LRSError
from lrs.tasks.cells import Row, text_of
from lrs.tasks.numerals import as_number
from lrs.tasks.tables import Table

LETTERS = "ABCDEFGHIJ"
LISTS = ("choices", "options", "answer_choices", "answer_options", "endings", "candidates")
_COLUMN = re.compile(r"(?:option|choice|opt|op|answer|ending)_?([a-z]|\d\d?)|\(?([a-z])[).]?")
_QUOTED = r"'((?:[^'\\]|\\.)*)'|\"((?:[^\"\\]|\\.)*)\""


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]
    """the file's own, in lower case; else a, b, ..."""
    may_be_data: bool = False
    """columns a and b may as well be the terms of a sum"""

    def lines(self) -> list[str]:
        return [f"({letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False)]

    def are_in(self, question: str) -> bool:
        patterns = (rf"(?<!\w){line[1]} ?[).:]\s*{re.escape(line[4:])}" for line in self.lines())
        return all(text in question for text in self.texts) and all(re.search(p, question, re.I) for p in patterns)


def _label(text: Any) -> str:
    return re.sub(r"^(?:option|choice|answer)[ _]?|[\s().:\[\]]", "", str(text).casefold())


def _marked(text: str) -> list[str]:
    """The options of "a ) pea , b ) fig" or "1. pea 2. fig"; none unless the text opens with the first label."""
    for labels in ("abcdefghijk", range(1, 12)):
        if not (first := re.match(rf"(?i)([(\[]?) ?{labels[0]} ?([)\]:]|\.(?!\d))", text)):
            continue
        texts, rest = [], text[first.end() :]
        for label in labels[1:]:
            mark = rf"(?i)(?:\s?[,;|]\s*|\s){re.escape(first[1])} ?{label} ?{re.escape(first[2])}(?!(?<=\d\.)\d)"
            if not (found := re.search(mark, rest)):
                break
            texts.append(rest[: found.start()].strip())
            rest = rest[found.end() :]
        return [*texts, rest.strip()] if texts else []
    return []


def _parsed(text: str) -> Any:
    """The list or map that a text cell spells."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=str, parse_int=str)
    if re.fullmatch(rf"[\[{{](?:(?:{_QUOTED})[\s,:]*)+[\]}}]", text):  # as pandas writes them
        items = [re.sub(r"\\([\\'\"])", r"\1", single or double) for single, double in re.findall(_QUOTED, text)]
        return items if text.startswith("[") else dict(zip(items[::2], items[1::2], strict=False))
    if fields := re.findall(rf"'(text|label)': (?:array\()?(\[(?:(?:{_QUOTED})[\s,]*)+\])", text):
        return {name: _parsed(items) for name, items, *_ in fields}
    if marked := _marked(text):
        return marked
    if not text.startswith(("[", "{")) and (separator := next((sign for sign in "\n|;" if sign in text), None)):
        return text.split(separator)
    raise LRSError(f"cannot find 2 to 10 options in {text!r:.60}: write a JSON list, 'x | y' or '(A) x (B) y'")


def _pairs(cell: Any) -> list[tuple[Any, Any]]:
    """Each option's label, or None, and its text."""
    if isinstance(cell, dict) and isinstance(texts := cell.get("text"), list):
        labels = cell.get("label") or [None] * len(texts)
        if not isinstance(labels, list) or len(labels) != len(texts):
            raise LRSError("the options' labels and texts differ in number")
        return list(zip(labels, texts, strict=True))
    if isinstance(cell, dict) and all(len(_label(label)) <= 2 for label in cell):
        return list(cell.items())
    if not isinstance(cell, list):
        raise LRSError(f"the options must be a list, a map by letter, or text; got {cell!r:.40}")
    if all(isinstance(item, dict) for item in cell):
        # An object with neither field stands for its text, and is refused as such.
        return [(item.get("label", item.get("key")), item.get("text", item.get("value", item))) for item in cell]
    texts = [text_of(item) for item in cell]
    marked = _marked("\n".join(texts))
    is_labelled = len(marked) == len(texts) and all(map(str.endswith, texts, marked, strict=True))
    return [(None, text) for text in (marked if is_labelled else texts)]


def _from_columns(cells: dict[str, Any]) -> list[tuple[Any, Any]]:
    series = "abcdefghijk" if "a" in cells else [str(n) for n in range("0" not in cells, 12)]
    labels = list(itertools.takewhile(cells.__contains__, series))
    if len(labels) > 1 and len(labels) + 1 < len(series) and series[len(labels) + 1] in cells:
        raise LRSError(f"the options' columns skip {series[len(labels)].upper()}")
    return [(label, cells[label]) for label in labels] if len(labels) > 1 else []


def options_of(row: Row) -> Options | None:
    may_be_data = False
    if listed := [cell for name in LISTS if not _is_blank(cell := row.cells.get(name))]:
        pairs = _pairs(_parsed(listed[0].strip()) if isinstance(listed[0], str) else listed[0])
    else:
        names = [found for name in row.cells if (found := _COLUMN.fullmatch(name))]
        if not (pairs := _from_columns({name[1]: row.cells[name[0]] for name in names if name[1]})):
            pairs = _from_columns({name[2]: row.cells[name[0]] for name in names if name[2]})
            may_be_data = len(pairs) < 4
    if all(label is not None for label, _ in pairs):
        pairs.sort(key=lambda pair: _label(pair[0]).zfill(2))
    while pairs and not text_of(pairs[-1][1]):
        pairs.pop()
    texts = [text_of(text) for _, text in pairs]
    if texts and not may_be_data and not (2 <= len(texts) <= len(LETTERS) and all(texts)):
        raise LRSError(f"a question needs 2 to {len(LETTERS)} options, each with its text; got {texts!r:.80}")
    labels = [_label(LETTERS[n] if label is None else label) for n, (label, _) in enumerate(pairs)]
    return Options(texts, labels, may_be_data) if texts else None


def _is_blank(cell: Any) -> bool:
    return str(cell).strip().casefold() in ("", "nan", "none", "null", "n/a", "-", "[]", "{}")


def _readings(options: Options, answer: str) -> dict[str, int]:
    """The option that the answer names, under each way of reading it that names one."""
    found: dict[str, int] = {}
    number = as_number(answer) if re.match(r"[-\d.]+$", answer) else None
    with_text = re.fullmatch(r"\(?(\w) ?(?:[):]|\.(?!(?<=\d\.)\d))\s*(.+)", answer, re.DOTALL)
    for labels in (list(LETTERS.lower()[: len(options.texts)]), options.labels):
        if _label(answer) in labels:
            found["a label"] = labels.index(_label(answer))
    for index, text in enumerate(options.texts):
        if with_text and with_text[2] == text and with_text[1].upper() in (LETTERS[index], str(index + 1)):
            found["a label"] = index
    same = [n for n, text in enumerate(options.texts) if text == answer]
    same = same or [n for n, text in enumerate(options.texts) if text.casefold() == answer.casefold()]
    if same := same or [n for n, text in enumerate(options.texts) if number and as_number(text) == number]:
        found["an option's text"] = same[0]
    for first in (0, 1):
        if number and number.value.denominator == 1 and 0 <= number.value - first < len(options.texts):
            found[f"a position from {first}"] = int(number.value) - first
    return found


def choose(table: Table, answers: Sequence[str]) -> tuple[list[Options | None], list[str]]:
    """Each row's options, and its answer as a letter. A file's answers must all be readable in one and the same way."""
    options = table.map(options_of)
    readings = [
        _readings(found, answer) if found and answer else None for found, answer in zip(options, answers, strict=True)
    ]
    fitting = [set(found) for found in readings if found is not None]
    common = set.intersection(*fitting) if fitting else set()
    if 2 * sum(map(bool, fitting)) <= len(fitting) and fitting and not any("a label" in ways for ways in fitting):
        options = [None if found and found.may_be_data else found for found in options]
    if "a label" in common:
        common &= {"a label", "an option's text"}

    def letter(row: Row, found: Options | None, answer: str, named: dict[str, int] | None) -> str:
        if found is None or named is None:
            return answer
        # Letters and texts may be mixed in a file; positions may not.
        ways = {way: index for way, index in named.items() if not common or way in common}
        if len(set(ways.values())) > 1:
            doubt = " or ".join(f"{way} ({LETTERS[index]})" for way, index in ways.items())
            raise LRSError(
                f"the answer {answer!r:.40} may be {doubt}, and the other rows do not show which: "
                "write each answer as the letter of exactly one option, such as (A)"
            )
        if not common and not ways.keys() & {"a label", "an option's text"}:
            raise LRSError(
                "the answer must be an option's letter or text, or in every row a position that is counted alike; "
                f"got {answer!r:.40}"
            )
        return LETTERS[next(iter(ways.values()))]

    return options, table.map(letter, options, answers, readings)
