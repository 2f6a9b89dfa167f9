"""Figures as text."""

from collections.abc import Iterable, Sequence


def aligned(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]).rstrip()
        for row in cells
    )


def figure(value: float | None, form: str = ".3f") -> str:
    return "undefined" if value is None else format(value, form)


def percent(share: float | None, form: str = ".1f") -> str:
    return "" if share is None else format(100 * share, form)


def span(interval: Sequence[float], sign: str = "") -> str:
    return " to ".join(percent(end, f"{sign}.1f") for end in interval)
