"""The trace store: a folder of safetensors shards, each written whole or not at all."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lrs.core.bundle import ModelInfo
from lrs.core.prompt import PromptStyle
from lrs.errors import LRSError
from lrs.files import PARTIAL, write_file
from lrs.training import ranks

FORMAT_VERSION = 1
MANIFEST = "store.json"


@dataclass(frozen=True)
class StoredTrace:
    problem: str
    answer: str
    """the gold answer; empty for an imported trace"""
    response: str
    outcome: str
    label: float
    tokens: int
    states: int
    """how many of its tokens' states the shard holds"""


class Shard(NamedTuple):
    traces: list[StoredTrace]
    states: Tensor
    """[states of all traces, in order; hidden]"""
    sentences: Tensor
    """for each state, the number of its sentence within its trace"""


class TraceStore:
    """`settings` has all that decides the traces, so that a rerun can tell whether it is the same job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            is_newer = manifest["format_version"] > FORMAT_VERSION
            if not is_newer:
                self.settings: dict[str, Any] = manifest["settings"]
                self.shard_count: int = self.settings["shards"]
                self.model, self.layer = ModelInfo(**self.settings["model"]), self.settings["layer"]
                self.prompt = PromptStyle(**self.settings["prompt"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LRSError(
                f"{folder} is not a trace store, or is damaged ({error}): make one with lrs collect"
            ) from None
        if is_newer:
            raise LRSError(f"{folder} has a newer format than this lrs reads: upgrade latent-reward-steering")

    @classmethod
    def open_for(cls, folder: Path, settings: dict[str, Any]) -> TraceStore:
        """Start a store, or resume one that has the same settings."""
        settings = json.loads(json.dumps(settings))
        if ranks.rank() == 0 and not (folder / MANIFEST).exists():
            if folder.exists() and any(path.suffix != PARTIAL for path in folder.iterdir()):
                raise LRSError(f"{folder} holds other files; choose an empty folder for the traces")
            manifest = {"format_version": FORMAT_VERSION, "settings": settings}
            write_file(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
        ranks.wait()
        store = cls(folder)
        if changed := [name for name in settings if settings[name] != store.settings.get(name)]:
            name = changed[0]
            raise LRSError(
                f"{folder} holds traces made with other settings: {name} was {store.settings.get(name)}, and is now "
                f"{settings[name]}. Restore the settings, choose another folder, or delete this one"
            )
        return store

    def path(self, index: int) -> Path:
        return self.folder / f"shard-{index:05d}.safetensors"

    def missing(self) -> list[int]:
        return [index for index in range(self.shard_count) if not self.path(index).exists()]

    def require_complete(self) -> None:
        if missing := self.missing():
            raise LRSError(
                f"{self.folder} lacks {len(missing)} of its {self.shard_count} shards: run lrs collect again"
            )

    def write(self, index: int, shard: Shard) -> None:
        described = bytearray(json.dumps([asdict(trace) for trace in shard.traces]).encode())
        tensors = shard._asdict() | {"traces": torch.frombuffer(described, dtype=torch.uint8)}
        write_file(self.path(index), safetensors.torch.save(tensors))

    def _tensors(self, index: int, *names: str) -> list[Tensor]:
        try:
            with safe_open(self.path(index), "pt") as file:
                return [file.get_tensor(name) for name in names]
        except (OSError, SafetensorError) as error:
            raise LRSError(f"{self.path(index)} is damaged ({error}): delete it and collect again") from None

    def traces_of(self, index: int) -> list[StoredTrace]:
        (described,) = self._tensors(index, "traces")
        return [StoredTrace(**trace) for trace in json.loads(described.numpy().tobytes())]

    def traces(self) -> Iterator[StoredTrace]:
        for index in range(self.shard_count):
            yield from self.traces_of(index)

    def read(self, index: int) -> Shard:
        return Shard(self.traces_of(index), *self._tensors(index, "states", "sentences"))
