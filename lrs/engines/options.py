"""Choosing and opening an engine."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lrs.engines.protocol import TIMEOUT, Engine
from lrs.errors import LRSError

if TYPE_CHECKING:
    from lrs.core.bundle import Bundle


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "hf"
    """hf (Transformers), vllm (in this process), or the URL of an OpenAI-compatible server"""
    device: str | None = None
    """such as cpu or cuda:1; auto spreads the model over all GPUs"""
    dtype: str = "auto"
    """auto, float32, bfloat16 or float16"""
    batch_size: int | None = None
    """sequences at a time, or requests at a time for a server"""
    served_model: str | None = None
    """the model's name on the server, if it differs"""
    timeout: float = TIMEOUT
    """seconds to wait for a server's reply before trying again"""
    vllm_args: str = "{}"
    """JSON object of further arguments for vllm.LLM"""

    def __post_init__(self) -> None:
        if self.kind not in ("hf", "vllm", "server"):
            raise LRSError(f"the engine must be hf, vllm or a URL such as http://HOST:8000/v1; got {self.engine!r}")
        if self.dtype not in ("auto", "float32", "bfloat16", "float16"):
            raise LRSError(f"dtype must be auto, float32, bfloat16 or float16; got {self.dtype!r}")
        if (self.batch_size is not None and self.batch_size < 1) or not 0 < self.timeout <= 1e6:
            raise LRSError("batch_size must be at least 1, and timeout above 0 and at most a million")

    @property
    def kind(self) -> str:
        return "server" if self.engine.startswith(("http://", "https://")) else self.engine

    def open(self, model: str, bundle: Bundle | None = None, *others: Bundle) -> Engine:
        """vLLM must know at its start of any `others` that it will steer with."""
        if self.kind == "server":
            from lrs.engines.openai import OpenAIEngine

            return OpenAIEngine(self.engine, self.served_model or model, self.batch_size, self.timeout)
        if self.kind == "vllm":
            from lrs.engines.vllm.engine import VLLMEngine

            try:
                arguments = dict(json.loads(self.vllm_args))
            except (ValueError, TypeError):
                raise LRSError(f"vllm_args must be a JSON object; got {self.vllm_args!r:.60}") from None
            return VLLMEngine(model, bundle, *others, **{"dtype": self.dtype} | arguments)
        from lrs.engines.hf.engine import HFEngine
        from lrs.engines.hf.loading import load_model, load_tokenizer

        return HFEngine(load_model(model, self.device, self.dtype), load_tokenizer(model), bundle, self.batch_size)
