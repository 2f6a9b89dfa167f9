"""Filling a trace store: generate, grade, and keep the hidden states."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.prompt import Chat, PromptStyle
from lrs.core.settings import Settings
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.signature import signature_of
from lrs.engines.hf.states import each_layer_states
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.engines.replies import read_text, reply_ids
from lrs.engines.resumable import ResumableEngine
from lrs.engines.session import Session
from lrs.errors import LRSError
from lrs.files import warn_of_damage
from lrs.tasks.grading import OUTCOMES, Grader
from lrs.tasks.problems import Problem
from lrs.tasks.responses import LabelledTrace
from lrs.training import ranks
from lrs.training.options import CollectOptions
from lrs.training.store import Shard, StoredTrace, TraceStore

SHARD_BYTES = 2**30


@dataclass
class Collection:
    """One job. Shard `i` holds a fixed run of the items and has its own seed, whoever makes it and when."""

    session: Session
    items: Sequence[Problem] | Sequence[LabelledTrace]
    """problems to answer, or labelled traces that only need their states"""
    grader: Grader = field(default_factory=Grader)
    options: CollectOptions = field(default_factory=CollectOptions)
    sampling: Sampling = field(default_factory=Sampling)
    prompt: PromptStyle = field(default_factory=PromptStyle)
    bundle: Bundle | None = None
    """steer with this while generating"""

    def __post_init__(self) -> None:
        info = self.session.info
        layer = info.num_layers * 5 // 8 if self.options.layer is None else self.options.layer
        info.check_layer(layer)
        self.recording = Recording(layer, self.options.states_per_trace)
        self.is_import = isinstance(self.items[0], LabelledTrace)
        self.samples = 1 if self.is_import else self.sampling.samples
        states = min(self.sampling.max_tokens, self.recording.limit or self.sampling.max_tokens)
        self.trace_bytes = states * info.hidden_size * 2
        self.shard_items = max(1, min(self.options.shard_size, SHARD_BYTES // self.trace_bytes) // self.samples)

    def settings(self) -> dict[str, Any]:
        described, engine = json.dumps([asdict(item) for item in self.items]), self.session.options
        steering = self.bundle and {"weights": self.bundle.network.digest(), **self.bundle.settings.to_dict()}
        if steering:
            del steering["scope"]  # every problem of a store is steered, and stores of version 1 do not say so
        return {
            "model": asdict(self.session.info),
            "model_files": self.session.files,
            "grader_code": self.grader.identity,
            "layer": self.recording.layer,
            "prompt": asdict(self.prompt),
            "problems": {"count": len(self.items), "sha256": hashlib.sha256(described.encode()).hexdigest()},
            "sampling": None if self.is_import else asdict(self.sampling),
            "engine": "imported" if self.is_import else engine.kind,
            "served_model": engine.served_model,
            "dtype": engine.dtype,
            "grader": self.grader.name or self.grader.identity,
            "steering": steering,
            "states_per_trace": self.recording.limit,
            "shard_items": self.shard_items,
            "shards": -(-len(self.items) // self.shard_items),
        }

    def run(self, folder: Path) -> TraceStore:
        """Make what the store lacks, and whatever in it is damaged."""
        progress.stage("answering with steering" if self.bundle else f"collecting at layer {self.recording.layer}")
        with ranks.locked(folder):
            store = TraceStore.open_for(folder, self.settings())
            if absent := sum(not store.path(index).exists() for index in range(store.shard_count)):
                self._check_disk(folder, min(absent * self.shard_items, len(self.items)) * self.samples)
            mine = [index for index in ranks.share(range(store.shard_count)) if not store.is_sound(store.path(index))]
            for path in filter(Path.exists, map(store.path, mine)):
                warn_of_damage(path)
            total, kind = sum(len(self._items_of(index)) for index in mine) * self.samples, self.session.options.kind
            if kind == "vllm" and ranks.count() > 1 and not self.is_import:
                raise LRSError("vLLM starts its own processes: run one, with a tensor_parallel_size in `vllm_args`")
            if kind != "hf" and not self.is_import:  # all the text first, as vLLM must leave the GPU for the states
                with progress.bar("generating", total) as bar:
                    for index in mine:
                        self._made_elsewhere(store, index, bar.update)
            if ranks.rank() == 0 and store.lacks_signature():
                store.write_signature(signature_of(self._local.model, self._local.tokenizer, store.layer))
            with progress.bar("collecting", total) as bar:
                for index in mine:
                    store.write(index, self._shard(index, self._completions(store, index, bar.update)))
                    shutil.rmtree(store.path(index).with_suffix(""), ignore_errors=True)
            ranks.wait()
        return store

    def _check_disk(self, folder: Path, traces: int) -> None:
        most, free = traces * self.trace_bytes, shutil.disk_usage(folder).free
        progress.say(f"{traces} traces need at most {most / 1e6:,.0f} MB in {folder}; {free / 1e6:,.0f} MB are free")
        if most > free:
            raise LRSError("the traces may not fit on the disk: free some space, or lower `states_per_trace`")

    @property
    def _local(self) -> HFEngine:
        return self.session.local(self.bundle, self.recording)

    def _items_of(self, index: int) -> Any:
        return self.items[index * self.shard_items : (index + 1) * self.shard_items]

    def _request(self, index: int) -> tuple[list[Chat], Sampling, Settings | None]:
        chats = [self.prompt.chat(problem.text) for problem in self._items_of(index)]
        steering = self.bundle.settings if self.bundle else None
        return chats, replace(self.sampling, seed=self.sampling.seed_for(index)), steering

    def _made_elsewhere(self, store: TraceStore, index: int, done: progress.Progress) -> list[list[Completion]]:
        engine = ResumableEngine(self.session, store.path(index).with_suffix(""), self.bundle)
        return engine.together(*self._request(index), done)

    def _completions(self, store: TraceStore, index: int, done: progress.Progress) -> list[Completion]:
        items = self._items_of(index)
        if self.is_import:
            texts = [(item.problem, Completion(item.response, item.grade.outcome == "truncated", 0)) for item in items]
        elif self.session.options.kind == "hf":
            return [answer for group in self._local.generate(*self._request(index), done) for answer in group]
        else:
            groups = self._made_elsewhere(store, index, progress.unwatched)
            texts = [(item.text, answer) for item, group in zip(items, groups, strict=True) for answer in group]
        self._add_states(texts, done)
        return [completion for _, completion in texts]

    def _add_states(self, texts: list[tuple[str, Completion]], done: progress.Progress) -> None:
        """One teacher-forced pass, for text that was generated elsewhere."""
        engine, sequences = self._local, []
        for problem, completion in texts:
            prompt = completion.prompt_ids or self.prompt.chat(problem).token_ids(engine.tokenizer)
            if completion.token_ids is None:
                if not self.is_import:  # a server may not know that the prompt opened the reasoning
                    reply = read_text(engine.tokenizer, prompt, completion.text, not completion.truncated)
                    completion.text, completion.truncated = reply
                ending = [] if completion.truncated else engine.stop_ids[:1]
                completion.token_ids = reply_ids(engine.tokenizer, prompt, completion.text, completion.truncated)
                completion.token_ids += ending
            engine.check_context(len(prompt), len(completion.token_ids) - 1)
            sequences.append((prompt + completion.token_ids[:-1], len(prompt), completion))
        for index, states in each_layer_states(engine.model, self.recording.layer, [ids for ids, _, _ in sequences]):
            _, start, completion = sequences[index]
            completion.states = states[start:][self.recording.positions(len(states) - start)].cpu()
            done(1)

    def _shard(self, index: int, completions: list[Completion]) -> Shard:
        items, tokenizer = [item for item in self._items_of(index) for _ in range(self.samples)], self._local.tokenizer
        traces, states, sentences = [], [], []
        for item, made in zip(items, completions, strict=True):
            assert made.states is not None and made.token_ids is not None
            problem, answer = (item.problem, "") if self.is_import else (item.text, item.answer)
            grade = item.grade if self.is_import else self.grader(made.text, answer, made.truncated)
            counts = len(made.token_ids), len(made.states)
            traces.append(StoredTrace(problem, answer, made.text, grade.outcome, grade.credit, *counts))
            states.append(made.states.bfloat16() if made.states.dtype == torch.float32 else made.states)
            ids = made.token_ids[:-1]
            sentences.append(_sentence_numbers(tokenizer, ids)[self.recording.positions(len(ids))])
        return Shard(traces, torch.cat(states), torch.cat(sentences))


def _sentence_numbers(tokenizer: Any, ids: list[int]) -> Tensor:
    """A sentence ends at a line break, or at a full stop that a space follows."""
    pieces = tokenizer.batch_decode([[token] for token in ids]) if ids else []
    starts = [
        bool(re.search(r"\n\s*$", before) or (re.search(r"[.?!]$", before) and piece[:1].isspace()))
        for before, piece in zip(["", *pieces], pieces, strict=False)
    ]
    return torch.tensor(starts, dtype=torch.bool).cumsum(0, dtype=torch.int32)


def summary(store: TraceStore) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for trace in store.traces():
        counts.update({"traces": 1, "tokens": trace.tokens, trace.outcome: 1})
    return {name: counts[name] for name in ("traces", "tokens", *OUTCOMES)}
