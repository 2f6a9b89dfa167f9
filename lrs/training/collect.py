"""Filling a trace store: generate, grade, and keep the hidden states."""

import functools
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

from lrs.core.bundle import Bundle
from lrs.core.prompt import PromptStyle
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import load_info, load_model, load_tokenizer
from lrs.engines.hf.signature import signature_of
from lrs.engines.hf.states import each_layer_states
from lrs.engines.identity import model_identity
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Completion, Engine, Recording, Sampling
from lrs.engines.replies import read_text, reply_ids
from lrs.errors import LRSError
from lrs.files import read_sealed, warn_of_damage, write_sealed
from lrs.tasks.grading import OUTCOMES, Grade, Grader
from lrs.tasks.problems import Problem
from lrs.tasks.responses import LabelledTrace
from lrs.training import ranks
from lrs.training.options import CollectOptions
from lrs.training.store import Shard, StoredTrace, TraceStore

SHARD_BYTES = 2**30


@dataclass
class Collection:
    """One job. Shard `i` holds a fixed run of the items and has its own seed, whoever makes it and when."""

    model: str
    items: Sequence[Problem] | Sequence[LabelledTrace]
    """problems to answer, or labelled traces that only need their states"""
    options: CollectOptions = field(default_factory=CollectOptions)
    sampling: Sampling = field(default_factory=Sampling)
    prompt: PromptStyle = field(default_factory=PromptStyle)
    engine: EngineOptions = field(default_factory=EngineOptions)
    grader: str = "auto"
    bundle: Bundle | None = None
    """steer with this while generating"""

    def __post_init__(self) -> None:
        self.info = load_info(self.model)
        layer = self.info.num_layers * 5 // 8 if self.options.layer is None else self.options.layer
        self.info.check_layer(layer)
        self.recording = Recording(layer, self.options.states_per_trace)
        self.engine = replace(self.engine, device=ranks.device(self.engine.device))
        self.grade = Grader(self.grader)
        self.is_import = isinstance(self.items[0], LabelledTrace)
        self.samples = 1 if self.is_import else self.sampling.samples
        states = min(self.sampling.max_tokens, self.recording.limit or self.sampling.max_tokens)
        self.trace_bytes = states * self.info.hidden_size * 2
        self.shard_items = max(1, min(self.options.shard_size, SHARD_BYTES // self.trace_bytes) // self.samples)

    def settings(self) -> dict[str, Any]:
        described = json.dumps([asdict(item) for item in self.items])
        steering = self.bundle and {"weights": self.bundle.network.digest(), **asdict(self.bundle.settings)}
        if steering:
            del steering["scope"]  # every problem of a store is steered, and stores of version 1 do not say so
        return {
            "model": asdict(self.info),
            "model_files": model_identity(self.model),
            "grader_code": self.grade.identity,
            "layer": self.recording.layer,
            "prompt": asdict(self.prompt),
            "problems": {"count": len(self.items), "sha256": hashlib.sha256(described.encode()).hexdigest()},
            "sampling": None if self.is_import else asdict(self.sampling),
            "engine": "imported" if self.is_import else self.engine.kind,
            "served_model": self.engine.served_model,
            "dtype": self.engine.dtype,
            "grader": self.grader,
            "steering": steering,
            "states_per_trace": self.recording.limit,
            "shard_items": self.shard_items,
            "shards": -(-len(self.items) // self.shard_items),
        }

    def run(self, folder: Path) -> TraceStore:
        """Make what the store lacks, and whatever in it is damaged."""
        with ranks.locked(folder):
            store = TraceStore.open_for(folder, self.settings())
            if absent := sum(not store.path(index).exists() for index in range(store.shard_count)):
                self._check_disk(folder, min(absent * self.shard_items, len(self.items)) * self.samples)
            mine = [index for index in ranks.share(range(store.shard_count)) if not store.is_sound(store.path(index))]
            for path in filter(Path.exists, map(store.path, mine)):
                warn_of_damage(path)
            if self.engine.kind != "hf" and not self.is_import:
                self._generate_elsewhere(store, mine)
            if ranks.rank() == 0 and store.lacks_signature():
                store.write_signature(signature_of(self._local.model, self._local.tokenizer, store.layer))
            for index in ranks.progress(mine, "collecting", unit="shard") if mine else ():
                completions = self._completions(store, index)
                store.write(index, self._shard(index, completions))
                _answers_path(store, index).unlink(missing_ok=True)
            ranks.wait()
        return store

    def release(self) -> None:
        """Free the model's memory for the next stage."""
        vars(self).pop("_local", None)

    def _check_disk(self, folder: Path, traces: int) -> None:
        most, free = traces * self.trace_bytes, shutil.disk_usage(folder).free
        ranks.say(f"{traces} traces need at most {most / 1e9:.2f} GB in {folder}, which has {free / 1e9:.1f} GB free")
        if most > free:
            raise LRSError("the traces may not fit on the disk: free some space, or lower --states-per-trace")

    @functools.cached_property
    def _local(self) -> HFEngine:
        model = load_model(self.model, self.engine.device, self.engine.dtype)
        return HFEngine(model, load_tokenizer(self.model), self.bundle, self.engine.batch_size, self.recording)

    def _items_of(self, index: int) -> Any:
        return self.items[index * self.shard_items : (index + 1) * self.shard_items]

    def _generate(self, engine: Engine, index: int) -> list[Completion]:
        chats = [self.prompt.chat(problem.text) for problem in self._items_of(index)]
        sampling = replace(self.sampling, seed=self.sampling.seed_for(index))
        groups = engine.generate(chats, sampling, self.bundle.settings if self.bundle else None)
        return [completion for group in groups for completion in group]

    def _generate_elsewhere(self, store: TraceStore, shards: list[int]) -> None:
        """All the text first, so that vLLM has left the GPU before the model loads again for the states."""
        shards = [index for index in shards if not read_sealed(_answers_path(store, index))]
        if not shards:
            return
        if self.engine.kind == "vllm" and ranks.count() > 1:
            raise LRSError("vLLM starts its own processes: run one, with --vllm-args '{\"tensor_parallel_size\": N}'")
        engine = self.engine.open(self.model, self.bundle)
        try:
            for index in ranks.progress(shards, "generating", unit="shard"):
                answers = [asdict(completion) for completion in self._generate(engine, index)]
                write_sealed(_answers_path(store, index), json.dumps(answers).encode())
        finally:
            engine.close()

    def _completions(self, store: TraceStore, index: int) -> list[Completion]:
        if self.is_import:
            return [Completion(item.response, item.grade.outcome == "truncated", 0) for item in self._items_of(index)]
        if self.engine.kind == "hf":
            return self._generate(self._local, index)
        if (answers := read_sealed(_answers_path(store, index))) is None:
            raise LRSError(f"{_answers_path(store, index)} was damaged while this job ran: run it again")
        return [Completion(**answer) for answer in json.loads(answers)]

    def _add_states(self, problems: list[str], completions: list[Completion]) -> None:
        """One teacher-forced pass, for text that was generated elsewhere."""
        engine, sequences = self._local, []
        for problem, completion in zip(problems, completions, strict=True):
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

    def _shard(self, index: int, completions: list[Completion]) -> Shard:
        items = [item for item in self._items_of(index) for _ in range(self.samples)]
        problems = [item.problem if self.is_import else item.text for item in items]
        if completions[0].states is None:
            self._add_states(problems, completions)
        traces, states, sentences = [], [], []
        for item, problem, completion in zip(items, problems, completions, strict=True):
            assert completion.states is not None and completion.token_ids is not None
            grade: Grade = (
                item.grade if self.is_import else self.grade(completion.text, item.answer, completion.truncated)
            )
            answer = "" if self.is_import else item.answer
            counts = len(completion.token_ids), len(completion.states)
            traces.append(StoredTrace(problem, answer, completion.text, grade.outcome, grade.credit, *counts))
            states.append(
                completion.states.bfloat16() if completion.states.dtype == torch.float32 else completion.states
            )
            sentences.append(self._sentence_numbers(completion.token_ids[:-1]))
        return Shard(traces, torch.cat(states), torch.cat(sentences))

    def _sentence_numbers(self, ids: list[int]) -> Tensor:
        """A sentence ends at a line break, or at a full stop that a space follows."""
        pieces = self._local.tokenizer.batch_decode([[token] for token in ids]) if ids else []
        starts = [
            bool(re.search(r"\n\s*$", before) or (re.search(r"[.?!]$", before) and piece[:1].isspace()))
            for before, piece in zip(["", *pieces], pieces, strict=False)
        ]
        return torch.tensor(starts, dtype=torch.bool).cumsum(0, dtype=torch.int32)[self.recording.positions(len(ids))]


def _answers_path(store: TraceStore, index: int) -> Path:
    return store.path(index).with_suffix(".json")


def summary(store: TraceStore) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for trace in store.traces():
        counts.update({"traces": 1, "tokens": trace.tokens, trace.outcome: 1})
    return {name: counts[name] for name in ("traces", "tokens", *OUTCOMES)}
