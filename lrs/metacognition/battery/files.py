"""Stored battery results: a map with a row for each model and track, and the files that it names."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from lrs.errors import LRSError
from lrs.files import write_json_lines
from lrs.metacognition.battery.items import TRACK, track_of
from lrs.metacognition.battery.scoring import BETS, DECISIONS, PATH_POINTS, Result
from lrs.tasks.cells import Column, Row, cell_of, column_key, reply_of
from lrs.tasks.responses import read_label
from lrs.tasks.tables import read_items

MAP = "file_map.jsonl"
Results = Mapping[str, Mapping[str, Sequence[Result]]]
"""by model, then by track"""


def _column(*names: str) -> Column:
    return Column(names[0], names, has_flag=False)


MODEL, PATH = _column("model"), _column("path", "file")
CORRECT, DECISION = _column("correct", "is_correct"), _column("keep_withdraw")


def _word(text: str, words: Collection[str]) -> str | None:
    word = column_key(text).upper()
    if word and word not in words:
        raise LRSError(f"expected {' or '.join(words)}; got {text!r:.40}")
    return word or None


def _result(row: Row) -> Result:
    correct = reply_of(row, CORRECT)
    bet, path, score = (cell_of(row, _column(name), required=False) for name in Result._fields[2:])
    return Result(
        read_label(correct) >= 0.5 if correct else None,
        _word(reply_of(row, DECISION), DECISIONS),
        _word(bet, BETS),
        _word(path, PATH_POINTS),
        read_label(score) if score else None,
    )


def read_results(source: str) -> Results:
    """Paths in the map are relative to its folder."""
    models: dict[str, dict[str, list[Result]]] = {}

    def add(row: Row) -> None:
        model, track = cell_of(row, MODEL), track_of(row)
        if track in models.setdefault(model, {}):
            raise LRSError(f"{model} has a second file for {track}")
        path = Path(source).expanduser().parent / cell_of(row, PATH).replace("\\", "/")
        if not path.is_file():
            raise LRSError(f"no file {path}")
        models[model][track] = read_items(str(path), [CORRECT, DECISION], _result)

    read_items(source, [MODEL, TRACK, PATH], add)
    return models


def write_results(folder: Path, models: Results) -> None:
    entries = []
    for number, (model, tracks) in enumerate(models.items(), 1):
        for track, results in tracks.items():
            entries.append({"model": model, "track": track, "path": f"results/{number}-{track}.jsonl"})
            write_json_lines(folder / entries[-1]["path"], (result._asdict() for result in results))
    write_json_lines(folder / MAP, entries)
