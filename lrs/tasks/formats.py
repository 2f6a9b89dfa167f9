"""Rows from JSON, JSON Lines, CSV, TSV, Parquet, plain lines or a Hub dataset."""

import csv
import io
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lrs.errors import LRSError
from lrs.tasks.cells import Column, Row, column_key

type Source = str | os.PathLike[str] | Iterable[Any]
"""a file, a Hub dataset, or rows in memory"""

MAX_BYTES = 2**31
MAX_LINE = 2**24
"""characters in a line, or in a cell of a file that need not have lines"""
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",\t;|"
_VISIBLE = re.compile(r"\S")
_FILLER = re.compile(r"[-\s]*|\s*[(\[][a-z%$ ]{2,12}[)\]]\s*")
"""a cell of a row that is empty, a rule, or the columns' units"""


def read_rows(source: Source, columns: Sequence[Column], allow_lines: bool = False) -> Iterator[Row]:
    """`columns` mark a header row. With `allow_lines`, each line of a .txt file without one is the first column."""
    if not isinstance(source, str | os.PathLike):
        rows: Any = [source] if isinstance(source, dict) else source
        rows = rows.to_dict("records") if hasattr(rows, "iloc") else rows  # a DataFrame would give its column names
        return _records({columns[0].names[0]: row} if allow_lines and isinstance(row, str) else row for row in rows)
    path = Path(source).expanduser()
    if not path.exists():
        return _dataset_rows(os.fspath(source))
    if path.is_dir():
        raise LRSError("this is a folder; name a file in it")
    if path.stat().st_size > MAX_BYTES:
        raise LRSError(f"the file is larger than the limit of {MAX_BYTES // 2**30} GiB; split it")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".xml", ".gz", ".zip"):
        raise LRSError(f"{path.suffix} files are not read; save it as CSV, JSON Lines or Parquet")
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = path.read_text(encoding="utf-8-sig")
    if fenced := re.match(r"(\s*)```\w*\n", text):  # copied from a chat; blank lines keep the numbering
        text = f"{fenced[1]}\n{text[fenced.end() :].rstrip().removesuffix('```')}"
    is_array = re.match(r"\s*\[\s*\{", text)
    if not (is_array or suffix == ".json") and (long := re.search(rf"(?m)^.{{{MAX_LINE + 1}}}", text)):
        raise _too_long(f"line {text.count('\n', 0, long.start()) + 1}")
    if is_array or suffix in (".json", ".jsonl", ".ndjson") or re.match(r"\s*\{", text):
        return _json_rows(text, columns)
    csv.field_size_limit(MAX_BYTES - 1)
    if allow_lines and suffix == ".txt" and not _has_header(text, columns):
        lines = enumerate(text.split("\n"), 1)
        return (Row(f"line {number}", {columns[0].names[0]: line}) for number, line in lines if line.strip())
    return _delimited_rows(text, columns)


def _too_long(place: str) -> LRSError:
    return LRSError(f"{place} is longer than the limit of {MAX_LINE:,} characters")


def _named(place: str, pairs: Iterable[tuple[Any, Any]], delimiter: str = "") -> Row:
    """The fields of a nested object are cells too, as in `reward_model.ground_truth`."""
    cells: dict[str, Any] = {}
    for name, cell in pairs:
        if isinstance(cell, str) and len(cell) > MAX_LINE:
            raise _too_long(place)
        key = column_key(name)
        if key and cells.setdefault(key, cell) != cell and cell == cell:
            raise LRSError(f"{place}: two columns are named {key}")
        if isinstance(cell, dict):
            cells.update((f"{key}.{column_key(field)}", inner) for field, inner in cell.items())
    return Row(place, cells, delimiter)


