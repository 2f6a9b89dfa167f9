"""The Transformers engine: batched generation that can steer and record hidden states."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import PreTrainedModel

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.network import moved
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.core.site import Site, split_output
from lrs.core.trace import Trace, Watch
from lrs.engines.hf.decode import decode
from lrs.engines.hf.grammar import Grammars, Vocabulary
from lrs.engines.hf.signature import check_bundle
from lrs.engines.hf.states import decoder_layer
from lrs.engines.layers import followed_by, replaced
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.errors import LRSError

MAX_BATCH = 256
CPU_CACHE_BYTES = 8 * 2**30


class HFEngine:
    """With a `recording`, completions carry their hidden states."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        bundle: Bundle | None = None,
        batch_size: int | None = None,
        recording: Recording | None = None,
    ) -> None:
        self.model, self.tokenizer, self.bundle = model, tokenizer, bundle
        self.batch_size, self.recording = batch_size, recording
        if bundle is not None:
            check_bundle(model, bundle)
        configured = model.generation_config.eos_token_id
        stops = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
        self.stop_ids = [token for token in stops if token is not None]

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None
    ) -> list[list[Completion]]:
        prompts = [chat.token_ids(self.tokenizer) for chat in chats]
        return self.complete(prompts, sampling, steering, [chat.schema for chat in chats])

    def complete(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        steering: Settings | None = None,
        all_schemas: Sequence[dict[str, Any] | None] = (),
    ) -> list[list[Completion]]:
        """`generate` for prompts that are already tokens."""
        if not prompts:
            return []
        self.check_context(max(map(len, prompts)), sampling.max_tokens)
        longest = max(map(len, prompts)) + sampling.max_tokens
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        batches = -(-len(order) // max(1, self._rows_that_fit(longest) // sampling.samples))
        size = -(-len(order) // batches)
        generator = torch.Generator(self.model.device).manual_seed(sampling.seed)
        grouped: list[list[Completion]] = [[] for _ in prompts]
        for start in trange(0, len(order), size, unit="batch", leave=False, mininterval=1, disable=batches == 1):
            indices = order[start : start + size]
            schemas = [all_schemas[index] for index in indices] if all_schemas else []
            grammars = Grammars(self._vocabulary, schemas, sampling.samples) if any(schemas) else None
            batch = self._run_batch([prompts[index] for index in indices], sampling, steering, generator, grammars)
            for row, completion in enumerate(batch):
                grouped[indices[row // sampling.samples]].append(completion)
        return grouped

    def close(self) -> None:
        """Nothing runs outside this process."""

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.model.config.get_text_config(decoder=True).vocab_size, self.stop_ids[-1])

    @property
    def context(self) -> float:
        return getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf

    def check_context(self, prompt_length: int, answer_length: int) -> None:
        if prompt_length + answer_length > self.context:
            raise LRSError(
                f"a prompt of {prompt_length} tokens and an answer of {answer_length} exceed "
                f"the model's context of {self.context}: lower max_tokens or shorten the text"
            )

    def _rows_that_fit(self, length: int) -> int:
        """From total memory, not free memory, so that a rerun makes the same batches."""
        if self.batch_size:
            return self.batch_size
        config, device = self.model.config.get_text_config(decoder=True), self.model.device
        heads = config.num_attention_heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * (
            getattr(config, "head_dim", None) or config.hidden_size // heads
        )
        row_bytes = 2 * config.num_hidden_layers * width * length * self.model.dtype.itemsize
        budget = CPU_CACHE_BYTES
        if device.type == "cuda":
            weights = sum(weight.nbytes for weight in self.model.parameters() if weight.device == device)
            budget = (torch.cuda.get_device_properties(device).total_memory - weights) * 2 // 3
        return min(MAX_BATCH, budget // row_bytes)

    def _run_batch(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        steering: Settings | None,
        generator: torch.Generator,
        grammars: Grammars | None,
    ) -> list[Completion]:
        if steering is not None and self.bundle is None:
            raise LRSError("this engine has no bundle, so it cannot steer or score")
        bundle = self.bundle if steering is not None and steering.mode != "off" else None
        if bundle and steering:
            bundle.settings_for(asdict(steering))  # refuses to steer past a missing scope gate
        recording = self.recording
        if bundle and recording and recording.layer != bundle.layer:
            raise LRSError(f"cannot record layer {recording.layer} while steering layer {bundle.layer}")
        count = len(prompts) * sampling.samples
        tap = _Tap(bundle, steering, len(prompts), sampling.samples, recording is not None)
        layer = decoder_layer(self.model, bundle.layer if bundle else recording.layer if recording else 0)
        ids: list[list[int]] = [[] for _ in range(count)]
        confidences: list[list[float]] = [[] for _ in range(count)]
        with replaced(layer, "forward", followed_by(layer.forward, tap.after_layer)):
            for step in decode(self.model, prompts, sampling, self.stop_ids, generator, grammars, lambda: tap.hopeless):
                columns = step.sequences.tolist(), step.ids.tolist(), step.confidence.tolist()
                for sequence, token, confidence in zip(*columns, strict=True):
                    ids[sequence].append(token)
                    confidences[sequence].append(confidence)
                tap.next_rows = step.sequences[step.next_rows], step.confidence[step.next_rows]

        states: Sequence[Tensor | None] = [None] * count
        if recording:
            states = [every[recording.positions(len(every))] for every in tap.states(ids, self.model)]
        traces = tap.traces(ids) if steering is not None else [None] * count
        completions = []
        for row, (tokens, trace) in enumerate(zip(ids, traces, strict=True)):
            truncated = tokens[-1] not in self.stop_ids
            if trace is not None:
                trace.dropped = truncated and len(tokens) < sampling.max_tokens
            completions.append(
                Completion(
                    text=self.tokenizer.decode(tokens if truncated else tokens[:-1], skip_special_tokens=True),
                    truncated=truncated,
                    tokens=len(tokens),
                    prompt_ids=prompts[row // sampling.samples],
                    token_ids=tokens,
                    steering={} if trace is None else trace.summary(per_token=True),
                    confidence=confidences[row],
                    states=states[row],
                )
            )
        return completions


class _Tap:
    """Runs after the layer in each decode step of one batch: records states, then steers."""

    def __init__(
        self, bundle: Bundle | None, settings: Settings | None, prompts: int, samples: int, record: bool
    ) -> None:
        self.bundle, self.settings, self.record = bundle, settings, record
        self.prompts, self.samples, self.rows = prompts, samples, prompts * samples
        self.gate = bundle.gate_for(settings) if bundle and settings else None
        self.prompt_ends: list[Tensor] = []
        self.next_rows: tuple[Tensor, Tensor] | None = None
        """the sequence and confidence of each row in the next forward pass; None for the prompt"""
        self.site: Site | None = None
        self.sequences: list[Tensor] = []
        self.recorded: list[Tensor] = []
        self.results: list[Tensor] = []
        self.hopeless: Tensor | bool = False
        self.watches: list[Watch] = []
        if bundle and settings and settings.stop_below:
            self.watches = [Watch(bundle.scorer, settings.stop_below) for _ in range(self.rows)]

    @functools.cached_property
    def in_scope(self) -> list[bool]:
        """Of each sequence, once the prompts have been read. An opening that they share is read before them."""
        if self.gate is None:
            return [True] * self.rows
        ends = torch.cat(self.prompt_ends)[-self.prompts :]
        return moved(self.gate, ends.device).admits(ends).repeat_interleave(self.samples).tolist()

    def after_layer(self, output: Any) -> None:
        hidden, _ = split_output(output)
        if self.next_rows is None:
            if self.gate:
                self.prompt_ends.append(hidden[:, -1].clone())
            return
        sequences, confidence = self.next_rows
        self.sequences.append(sequences)
        if self.record:
            self.recorded.append(hidden[:, 0].to("cpu", copy=True))
        if self.bundle is not None and self.settings is not None:
            if self.site is None:
                self.site = Site(self.bundle.network, hidden.device, self.rows)
            if len(self.sequences) == 1 or len(sequences) < len(self.sequences[-2]):  # the rows have moved
                is_on = self.site.settings.new_tensor(self.in_scope)[sequences.to(hidden.device), None]
                self.site.settings[: len(hidden)] = torch.where(is_on > 0, is_on.new_tensor(self.settings.row()), 0)
            self.site.confidence[: len(hidden)] = confidence
            torch.ops.lrs.step(hidden, None, self.site.key)
            self.results.append(self.site.results[: len(hidden)].clone())
            if self.watches:
                rewards = zip(sequences.tolist(), self.results[-1][:, 0].tolist(), strict=True)
                verdicts = [self.in_scope[row] and self.watches[row].gives_up(reward) for row, reward in rewards]
                self.hopeless = torch.tensor(verdicts, device=sequences.device)

    def _by_sequence(self, steps: list[Tensor], ids: list[list[int]], empty: Tensor) -> Sequence[Tensor]:
        if not steps:
            return [empty] * len(ids)
        order = torch.cat(self.sequences).cpu().argsort(stable=True)
        return torch.cat(steps).cpu()[order].split([len(tokens) - 1 for tokens in ids])

    def states(self, ids: list[list[int]], model: PreTrainedModel) -> Sequence[Tensor]:
        empty = torch.empty(0, ModelInfo.of(model.config).hidden_size, dtype=model.dtype)
        return self._by_sequence(self.recorded, ids, empty)

    def traces(self, ids: list[list[int]]) -> list[Trace]:
        if self.bundle is None or self.settings is None:
            return [Trace("off") for _ in ids]
        mode, results = self.settings.mode, self._by_sequence(self.results, ids, torch.empty(0, 2))
        return [
            Trace(mode, result[:, 0].tolist(), result[:, 1].bool().tolist(), self.bundle.scorer)
            if in_scope
            else Trace(mode, in_scope=False)
            for result, in_scope in zip(results, self.in_scope, strict=True)
        ]
