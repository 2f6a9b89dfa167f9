"""A job's hold on its model, which loads on first use and only once."""

import functools
import gc
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.tensors import checksum
from lrs.engines.hf.architecture import info_of
from lrs.engines.hf.decode import KeptPrompts
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import load_info, load_model, load_tokenizer
from lrs.engines.hf.states import unwrapped
from lrs.engines.identity import model_identity
from lrs.engines.layers import replaced
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Engine, Recording
from lrs.errors import LRSError

Model = str | os.PathLike[str] | nn.Module


class Session(AbstractContextManager["Session"]):
    """A model that is already loaded is borrowed, and is as it was after `close`."""

    def __init__(self, model: Model, tokenizer: Any = None, **options: Any) -> None:
        if unknown := options.keys() - EngineOptions.__dataclass_fields__:
            raise LRSError(f"unknown argument {min(unknown)!r}: the keywords are the flags in the command's help")
        self.options, self._tokenizer = EngineOptions(**options), tokenizer
        self._borrowed = unwrapped(model) if isinstance(model, nn.Module) else None
        self.name = str(self._borrowed.config.name_or_path or "" if self._borrowed else model)
        if self._borrowed and (self.options.engine, self.options.dtype) != ("hf", "auto"):
            raise LRSError("a loaded model runs in Transformers as it is: give its name, or drop `engine` and `dtype`")
        if self._borrowed and not (tokenizer or self.name):
            raise LRSError("this model has no name to find its tokenizer by: pass `tokenizer`")
        self.expected: Sequence[Bundle] = ()
        """bundles that the job will use, so that vLLM can start with them all"""
        self._local: HFEngine | None = None
        self._kept_prompts: KeptPrompts | None = None
        self._remote: Any = None
        self._undo, self._turn = ExitStack(), threading.Lock()

    def __exit__(self, *error: object) -> None:
        self.close()

    @functools.cached_property
    def info(self) -> ModelInfo:
        return info_of(self._borrowed.config) if self._borrowed else load_info(self.name)

    @functools.cached_property
    def files(self) -> str:
        """The model's identity by content. A loaded model may differ from its files, so its weights are read."""
        if not self._borrowed:
            return model_identity(self.name)
        tokenizer = self.local().tokenizer
        return checksum(self._borrowed.state_dict(), [len(tokenizer), tokenizer.chat_template])

    def local(self, bundle: Bundle | None = None, recording: Recording | None = None) -> HFEngine:
        """Transformers, which alone gives hidden states and gradients."""
        if self._local is None:
            if self.options.kind == "vllm":  # the two would not fit on one GPU
                self.close()
            model = self._borrow() if self._borrowed else load_model(self.name, self.options.device, self.options.dtype)
            batch_size = self.options.batch_size if self.options.kind == "hf" else None
            self._local = HFEngine(model, self._tokenizer or load_tokenizer(self.name), batch_size=batch_size)
        self._local.kept_prompts = self._kept_prompts
        return self._local.use(bundle, recording)

    @contextmanager
    def keeping_prompts(self) -> Iterator[None]:
        """Transformers reads a prompt once for all attempts at it, as vLLM's prefix cache does. Keep to one bundle."""
        kept = self._kept_prompts = KeptPrompts()
        try:
            yield
        finally:
            self._kept_prompts = None
            kept.forget()

    def engine(self, bundle: Bundle | None = None) -> Engine:
        """The engine that the options name. A server steers with its own default bundle."""
        with self._turn:
            if self.options.kind == "hf":
                return self.local(bundle)
            if self.options.kind == "vllm" and not (self._remote and self._remote.serves(bundle)):
                self.close()
            self._remote = self._remote or self.options.open(self.name, bundle, *self.expected)
            return self._remote.use(bundle) if self.options.kind == "vllm" else self._remote

    def leave_server(self) -> None:
        """A server cannot load a bundle that is still being made, so that work falls to Transformers."""
        if self.options.kind == "server":
            self.options = replace(self.options, engine="hf", served_model=None, batch_size=None)

    def _borrow(self) -> Any:
        assert self._borrowed
        for module in self._borrowed.modules():
            self._undo.enter_context(replaced(module, "training", False))
        for weight in filter(lambda weight: weight.requires_grad, self._borrowed.parameters()):
            self._undo.callback(weight.requires_grad_(False).requires_grad_)
        return self._borrowed

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        was_on_gpu = self._local and self._local.model.device.type == "cuda"
        self._local = self._remote = None
        vars(self).pop("files", None)
        self._undo.close()
        if was_on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
