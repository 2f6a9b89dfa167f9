"""Our decode loop beside Transformers' `generate()` and `generate_batch`, in CPU seconds for greedy answers."""

from __future__ import annotations

import argparse
import statistics
import time
from unittest.mock import patch

from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.timing import show, show_machine
from lrs.core.prompt import PromptStyle
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import load_model, load_tokenizer
from lrs.engines.protocol import Sampling
from lrs.tasks.problems import read_problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tokenizer = load_tokenizer(options.model)
    problems = read_problems(options.problems)[: options.count]
    prompts = [PromptStyle().chat(problem.text).token_ids(tokenizer) for problem in problems]
    ours = load_model(options.model, "cpu")
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=ours.dtype)
    # Every rival gets our packed weights, so that only the loops and caches differ.
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        if "forward" in vars(mine):
            theirs.forward = mine.forward

    def engine(model: object, is_lean: bool) -> int:
        with patch("lrs.engines.hf.engine.has_plain_attention", return_value=is_lean):
            groups = engines[model].complete(prompts, Sampling(options.max_tokens))
        return sum(answer.tokens for (answer,) in groups)

    def generate_batch() -> int:
        config = GenerationConfig(max_new_tokens=options.max_tokens, eos_token_id=tokenizer.eos_token_id)
        cache = ContinuousBatchingConfig(page_size=32, num_blocks=16 * len(prompts), max_batch_tokens=512)
        outputs = stock.generate_batch(prompts, config, cache, warmup=False)
        return sum(len(output.generated_tokens) for output in outputs.values())

    engines = {model: HFEngine(model, tokenizer) for model in (ours, stock)}
    rivals = {
        "ours": lambda: engine(ours, True),
        "generate": lambda: engine(stock, False),
        "generate_batch": generate_batch,
    }
    speeds: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(options.rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            started = time.process_time()
            speeds[name].append(rivals[name]() / (time.process_time() - started))
    show_machine()
    for name, rounds in speeds.items():
        show(rival=name, tokens_per_cpu_s=round(statistics.median(rounds)), rounds=list(map(round, rounds)))


if __name__ == "__main__":
    main()
