"""Self-contained HTML pages. Whatever is not `Markup` is escaped, so model text stays text."""

import base64
import html
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrs.files import write_file

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 72rem; margin: 1.5rem auto;
       padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-bottom: .2rem } img { max-width: 100% }
table { border-collapse: collapse; margin: 1rem 0 }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4 }
th:first-child, td:first-child { text-align: left }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 2rem }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font: 14px/1.9 ui-monospace, monospace }
.steered { border-bottom: 2px solid #1c2128 } .note { color: #57606a }
"""


class Markup(str):
    """HTML that we built ourselves."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """`class_` stands for `class`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children)
    return Markup(f"<{name}{opening}>" if name in ("img", "meta") else f"<{name}{opening}>{inner}</{name}>")


def table(rows: Sequence[Iterable[object]]) -> Markup:
    """The first row is the header."""
    lines = [tag("tr", *(tag("td" if index else "th", cell) for cell in row)) for index, row in enumerate(rows)]
    return tag("table", *lines)


@contextmanager
def plot(parts: list[Markup], description: str, width: float = 6.5, height: float = 3.5) -> Iterator[Any]:
    """Axes to draw on. The finished plot is appended to `parts` as an image."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    parts.append(tag("img", src=source, alt=description))


@dataclass(frozen=True)
class Page:
    """Shows itself inline in a notebook."""

    title: str
    parts: Sequence[Markup]

    def html(self) -> str:
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", **{"http-equiv": "Content-Security-Policy", "content": POLICY}),
            Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
            tag("title", self.title),
            tag("style", Markup(STYLE)),
        )
        return "<!doctype html>" + tag("html", head, tag("body", tag("h1", self.title), *self.parts), lang="en")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(Path(path), self.html().encode(errors="replace"))

    def _repr_html_(self) -> str:
        return tag("iframe", srcdoc=self.html(), sandbox="", style="width: 100%; height: 36rem; border: 0")
