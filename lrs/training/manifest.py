"""A store's `store.json`: all that decides its traces, so that a rerun can tell whether it is the same job."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lrs.core.layout import MODEL, PROMPT, check_layout
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError
from lrs.files import digest, write_file

FORMAT_VERSION = 2
MANIFEST = "store.json"
LAYOUT = {
    **{"model": MODEL, "layer": int, "prompt": PROMPT, "problems": {"count": int, "sha256": str}},
    **{"engine": str, "grader": str, "states_per_trace": int, "shard_items": int, "shards": int},
}
IDENTITIES = {"model_files": str, "grader_code": str}
"""new in version 2, where they stand in for the model's and the grader's names"""
NAMES = ("model", "grader")
HASHED = {
    "model_files": "the model's weights, config or tokenizer",
    "problems": "the problems",
    "solutions_sha256": "the solutions",
    "sae_sha256": "the SAE's weights",
}
Settings = dict[str, Any]


def read(folder: Path) -> tuple[int, Settings, str]:
    """The version, the settings with this release's defaults filled in, and a digest of them as they were written."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_layout(manifest, {"format_version": int})
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            check_layout(manifest, {"settings": LAYOUT | (IDENTITIES if version > 1 else {})})
            settings = manifest["settings"]
            job = digest(json.dumps(by_content(settings), sort_keys=True))
            if settings["sampling"] is not None:
                settings["sampling"] = asdict(Sampling(**settings["sampling"]))
            if not 0 < settings["shards"] <= settings["problems"]["count"]:
                raise LRSError("its number of shards is wrong")
            return version, settings, job
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LRSError(
            f"{folder} is not a trace store, or is damaged ({error}): run lrs collect into an empty folder"
        ) from None
    raise LRSError(f"{folder} has a newer format than this lrs reads: upgrade latent-reward-steering")


def write(folder: Path, settings: Settings) -> None:
    manifest = {"format_version": FORMAT_VERSION, "settings": settings}
    write_file(folder / MANIFEST, json.dumps(manifest, indent=2).encode())


def rename(folder: Path, settings: Settings) -> None:
    """Take the names in `settings`, and leave the rest as it was written."""
    written = json.loads((folder / MANIFEST).read_bytes())["settings"]
    write(folder, written | {name: settings[name] for name in NAMES})


def by_content(settings: Settings) -> Settings:
    """Without the names of the model and the grader, which may move."""
    return settings | {"model": settings["model"] | {"id": None}, "grader": None}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Of the settings that both have: an earlier release recorded fewer."""
    for name in filter(before.__contains__, now):
        old, new = before[name], now[name]
        if old != new and name in HASHED:
            yield f"{HASHED[name]} have changed"
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from (f"the {name} was different: {inner}" for inner in differences(old, new))
        elif old != new:
            yield f"{name} was {old!r:.200}, and is now {new!r:.200}"
