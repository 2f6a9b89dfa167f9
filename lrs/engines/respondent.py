"""Running many dialogues with one model: batched on a local engine, concurrent on a server, and resumable.

A dialogue is a generator that yields an `Ask` and is sent its completions, so a strategy reads as the
story of one problem.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from lrs.about import SHIPPED_BUNDLE
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.prompt import Chat, PromptStyle
from lrs.core.settings import Settings
from lrs.engines.lazy import LazyEngine
from lrs.engines.options import CONCURRENT_REQUESTS, EngineOptions
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.resumable import behaviour
from lrs.errors import LRSError
from lrs.files import Journal, digest
from lrs.locks import locked

RETRY_TEMPERATURE = 0.7
DIALOGUES_AT_ONCE = 256


class Ask(NamedTuple):
    chat: Chat
    temperature: float = 0.0
    samples: int = 1
    stop_below: float = 0.0
    is_plain: bool = False
    """a bare question, for the scope gate to judge. Other prompts are ours, and measured as they are"""


Record = dict[str, Any]
Dialogue = Generator[Ask, list[Completion], Record]


class Respondent:
    """A model and how to reach it. The engine opens on first use and stays open until `close`.

    With neither a bundle nor a model, a local engine runs the shipped bundle's. With `out`, finished
    problems are kept in that folder. Further keywords are those of `EngineOptions`.
    """

    def __init__(
        self,
        bundle: Bundle | str | os.PathLike[str] | None = None,
        model: str | None = None,
        *,
        steer: bool = False,
        scope: str | None = None,
        prompt: PromptStyle | None = None,
        max_tokens: int = Sampling.max_tokens,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        **engine: Any,
    ) -> None:
        self.options, self.sampling = EngineOptions(**engine), Sampling(max_tokens, seed=seed)
        if bundle is None and model is None and self.options.kind != "server":
            bundle = SHIPPED_BUNDLE
        self.bundle = None if bundle is None else load(bundle)
        if steer and self.bundle is None:
            raise LRSError("steering needs a bundle: pass --bundle")
        if self.bundle and scope:
            self.bundle = self.bundle.with_settings(scope=scope)
        self.model = model or (self.bundle.model.id if self.bundle else "")
        self.prompt = prompt or (self.bundle.prompt if self.bundle else PromptStyle())
        self.steer, self.out = steer, None if out is None else Path(out)
        self._engine = LazyEngine(self.options, self.model, self.bundle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.close()

    @property
    def mode(self) -> str:
        return "steer" if self.steer else "score"

    def identity(self) -> Record:
        """What the signals depend on."""
        steering = asdict(self._settings(0, False)) if self.steer else {}
        return {
            "model": self.options.served_model or self.model,
            "bundle": self.bundle and self.bundle.network.digest(),
            "steering": {name: value for name, value in steering.items() if name != "scope"} if self.steer else None,
            "prompt": asdict(self.prompt),
        }

    def _settings(self, stop_below: float, is_plain: bool) -> Settings:
        assert self.bundle is not None
        changes = {"mode": self.mode, "stop_below": stop_below}
        return self.bundle.settings_for(changes if is_plain else changes | {"scope": "all"})

    def run[Item](
        self, name: str, job: Any, items: Sequence[Item], dialogue: Callable[[Item], Dialogue]
    ) -> list[Record]:
        """Each item's record. `job` and the items are JSON, and hold all else that the records depend on."""
        with locked(self.out):
            return self._resume(
                name, Journal(self.out and self.out / f"{name}-{self._key(job)}.jsonl"), items, dialogue
            )

    @property
    def model_files(self) -> str | None:
        """The model's identity by content, which a server does not tell."""
        return None if self.options.kind == "server" else self._engine.model_files

    def _key(self, job: Any) -> str:
        scoring = self.bundle and behaviour(self.bundle, replace(self.bundle.settings, mode=self.mode))
        who = self.identity() | ({"model": self.model_files} if self.model_files else {})
        engine = [self.options.engine, self.options.dtype, self.options.vllm_args]
        return digest([job, who, scoring, engine, asdict(self.sampling)])

    def _resume[Item](
        self, name: str, journal: Journal, items: Sequence[Item], dialogue: Callable[[Item], Dialogue]
    ) -> list[Record]:
        keys = [digest(item) for item in items]
        missing = [(key, item) for key, item in dict(zip(keys, items, strict=True)).items() if key not in journal]
        if missing:
            self._engine.open()
        is_server = self.options.kind == "server"
        size = 1 if is_server else DIALOGUES_AT_ONCE
        groups = [missing[start : start + size] for start in range(0, len(missing), size)]
        with tqdm(desc=name, total=len(missing), unit="problem", leave=False, mininterval=1) as bar:

            def converse(group: list[tuple[str, Item]]) -> None:
                for key, record in self._converse({key: dialogue(item) for key, item in group}):
                    journal.add(key, record)
                    bar.update()

            if is_server:
                _concurrently(converse, groups, self.options.batch_size or CONCURRENT_REQUESTS)
            else:
                for group in groups:
                    converse(group)
        return [journal[key] for key in keys]

    def _converse(self, dialogues: dict[str, Dialogue]) -> Generator[tuple[str, Record]]:
        """Advance the dialogues in step, with one engine call for the asks that are alike."""
        replies: dict[str, Any] = dict.fromkeys(dialogues)
        turn = 0
        while replies:
            alike: dict[tuple[Any, ...], dict[str, Chat]] = defaultdict(dict)
            for key, completions in replies.items():
                try:
                    ask = dialogues[key].send(completions)
                    alike[ask[1:]][key] = ask.chat
                except StopIteration as end:
                    yield key, end.value
            replies = {}
            for (temperature, samples, stop_below, is_plain), chats in alike.items():
                turn += 1
                seed = self.sampling.seed_for(f"{next(iter(chats))} {turn}")
                sampling = replace(self.sampling, temperature=temperature, samples=samples, seed=seed)
                settings = self._settings(stop_below, is_plain) if self.bundle else None
                replies |= zip(chats, self._generate(list(chats.values()), sampling, settings), strict=True)

    def _generate(self, chats: list[Chat], sampling: Sampling, settings: Settings | None) -> list[list[Completion]]:
        if (engine := self._engine.current) is None:
            raise LRSError("the engine was closed")
        groups = engine.generate(chats, sampling, settings)
        result = groups[0][0].steering
        if self.bundle and result.get("reward") and abs(self.bundle.scorer(result["reward"]) - result["score"]) > 1e-6:
            raise LRSError(f"the server's default bundle is not {self.bundle.name!r}: pass that one as --bundle")
        return groups


def _concurrently(work: Callable[[Any], None], jobs: Sequence[Any], threads: int) -> None:
    """After a failure, the jobs under way finish and are kept, and no more begin."""
    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(work, job) for job in jobs]):
            future.result()
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
