"""Self-contained HTML pages. Whatever is not `Markup` is escaped, so model text stays text."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup as Markup
from markupsafe import escape

from lrs.files import write_file

_TEMPLATES = Environment(loader=PackageLoader("lrs.reports"), autoescape=True, undefined=StrictUndefined)


def rendered(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """`class_` stands for `class`."""
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{opening}>" + ("" if name == "img" else f"{''.join(map(escape, children))}</{name}>"))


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
        yield (axes := figure.subplots())
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    parts.append(tag("img", src=source, alt=description))


def plot_cost(parts: list[Markup], arms: dict[str, list[tuple[float, float]]]) -> None:
    """Each arm's first `(tokens, accuracy)` is a dot, and the rest a line."""
    with plot(parts, "Each arm's accuracy against its tokens") as axes:
        for name, points in arms.items():
            tokens, right = [count for count, _ in points], [100 * share for _, share in points]
            (dot,) = axes.plot(tokens[0], right[0], "o", label=name)
            axes.plot(tokens[1:], right[1:], color=dot.get_color(), alpha=0.5)
        axes.set(xlabel="generated tokens a problem", ylabel="right %", xlim=(0, None))


@dataclass(frozen=True)
class Page:
    """Shows itself inline in a notebook."""

    title: str
    parts: Sequence[Markup]

    def html(self) -> str:
        """The browser runs our one script, which it knows by its hash, and no other."""
        script = rendered("filter.js")
        script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        return str(rendered("page.html", **vars(self), script=script, script_hash=script_hash))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(Path(path), self.html().encode(errors="replace"))

    def save_with(self, figures: Any, folder: Path, name: str) -> None:
        write_file(folder / f"{name}.json", json.dumps(figures, indent=2).encode())
        self.save(folder / f"{name}.html")

    def _repr_html_(self) -> str:
        return tag("iframe", srcdoc=self.html(), sandbox="allow-scripts", style="width: 100%; height: 36rem; border: 0")
