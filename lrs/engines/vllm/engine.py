"""The engine for vLLM inside this process."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Sequence
from typing import Any

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import save
from lrs.core.marks import is_mistrals_own
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.hf.loading import load_tokenizer, refuse_if_missing
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.replies import read_reply
from lrs.engines.vllm import KEY
from lrs.engines.vllm.catalog import request_arguments
from lrs.engines.vllm.plugin import register
from lrs.errors import LRSError


class VLLMEngine:
    def __init__(self, model: str, bundle: Bundle | None = None, **arguments: Any) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise LRSError("the vllm engine needs the vllm extra: pip install '.[vllm]' in the project's folder")
        from vllm import LLM

        register()
        self.has_bundle = bundle is not None
        if bundle is not None:
            # Workers read a folder, and this bundle may exist only in memory.
            self._folder = tempfile.TemporaryDirectory(prefix="lrs-")
            save(bundle, self._folder.name)
            arguments["additional_config"] = arguments.get("additional_config", {}) | {KEY: self._folder.name}
        # Given the choice, a small model can fill its whole reply with spaces.
        structured = {"backend": "guidance", "disable_any_whitespace": True}
        # With "vllm", only the stop tokens are read from the model's generation_config.json.
        defaults = {"structured_outputs_config": structured, "generation_config": "vllm"}
        try:
            self.llm = LLM(model, **defaults | arguments)
        except (OSError, ValueError):
            refuse_if_missing(model)
            raise
        self.tokenizer = self.llm.get_tokenizer()
        if is_mistrals_own(self.tokenizer):
            self.tokenizer = load_tokenizer(arguments.get("tokenizer") or model)

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None
    ) -> list[list[Completion]]:
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        if steering is None and self.has_bundle:
            steering = Settings(mode="off")
        prompts = [{"prompt_token_ids": chat.token_ids(self.tokenizer)} for chat in chats]
        parameters = [
            SamplingParams(
                n=sampling.samples,
                max_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                seed=sampling.seed_for(index),
                extra_args=steering and request_arguments(steering),
                structured_outputs=StructuredOutputsParams(json=chat.schema) if chat.schema else None,
            )
            for index, chat in enumerate(chats)
        ]
        return [
            [_completion(self.tokenizer, request.prompt_token_ids, output) for output in request.outputs]
            for request in self.llm.generate(prompts, parameters, use_tqdm=False)
        ]

    def close(self) -> None:
        """Give back the GPU's memory."""
        self.llm.llm_engine.engine_core.shutdown()


def _completion(tokenizer: Any, prompt_ids: list[int], output: Any) -> Completion:
    result = dict(getattr(output, KEY, {}))
    text, truncated = read_reply(tokenizer, prompt_ids, output.token_ids, output.finish_reason == "stop")
    return Completion(
        text=text,
        truncated=truncated,
        tokens=len(output.token_ids),
        prompt_ids=prompt_ids,
        token_ids=list(output.token_ids),
        confidence=result.pop("confidence", None),
        steering=result,
    )
