"""`lrs collect` beside plain batched `generate()` on the same problems. Only `collect` pays for loading and grading."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import show, show_machine
from lrs.core.prompt import PromptStyle
from lrs.engines.protocol import Sampling
from lrs.engines.session import Session
from lrs.tasks.problems import read_problems
from lrs.training.collect import Collection, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=320)
    options = parser.parse_args()
    problems = read_problems(options.problems)[: options.count]
    show_machine()

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        store = Collection(Session(options.model), problems, sampling=Sampling(options.max_tokens)).run(Path(folder))
        ours = summary(store)["tokens"] / (time.perf_counter() - started)

    model = AutoModelForCausalLM.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    prompts = [PromptStyle().chat(problem.text).token_ids(tokenizer) for problem in problems]
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
    started = time.perf_counter()
    answers = model.generate(**batch, max_new_tokens=options.max_tokens, do_sample=False)[:, batch.input_ids.shape[1] :]
    is_stop = answers == tokenizer.eos_token_id
    plain = int((is_stop.cumsum(1) - is_stop.long() == 0).sum()) / (time.perf_counter() - started)
    show(
        problems=len(problems),
        collect_tokens_s=round(ours),
        generate_tokens_s=round(plain),
        ratio=round(ours / plain, 2),
    )


if __name__ == "__main__":
    main()
