"""An engine that keeps its answers on disk, so that a rerun generates only what is missing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lrs.core.bundle import Bundle
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.lazy import LazyEngine
from lrs.engines.protocol import Completion, Sampling
from lrs.files import digest, read_sealed, write_sealed

CHUNK = 256


@dataclass
class ResumableEngine(LazyEngine):
    """Without a folder, it keeps nothing."""

    folder: Path | None
    label: str = "generating"

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None
    ) -> list[list[Completion]]:
        order = sorted(range(len(chats)), key=lambda index: len(chats[index].plain_text()))
        size = max(1, CHUNK // sampling.samples)
        answered: dict[int, list[Completion]] = {}
        with tqdm(desc=self.label, total=len(chats), unit="prompt", leave=False, mininterval=1) as bar:
            for start in range(0, len(order), size):
                indices = order[start : start + size]
                seeded = replace(sampling, seed=sampling.seed_for(start))
                answered |= zip(
                    indices, self._chunk([chats[index] for index in indices], seeded, steering), strict=True
                )
                bar.update(len(indices))
        return [answered[index] for index in range(len(chats))]

    def _chunk(self, chats: list[Chat], sampling: Sampling, steering: Settings | None) -> list[list[Completion]]:
        if self.folder is None:
            return self.open().generate(chats, sampling, steering)
        steered_by = self.bundle and steering and [asdict(steering), behaviour(self.bundle, steering)]
        job = [asdict(self.options), self.model_files, steered_by, [asdict(chat) for chat in chats], asdict(sampling)]
        path = self.folder / f"{digest(job)}.json"
        if kept := read_sealed(path):
            return [[Completion(**answer) for answer in group] for group in json.loads(kept)]
        groups = self.open().generate(chats, sampling, steering)
        write_sealed(path, json.dumps([[asdict(answer) for answer in group] for group in groups]).encode())
        return groups


def behaviour(bundle: Bundle, settings: Settings) -> list[Any]:
    """All of a bundle that its answers and scores under these settings depend on."""
    network, gate = bundle.network, bundle.gate_for(settings)
    return [network.digest(), network.description(), bundle.layer, asdict(bundle.scorer), gate and gate.digest()]
