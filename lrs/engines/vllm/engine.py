"""The engine for vLLM inside this process."""

import importlib.util
import io
import tempfile
from collections.abc import Sequence
from typing import Any, Self

from tqdm import tqdm

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import save
from lrs.core.marks import is_mistrals_own
from lrs.core.prompt import Chat
from lrs.core.settings import Settings
from lrs.engines.hf.loading import load_tokenizer, refuse_if_missing
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.replies import read_reply
from lrs.engines.vllm import KEY
from lrs.engines.vllm.catalog import PREFIX, request_arguments
from lrs.engines.vllm.plugin import register
from lrs.errors import LRSError
from lrs.progress import Progress, unwatched


class VLLMEngine:
    def __init__(self, model: str, bundle: Bundle | None = None, *others: Bundle, **arguments: Any) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise LRSError("the vllm engine needs the vllm extra: pip install '.[vllm]' in the project's folder")
        from vllm import LLM

        register()
        # Workers read folders, and a bundle may exist only in memory.
        self._folder, self._served = tempfile.TemporaryDirectory(prefix="lrs-"), dict[str, str]()
        for name, served in {each.behaviour(): each for each in (bundle, *others) if each}.items():
            save(served, self._served.setdefault(name, f"{self._folder.name}/{name}"))
        if self._served:
            arguments["additional_config"] = arguments.get("additional_config", {}) | {KEY: self._served}
        self.use(bundle)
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

    def serves(self, bundle: Bundle | None) -> bool:
        return bundle is None or bundle.behaviour() in self._served

    def use(self, bundle: Bundle | None) -> Self:
        self._choice = {f"{PREFIX}bundle": bundle.behaviour()} if bundle else {}
        return self

    def generate(
        self, chats: Sequence[Chat], sampling: Sampling, steering: Settings | None = None, done: Progress = unwatched
    ) -> list[list[Completion]]:
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        def relay(items: Any = None, **options: Any) -> Any:
            """vLLM tells of finished requests only to a progress bar."""
            bar = tqdm(file=io.StringIO(), **options)
            bar.update = done
            return bar if items is None else items

        if steering is None and self._served:
            steering = Settings(mode="off")
        prompts = [{"prompt_token_ids": chat.token_ids(self.tokenizer)} for chat in chats]
        parameters = [
            SamplingParams(
                n=sampling.samples,
                max_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                seed=sampling.seed_for(index),
                extra_args=steering and request_arguments(steering) | self._choice,
                structured_outputs=StructuredOutputsParams(json=chat.schema) if chat.schema else None,
            )
            for index, chat in enumerate(chats)
        ]
        return [
            [_completion(self.tokenizer, request.prompt_token_ids, output) for output in request.outputs]
            for request in self.llm.generate(prompts, parameters, use_tqdm=relay)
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
