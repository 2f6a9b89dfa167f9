"""Running many dialogues with one model: batched on a local engine, concurrent on a server, and resumable.

A dialogue is a generator that yields an `Ask` and is sent its completions, so a strategy reads as the
story of one problem. A rerun plays each dialogue again, on the answers that were kept.
"""

import itertools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from lrs import progress
from lrs.about import SHIPPED_BUNDLE
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.core.prompt import Chat, PromptStyle
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import CONCURRENT_REQUESTS, Completion, Sampling
from lrs.engines.resumable import ResumableEngine
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.files import digest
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


type Dialogue[Outcome] = Generator[Ask, list[Completion], Outcome]


class Respondent(AbstractContextManager["Respondent"]):
    """A model and how to reach it. The engine opens on first use and stays open until `close`.

    With neither a bundle nor a model, a local engine runs the shipped bundle's. With `out`, answers are
    kept in that folder. Without `steer`, only a vote is steered, and only if tuning found that better.
    Further keywords are `tokenizer` and those of `EngineOptions`.
    """

    def __init__(
        self,
        bundle: Bundle | str | os.PathLike[str] | None = None,
        model: Model | Session | None = None,
        *,
        steer: bool | None = None,
        scope: str | None = None,
        prompt: PromptStyle | None = None,
        max_tokens: int = Sampling.max_tokens,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        **engine: Any,
    ) -> None:
        if bundle is None and model is None and EngineOptions(engine.get("engine", "hf")).kind != "server":
            bundle = SHIPPED_BUNDLE
        self.bundle = None if bundle is None else load(bundle).with_settings(**{"scope": scope} if scope else {})
        if steer and self.bundle is None:
            raise LRSError("steering needs a bundle: pass `bundle`")
        model = model or (self.bundle.model.id if self.bundle else "")
        self.session = model if isinstance(model, Session) else Session(model, **engine)
        self.prompt = prompt or (self.bundle.prompt if self.bundle else PromptStyle())
        self.steer, self.out, self.sampling = steer, Path(out) if out else None, Sampling(max_tokens, seed=seed)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    @property
    def mode(self) -> str:
        return "steer" if self.steer else "score"

    @property
    def model_files(self) -> str | None:
        """The model's identity by content, which a server does not tell."""
        return None if self.session.options.kind == "server" else self.session.files

    def identity(self) -> dict[str, Any]:
        """What the signals depend on."""
        steering = self._settings(0, False).to_dict() if self.steer else {}
        return {
            "model": self.session.options.served_model or self.session.name,
            "bundle": self.bundle and self.bundle.network.digest(),
            "steering": {name: value for name, value in steering.items() if name != "scope"} or None,
            "prompt": asdict(self.prompt),
        }

    def _settings(self, stop_below: float, is_plain: bool) -> Settings:
        assert self.bundle is not None
        changes = {"mode": self.mode, "stop_below": stop_below}
        return self.bundle.settings_for(changes if is_plain else changes | {"scope": "all"})

    def run[Item, Outcome](
        self, name: str, items: Sequence[Item], dialogue: Callable[[Item], Dialogue[Outcome]], most_answers: int
    ) -> list[Outcome]:
        """Each item's outcome. The items are JSON, and a dialogue asks for at most `most_answers`."""
        keys, options, stop = [digest(item) for item in items], self.session.options, threading.Event()
        distinct, outcomes = dict(zip(keys, items, strict=True)), dict[str, Outcome]()
        with locked(self.out), progress.bar(name, len(distinct) * most_answers) as bar:
            engine = ResumableEngine(self.session, self.out, self.bundle)

            def converse(group: Sequence[str]) -> None:
                dialogues = {key: dialogue(distinct[key]) for key in group}
                for key, outcome, answers in self._converse(engine, dialogues, bar.update, stop):
                    outcomes[key] = outcome
                    bar.total -= most_answers - answers

            if options.kind == "server":
                _concurrently(converse, [[key] for key in distinct], options.batch_size or CONCURRENT_REQUESTS, stop)
            else:
                for group in itertools.batched(distinct, DIALOGUES_AT_ONCE):
                    with self.session.keeping_prompts():
                        converse(group)
        return [outcomes[key] for key in keys]

    def _converse(
        self, engine: ResumableEngine, dialogues: dict[str, Any], done: progress.Progress, stop: threading.Event
    ) -> Generator[tuple[str, Any, int]]:
        """Advance the dialogues in step, with one engine call for the asks that are alike."""
        replies: dict[str, Any] = dict.fromkeys(dialogues)
        calls, answers = itertools.count(1), Counter[str]()
        while replies and not stop.is_set():
            alike: dict[tuple[Any, ...], dict[str, Chat]] = defaultdict(dict)
            for key, completions in replies.items():
                try:
                    ask = dialogues[key].send(completions)
                    alike[ask[1:]][key] = ask.chat
                except StopIteration as end:
                    yield key, end.value, answers[key]
            replies = {}
            for (temperature, samples, stop_below, is_plain), chats in alike.items():
                sampling = replace(self.sampling, temperature=temperature, samples=samples)
                settings = self._settings(stop_below, is_plain) if self.bundle else None
                how = digest([asdict(sampling), settings and asdict(settings)])
                names = {key: digest([key, answers[key], vars(chat), how]) for key, chat in chats.items()}
                seeded = replace(sampling, seed=sampling.seed_for(f"{next(iter(chats))} {next(calls)}"))
                found = engine.each({names[key]: chat for key, chat in chats.items()}, seeded, settings, done)
                replies |= {key: found[name] for key, name in names.items()}
                answers.update(dict.fromkeys(chats, samples))


def _concurrently(work: Callable[[Any], None], jobs: Sequence[Any], threads: int, stop: threading.Event) -> None:
    """After a failure, the requests under way finish and are kept, and no more begin."""
    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(work, job) for job in jobs]):
            future.result()
    except BaseException as error:
        stop.set()
        pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)
        raise
    pool.shutdown()
