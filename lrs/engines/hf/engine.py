"""The Transformers engine: batched generation that can steer and record hidden states."""

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lrs.core.bundle import Bundle
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.hf.architecture import end_ids, has_plain_attention, info_of, rope_limit
from lrs.engines.hf.capacity import Capacity
from lrs.engines.hf.decode import KeptPrompts, decode
from lrs.engines.hf.grammar import Grammars
from lrs.engines.hf.sampler import Sampler
from lrs.engines.hf.score import score_lone_tokens
from lrs.engines.hf.signature import check_bundle
from lrs.engines.hf.states import decoder_layer, layer_states
from lrs.engines.hf.stock import Batching, decode_stock
from lrs.engines.hf.tap import Tap
from lrs.engines.layers import tapped
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.engines.replies import read_reply
from lrs.errors import LRSError
from lrs.progress import Progress, unwatched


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
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.bundle: Bundle | None = None
        self.kept_prompts: KeptPrompts | None = None
        self.use(bundle, recording)
        self.stop_ids = end_ids(model.generation_config) + end_ids(tokenizer)

    def use(self, bundle: Bundle | None, recording: Recording | None = None) -> Self:
        if bundle is not None and bundle is not self.bundle:
            check_bundle(self.model, bundle)
        if recording is not None:  # refuses a layer that cannot be read, before any work is done
            layer_states(self.model, recording.layer, [[1, 1, 1]])
        self.bundle, self.recording = bundle, recording
        return self

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None, done: Progress = unwatched
    ) -> list[list[Completion]]:
        prompts = [chat.token_ids(self.tokenizer) for chat in chats]
        return self.complete(prompts, sampling, steering, [chat.schema for chat in chats], done)

    def complete(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        steering: Settings | None = None,
        all_schemas: Sequence[dict[str, Any] | None] = (),
        done: Progress = unwatched,
    ) -> list[list[Completion]]:
        """`generate` for prompts that are already tokens."""
        if not prompts:
            return []
        self.check_context(max(map(len, prompts)), sampling.max_tokens)
        batches, sampling = self._plan(prompts, sampling)
        generator = torch.Generator(self.model.device).manual_seed(sampling.seed)
        grouped: list[list[Completion]] = [[] for _ in prompts]
        for indices in batches:
            schemas = [all_schemas[index] for index in indices] if all_schemas else []
            grammars = Grammars(self._vocabulary, schemas, sampling.samples) if any(schemas) else None
            sampler = Sampler(len(indices), sampling, self.stop_ids, generator, grammars, done)
            batch = self._run_batch([prompts[index] for index in indices], sampler, steering)
            for row, completion in enumerate(batch):
                grouped[indices[row // sampling.samples]].append(completion)
        return grouped

    def close(self) -> None:
        """Nothing runs outside this process."""

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        size = max(self.model.config.get_text_config(decoder=True).vocab_size, len(self.tokenizer))
        return from_tokenizer(self.tokenizer, size, self.stop_ids[-1])

    @property
    def context(self) -> float:
        limit = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        return limit if limit > 0 else math.inf

    def check_context(self, prompt_length: int, answer_length: int) -> None:
        if prompt_length + answer_length > self.context:
            raise LRSError(
                f"a prompt of {prompt_length} tokens and an answer of {answer_length} exceed "
                f"the model's context of {self.context}: lower max_tokens or shorten the text"
            )

    @functools.cached_property
    def _capacity(self) -> Capacity:
        return Capacity(self.model)

    @functools.cached_property
    def _batching(self) -> Batching:
        return Batching(self.model)

    def _plan(self, prompts: Sequence[list[int]], sampling: Sampling) -> tuple[list[list[int]], Sampling]:
        """The prompts' indices in even batches of like lengths, and the sampling of each batch."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        longest, groups = len(prompts[order[-1]]) + sampling.max_tokens, [order]
        if not has_plain_attention(self.model, longest):
            if not self._batching.takes_neighbours:
                return [[index] for index in order for _ in range(sampling.samples)], replace(sampling, samples=1)
            if longest > rope_limit(self.model) or not self._batching.takes_padding:
                groups = [list(group) for _, group in itertools.groupby(order, lambda index: len(prompts[index]))]
        held = longest + (len(prompts[order[-1]]) if self.kept_prompts else 0)
        most = 1 if len(prompts) == 1 else (self.batch_size or self._capacity.rows(held)) // sampling.samples
        batches = []
        for group in groups:
            size = math.ceil(len(group) / math.ceil(len(group) / max(1, most)))
            batches += [group[start : start + size] for start in range(0, len(group), size)]
        return batches, sampling

    def _run_batch(self, prompts: list[list[int]], sampler: Sampler, steering: Settings | None) -> list[Completion]:
        if steering is not None and self.bundle is None:
            raise LRSError("this engine has no bundle, so it cannot steer or score")
        bundle = self.bundle if steering is not None and steering.mode != "off" else None
        if bundle and steering:
            bundle.settings_for(asdict(steering))  # refuses to steer past a missing scope gate
        model, recording, sampling = self.model, self.recording, sampler.sampling
        if bundle and recording and recording.layer != bundle.layer:
            raise LRSError(f"cannot record layer {recording.layer} while steering layer {bundle.layer}")
        ids, longest, reader = sampler.ids, max(map(len, prompts)), bundle or recording
        tap = Tap(bundle, steering, len(ids), longest, info_of(model.config).hidden_size, recording is not None)
        lean = functools.partial(decode, kept_prompts=self.kept_prompts)
        loop = lean if has_plain_attention(model, longest + sampling.max_tokens) else decode_stock
        with tapped(decoder_layer(model, reader.layer), tap.after_layer) if reader else nullcontext():
            loop(model, prompts, sampler, tap)
        sampler.count_running(0)

        states: Sequence[Tensor | None] = [None] * len(ids)
        if recording:
            states = [every[recording.positions(len(every))] for every in tap.states(ids, model.dtype)]
        traces: Sequence[Any] = tap.traces(ids) if steering is not None else [None] * len(ids)
        if bundle and sampling.max_tokens == 1:
            texts = [prompts[row // sampling.samples] + tokens for row, tokens in enumerate(ids)]
            score_lone_tokens(model, bundle, traces, texts, self.stop_ids)
        completions = []
        for row, (tokens, trace) in enumerate(zip(ids, traces, strict=True)):
            prompt, stopped = prompts[row // sampling.samples], tokens[-1] in self.stop_ids
            if trace is not None:
                trace.dropped = not stopped and len(tokens) < sampling.max_tokens
            text, truncated = read_reply(self.tokenizer, prompt, tokens, stopped)
            completions.append(
                Completion(
                    text=text,
                    truncated=truncated,
                    tokens=len(tokens),
                    prompt_ids=prompt,
                    token_ids=tokens,
                    steering={} if trace is None else trace.summary(per_token=True),
                    confidence=sampler.confidences[row],
                    states=states[row],
                )
            )
        return completions
