"""The one store of answers: an engine that keeps them on disk, so that a rerun generates only what is missing."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lrs.core.bundle import Bundle
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.session import Session
from lrs.errors import LRSError
from lrs.files import Journal, digest
from lrs.progress import Progress, unwatched

CHUNK = 256
Groups = list[list[Completion]]


class ResumableEngine:
    """Without a folder, it keeps nothing."""

    def __init__(self, session: Session, folder: Path | None, bundle: Bundle | None = None) -> None:
        self.session, self.bundle, self._journal = session, bundle, None
        if folder:
            options = session.options
            model = session.name if options.kind == "server" else session.files  # a server tells only a name
            made_by = [model, options.engine, options.served_model, options.dtype, options.vllm_args]
            self._journal = Journal(folder / f"answers-{digest([made_by, bundle and bundle.behaviour()])}.jsonl")

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None, done: Progress = unwatched
    ) -> Groups:
        """In chunks of like lengths, each with its own seed."""
        order = sorted(range(len(chats)), key=lambda index: len(chats[index].plain_text()))
        size, answered = max(1, CHUNK // sampling.samples), dict[int, list[Completion]]()
        for start in range(0, len(order), size):
            indices, seeded = order[start : start + size], replace(sampling, seed=sampling.seed_for(start))
            answered |= zip(indices, self.together([chats[i] for i in indices], seeded, steering, done), strict=True)
        return [answered[index] for index in range(len(chats))]

    def together(self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None, done: Progress) -> Groups:
        """Kept as one, since in 16 bits an answer depends on its batch."""
        batching = self.session.options.device, self.session.options.batch_size
        key = digest([[vars(chat) for chat in chats], asdict(sampling), steering and asdict(steering), batching])
        if groups := self._kept(key, done):
            return groups
        return self._keep(key, self._generate(chats, sampling, steering, done))

    def each(
        self, chats: dict[str, Chat], sampling: Sampling, steering: Settings | None, done: Progress
    ) -> dict[str, list[Completion]]:
        """Kept one by one, under keys that must cover all that an answer depends on."""
        found = {key: groups[0] for key in chats if (groups := self._kept(key, done))}
        if missing := [key for key in chats if key not in found]:
            made = self._generate([chats[key] for key in missing], sampling, steering, done)
            found |= {key: self._keep(key, [group])[0] for key, group in zip(missing, made, strict=True)}
        return found

    def _generate(self, *request: Any) -> Groups:
        groups = self.session.engine(self.bundle).generate(*request)
        first, bundle = groups[0][0], self.bundle
        if bundle and first.steering.get("score") and abs(bundle.scorer(first.reward) - first.steering["score"]) > 1e-6:
            raise LRSError(f"the server's default bundle is not {bundle.name!r}: pass that one as `bundle`")
        return groups

    def _kept(self, key: str, done: Progress) -> Groups:
        kept = self._journal.get(key, []) if self._journal else []
        groups = [[Completion(**answer) for answer in group] for group in kept]
        done(sum(map(len, groups)))
        return groups

    def _keep(self, key: str, groups: Groups) -> Groups:
        if self._journal is not None:
            self._journal.add(key, [[vars(answer) for answer in group] for group in groups])
        return groups

    def close(self) -> None:
        self.session.close()
