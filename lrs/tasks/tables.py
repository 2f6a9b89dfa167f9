"""Rows of named cells from JSON, JSON Lines, CSV, TSV, Parquet or a Hub dataset."""

import csv
import io
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lrs.errors import LRSError

MAX_BYTES = 2**31
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",\t;|"


class Row(NamedTuple):
    place: str
    """such as "line 7", for messages"""
    cells: dict[str, Any]
    decimal_comma: bool = False
    """whether "1,250" might mean 1.25 here"""


class Column(NamedTuple):
    """A column that a reader looks for."""

    role: str
    names: tuple[str, ...]
    chosen: str | None = None
    """the user's own name for it"""
    has_flag: bool = True
    """whether `--ROLE-column` can name it"""

    def present(self, names: Iterable[str]) -> list[str]:
        wanted = (column_key(self.chosen),) if self.chosen else self.names
        return [name for name in names if name in wanted]


def column_key(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def text_of(cell: Any) -> str:
    if isinstance(cell, dict | list):
        raise LRSError(f"expected text or a number, got a {type(cell).__name__}")
    return "" if cell is None or cell != cell else str(cell).replace("\r\n", "\n").strip()


def cell_of(row: Row, column: Column, required: bool = True) -> str:
    """The text in the row's one column for this role."""
    names = column.present(row.cells)
    values = {text for name in names if (text := text_of(row.cells[name]))}
    if len(values) > 1:
        fix = f"choose one with --{column.role}-column" if column.has_flag else "remove one"
        raise LRSError(f"columns {' and '.join(names)} differ: {fix}")
    if required and not names:
        looked_for = column.chosen or ", ".join(column.names)
        fix = f"name it with --{column.role}-column" if column.has_flag else "add or rename one"
        raise LRSError(f"no {column.role} column (looked for {looked_for}; found {', '.join(row.cells):.200}): {fix}")
    if required and not values:
        raise LRSError(f"the {column.role} is empty")
    return next(iter(values), "")


def reply_of(row: Row, column: Column) -> str:
    """The column must exist, but an empty cell is a model's empty reply, not a malformed row."""
    return cell_of(row, column, required=not column.present(row.cells))


def read_items[Item](source: str, columns: Sequence[Column], convert: Callable[[Row], Item]) -> list[Item]:
    """Convert every row, or name the first that is malformed. `columns` mark a header row."""
    items = []
    try:
        for row in _rows(source, columns):
            try:
                items.append(convert(row))
            except LRSError as error:
                raise LRSError(f"{row.place}: {error}") from None
    except UnicodeDecodeError:
        raise LRSError(f"{source} is not UTF-8 text: save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')") from None
    except LRSError as error:
        raise LRSError(f"{source}: {error}") from None
    if not items:
        raise LRSError(f"{source} has no rows")
    return items


def _rows(source: str, columns: Sequence[Column]) -> Iterator[Row]:
    path = Path(source).expanduser()
    if not path.exists():
        return _dataset_rows(source)
    if path.is_dir():
        raise LRSError("this is a folder; name a file in it")
    if path.stat().st_size > MAX_BYTES:
        raise LRSError(f"the file is larger than the limit of {MAX_BYTES // 2**30} GiB; split it")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".xml", ".gz", ".zip"):
        raise LRSError(f"{path.suffix} files are not read; save it as CSV, JSON Lines or Parquet")
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    text = path.read_text(encoding="utf-8-sig")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text)
    return _json_rows(text) if is_json else _delimited_rows(text, columns)


def _named(place: str, pairs: Iterable[tuple[Any, Any]], decimal_comma: bool = False) -> Row:
    cells: dict[str, Any] = {}
    for name, cell in pairs:
        key = column_key(name)
        if key and cells.setdefault(key, cell) != cell and cell == cell:
            raise LRSError(f"{place}: two columns are named {key}")
    return Row(place, cells, decimal_comma)


def _records(records: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise LRSError(f"record {number} is not an object with named fields")
        yield _named(f"record {number}", record.items())


def _json_rows(text: str) -> Iterator[Row]:
    """One document or many, so both JSON and JSON Lines. Numbers stay as they were written."""
    decoder, line, position = json.JSONDecoder(parse_float=str, parse_int=str), 1, 0
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise LRSError(f"line {line}: this is not valid JSON ({cause})") from None
        if isinstance(value, dict):
            # A whole file that is one object around one list of records, such as {"data": [...]}.
            lists = [
                inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)
            ]
            if len(lists) == 1 and not text[: found.start()].strip() and not text[position:].strip():
                value = lists[0]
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
            keys = [column_key(cell) for cell in cells]
            matches = sum(bool(column.present(keys)) for column in columns)
            candidates.append((matches, len(cells) > 1, -index, len(cells), delimiter))
    *_, negated_index, _, delimiter = max(candidates, default=(0, False, 0, 0, ","))
    return delimiter, -negated_index


def _reader(text: str, delimiter: str) -> Any:
    options: Any = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    if delimiter == "\t":
        try:
            deque(csv.reader(io.StringIO(text), **options), maxlen=0)
        except csv.Error:  # tab-separated text is often not quoted at all, and a cell may begin with a quotation
            options["quoting"] = csv.QUOTE_NONE
    return csv.reader(io.StringIO(text), **options)


def _delimited_rows(text: str, columns: Sequence[Column]) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES - 1)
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
            if any(cell.strip() for cell in cells) and cells != header:
                yield _named(place, itertools.zip_longest(header, cells, fillvalue=""), delimiter == ";")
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
