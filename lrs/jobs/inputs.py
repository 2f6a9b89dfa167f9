"""From a job's keywords, which are its command's flags, to what it works with. The `Session` takes the rest."""

import os
from pathlib import Path
from typing import Any

from lrs.core.bundle import Bundle

type Folder = str | os.PathLike[str]
type BundleLike = Bundle | Folder


def popped(given: dict[str, Any], *wanted: Any) -> dict[str, Any]:
    """Take out the keywords of these names, or of these dataclasses' fields."""
    names = [name for kind in wanted for name in ([kind] if isinstance(kind, str) else kind.__dataclass_fields__)]
    return {name: given.pop(name) for name in names if name in given}


def columns(given: dict[str, Any]) -> dict[str, Any]:
    return popped(given, "problem_column", "answer_column")


def path_of(folder: Folder | None) -> Path | None:
    return Path(folder).expanduser() if folder else None
