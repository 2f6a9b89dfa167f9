"""MR-RLVR on real solutions: the time to build the tasks, and a run of the first stage on a CPU."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections import Counter
from typing import Any

import numpy as np

from benchmarks.timing import show
from examples import smoke
from lrs.core.prompt import Chat
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.rl import mr_rlvr
from lrs.tasks.problems import read_problems

HELD_OUT, MAX_TOKENS, MAX_PROMPT_LETTERS = 200, 40, 480


def held_out_reward(model: str, rows: list[dict[str, Any]]) -> dict[str, float]:
    replies = EngineOptions().open(model).generate([Chat(row["prompt"]) for row in rows], Sampling(MAX_TOKENS))
    kinds = np.array([row["kind"] for row in rows])
    rewards = np.array(
        mr_rlvr.process_reward([reply.text for (reply,) in replies], kinds, [row["target"] for row in rows])
    )
    by_kind = {kind: rewards[kinds == kind].mean().round(3) for kind in ("fill", "order")}
    return {"all": rewards.mean().round(3), "standard_error": (rewards.std() / len(rewards) ** 0.5).round(3), **by_kind}


def first_stage(rows: list[dict[str, Any]], steps: int) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows = [row for row in rows if len(row["prompt"][-1]["content"]) <= MAX_PROMPT_LETTERS]
    held_out, training = rows[:HELD_OUT], rows[HELD_OUT:]
    chance = np.mean([1 / len(row["target"]) for row in held_out if row["kind"] == "order"]).round(3)
    show(before=held_out_reward(smoke.MODEL, held_out), random_order=chance)
    with tempfile.TemporaryDirectory() as folder:
        settings = mr_rlvr.GRPO | smoke.SETTINGS | {"max_steps": steps, "max_completion_length": MAX_TOKENS}
        config = GRPOConfig(folder, **settings | {"logging_steps": 10, "learning_rate": 2e-5})
        trainer = GRPOTrainer(smoke.MODEL, mr_rlvr.process_reward, config, train_dataset=Dataset.from_list(training))
        seconds = trainer.train().metrics["train_runtime"]
        trainer.save_model()
        show(after=held_out_reward(folder, held_out), steps=steps, minutes=round(seconds / 60, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="problems with worked solutions")
    parser.add_argument("--steps", type=int, default=0, help="also train on the first file's shorter tasks")
    options = parser.parse_args()
    built = []
    for path in options.files:
        started = time.perf_counter()
        rows, skipped = mr_rlvr.process_rows(read_problems(path))
        seconds = round(time.perf_counter() - started, 2)
        show(file=path, seconds=seconds, tasks=Counter(row["kind"] for row in rows), skipped=skipped)
        built.append(rows)
    if options.steps:
        first_stage(built[0], options.steps)


if __name__ == "__main__":
    main()
