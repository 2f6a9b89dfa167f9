"""The trace store: a folder of safetensors shards, each written whole or not at all, with a checksum."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lrs.core.bundle import ModelInfo
from lrs.core.layout import MODEL, PROMPT
from lrs.core.prompt import PromptStyle
from lrs.core.signature import Signature
from lrs.core.tensors import checksum
from lrs.errors import LRSError
from lrs.files import PARTIAL, digest, write_file
from lrs.locks import LOCK
from lrs.training import manifest, ranks

SIGNATURE = "signature.safetensors"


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
    def __init__(self, folder: Path) -> None:
        self.folder, self.signature_path = folder, folder / SIGNATURE
        self.version, self.settings, self._job = manifest.read(folder)
        self.shard_count: int = self.settings["shards"]
        self.model = ModelInfo(**{name: self.settings["model"][name] for name in MODEL})
        self.layer: int = self.settings["layer"]
        self.has_answers = self.settings["sampling"] is not None
        self.prompt = PromptStyle(**{name: self.settings["prompt"][name] for name in PROMPT})
        self._checksums: dict[Path, str] = {}

    @classmethod
    def open_for(cls, folder: Path, settings: manifest.Settings) -> TraceStore:
        """Start a store, or resume one that has the same settings."""
        settings = json.loads(json.dumps(settings))
        if ranks.rank() == 0:
            if (folder / manifest.MANIFEST).exists():
                cls(folder)._adopt(settings)
            elif folder.exists() and any(not path.name.endswith((PARTIAL, LOCK)) for path in folder.iterdir()):
                raise LRSError(f"{folder} holds other files; choose an empty folder for the traces")
            else:
                manifest.write(folder, settings)
        ranks.wait()
        return cls(folder)

    def _adopt(self, settings: manifest.Settings) -> None:
        """Refuse other settings, but follow a model or a grader that has only moved."""
        before = manifest.by_content(self.settings) if self.version > 1 else self.settings
        now = manifest.by_content(settings) if self.version > 1 else settings
        if change := next(manifest.differences(before, now), None):
            raise LRSError(
                f"{self.folder} holds traces made with other settings: {change}. "
                "Restore the settings, choose another folder, or delete this one"
            )
        if any(settings[name] != self.settings[name] for name in manifest.NAMES):
            manifest.rename(self.folder, settings)

    @property
    def grader(self) -> str:
        """Its identity. Version 1 has only the name, of which the path is left out."""
        name: str = self.settings["grader"]
        return self.settings.get("grader_code", f"{name.rpartition(':')[2]}@unknown" if ":" in name else name)

    def path(self, index: int) -> Path:
        return self.folder / f"shard-{index:05d}.safetensors"

    def is_sound(self, path: Path) -> bool:
        """Each file is checked once. A shard of version 1 has no checksum, but no real state is all zeros."""
        if path not in self._checksums:
            with suppress(OSError, SafetensorError, KeyError, IndexError, ValueError), safe_open(path, "pt") as file:
                tensors, stored = file.get_tensors(), (file.metadata() or {}).get("sha256")
                found = self._checksum(path, tensors)
                if stored is None and self.version == 1:
                    shard = Shard(_traces_in(tensors["traces"]), tensors["states"], tensors["sentences"])
                    stored = found if shard.states.any(1).all() else None
                if stored == found:
                    self._checksums[path] = found
        return path in self._checksums

    def _checksum(self, path: Path, tensors: dict[str, Tensor]) -> str:
        """A file from another store, or under another name, does not pass."""
        return checksum(tensors, [path.name, self._job])

    def missing(self) -> list[int]:
        """The shards that are absent or damaged."""
        return [index for index in range(self.shard_count) if not self.is_sound(self.path(index))]

    def lacks_signature(self) -> bool:
        return self.version > 1 and not self.is_sound(self.signature_path)

    def require_complete(self) -> None:
        missing = list(map(self.path, self.missing()))
        damaged = [path.name for path in missing if path.exists()]
        if not missing and self.lacks_signature():
            damaged = [SIGNATURE]
        if damaged:
            raise self._damage(damaged)
        if missing:
            raise LRSError(
                f"{self.folder} lacks {len(missing)} of its {self.shard_count} shards: run lrs collect again"
            )

    def _damage(self, names: list[str]) -> LRSError:
        more = f", and {len(names) - 1} more" * (len(names) > 1)
        return LRSError(f"{self.folder / names[0]} is damaged{more}: run lrs collect again, which redoes only those")

    def digest(self) -> str:
        """Of everything in the shards."""
        self.require_complete()
        return digest([self._checksums[self.path(index)] for index in range(self.shard_count)])

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        found = self._checksum(path, tensors)
        write_file(path, safetensors.torch.save(tensors, {"sha256": found}))
        self._checksums[path] = found

    def _read(self, path: Path, *names: str) -> list[Tensor]:
        with suppress(OSError, SafetensorError):
            if self.is_sound(path):
                with safe_open(path, "pt") as file:
                    return [file.get_tensor(name) for name in names]
        raise self._damage([path.name])

    def write(self, index: int, shard: Shard) -> None:
        described = bytearray(json.dumps([asdict(trace) for trace in shard.traces]).encode())
        self._write(self.path(index), shard._asdict() | {"traces": torch.frombuffer(described, dtype=torch.uint8)})

    def traces_of(self, index: int) -> list[StoredTrace]:
        return _traces_in(*self._read(self.path(index), "traces"))

    def traces(self) -> Iterator[StoredTrace]:
        for index in range(self.shard_count):
            yield from self.traces_of(index)

    def read(self, index: int) -> Shard:
        return Shard(self.traces_of(index), *self._read(self.path(index), "states", "sentences"))

    def write_signature(self, signature: Signature) -> None:
        self._write(self.signature_path, {name: tensor.contiguous() for name, tensor in vars(signature).items()})

    def signature(self) -> Signature | None:
        """Of the model that made the states. A store of version 1 has none."""
        if self.version == 1:
            return None
        return Signature(*self._read(self.signature_path, *(field.name for field in fields(Signature))))


def _traces_in(described: Tensor) -> list[StoredTrace]:
    return [StoredTrace(**trace) for trace in json.loads(described.numpy().tobytes())]