def _records(records: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise LRSError(f"record {number} is not an object with named fields")
        yield _named(f"record {number}", record.items())


def _matches(names: Iterable[Any], columns: Sequence[Column]) -> int:
    keys = [column_key(name) for name in names]
    return sum(bool(column.present(keys)) for column in columns)


def _unwrapped(whole: dict[str, Any], columns: Sequence[Column]) -> Any:
    """A file's only object is a row, unless it is a wrapper around the rows, such as {"data": [...]}."""
    lists = [inner for inner in whole.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
    tables = [inner for inner in lists if _matches(inner[0], columns) > _matches(whole, columns)]
    if len(tables) > 1:
        raise LRSError("it holds several lists of rows: save each as a file of its own")
    return tables[0] if tables else lists[0] if len(lists) == 1 and not _matches(whole, columns) else whole


def _json_rows(text: str, columns: Sequence[Column]) -> Iterator[Row]:
    """One document or many, so both JSON and JSON Lines. Numbers stay as they were written."""
    decoder, line, position = json.JSONDecoder(parse_float=str, parse_int=str), 1, 0
    is_first = True
    while found := _VISIBLE.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise LRSError(f"line {line}: this is not valid JSON ({cause})") from None
        if isinstance(value, dict) and is_first and not _VISIBLE.search(text, position):
            value = _unwrapped(value, columns)
        is_first = False
        if isinstance(value, dict):
            yield _named(f"line {line}", value.items())
        elif isinstance(value, list):
            yield from _records(value)
        else:
            raise LRSError(f"line {line}: this is not an object with named fields")
        line += text.count("\n", found.start(), position)


def _find_header(text: str, columns: Sequence[Column]) -> tuple[str, int]:
    """The delimiter and row that name the most wanted columns; the earliest and widest of equals."""
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text[: 2**20]), delimiter=delimiter, skipinitialspace=True)
        for index, cells in enumerate(itertools.islice(reader, HEADER_SEARCH_ROWS)):
            candidates.append((_matches(cells, columns), len(cells) > 1, -index, len(cells), delimiter))
    *_, negated_index, _, delimiter = max(candidates, default=(0, False, 0, 0, ","))
    return delimiter, -negated_index


def _has_header(text: str, columns: Sequence[Column]) -> bool:
    """A request may begin "Question, ...", so one name counts only in a first line of nothing but names."""
    delimiter, index = _find_header(text, columns)
    lines = csv.reader(io.StringIO(text[: 2**20]), delimiter=delimiter, skipinitialspace=True)
    cells: list[str] = next(itertools.islice(lines, index, None), [])
    return _matches(cells, columns) > (
        0 if index == 0 and all(re.fullmatch(r"\s*\w*\s*", cell) for cell in cells) else 1
    )


def _reader(text: str, delimiter: str) -> Any:
    options: Any = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    if delimiter == "\t":
        try:
            deque(csv.reader(io.StringIO(text), **options), maxlen=0)
        except csv.Error:  # tab-separated text is often not quoted at all, and a cell may begin with a quotation
            options["quoting"] = csv.QUOTE_NONE
    return csv.reader(io.StringIO(text), **options)


def _delimited_rows(text: str, columns: Sequence[Column]) -> Iterator[Row]:
    delimiter, header_index = _find_header(text, columns)
    reader = _reader(text, delimiter)
    line = 1
    try:
        header: list[str] = next(itertools.islice(reader, header_index, None), [])
        line = reader.line_num + 1
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise LRSError(f"{place}: it has more cells than the header; quote cells that contain {delimiter!r}")
            if not all(map(_FILLER.fullmatch, cells)) and cells != header:
                yield _named(place, itertools.zip_longest(header, cells, fillvalue=""), delimiter)
    except csv.Error as error:
        raise LRSError(f"line {line}: a quotation mark is out of place ({error})") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        yield from _records(record for batch in batches for record in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise LRSError(f"this is not a readable Parquet file ({error})") from None


def _dataset_rows(source: str) -> Iterator[Row]:
    """`owner/name`, then optionally `:split` or `:config:split`."""
    name, *parts = source.split(":")
    is_file_name = Path(name).suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or is_file_name or len(parts) > 2:
        raise LRSError("no such file (a Hub dataset is named owner/name:split)")
    try:
        from datasets import load_dataset
    except ImportError:
        raise LRSError("reading Hub datasets needs the datasets extra: pip install datasets") from None
    try:
        splits = load_dataset(name, *parts[:-1])
    except (OSError, ValueError) as error:
        raise LRSError(f"no such file, and the Hub did not give it as a dataset ({error})") from None
    split = parts[-1] if parts else next(iter(splits)) if len(splits) == 1 else None
    if split not in splits:
        raise LRSError(f"choose a split, as in {name}:SPLIT; it has {', '.join(splits)}")
    return _records(splits[split])
