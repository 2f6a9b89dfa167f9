"""Masked-and-Reordered RLVR (Wang, Gao and Ke, arXiv 2511.17473).

Stage one trains on `process_rows` with `process_reward`; stage two on `answer_rows` with `answer_reward`.
"""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lrs.core.prompt import PromptStyle
from lrs.rl.completions import texts_of
from lrs.rl.masking import fill_reward, masked_task
from lrs.rl.reordering import order_reward, order_task
from lrs.rl.rewards import answer_reward, answer_rows
from lrs.rl.solutions import Skipped, Task
from lrs.tasks.problems import Problem

__all__ = ["GRPO", "answer_reward", "answer_rows", "process_reward", "process_rows"]

GRPO = {"loss_type": "grpo", "beta": 0.001, "num_generations": 8}
"""for `GRPOConfig`, in both stages"""
REWARDS = {"fill": fill_reward, "order": order_reward}
# A small model seldom finds the reply's format unaided, and a group of equal rewards teaches nothing.
EXAMPLES = {
    "fill": (
        "Fill in the hidden formulas:\nTwo pairs make [1], and one more makes [2].",
        "[1] 2 * 2 = 4\n[2] 4 + 1 = 5",
    ),
    "order": ("Put these steps in order:\n1. Drink the tea.\n2. Boil water.\n3. Brew the tea.", "2, 3, 1"),
}


def _task(problem: Problem, min_masks: int, chance: random.Random) -> Task:
    """Either kind at random, or the other where that one cannot be built."""
    if not problem.solution:
        raise Skipped("no worked solution")
    builders = [lambda: masked_task(problem, min_masks), lambda: order_task(problem, chance)]
    reasons = []
    for build in chance.sample(builders, 2):
        try:
            return build()
        except Skipped as reason:
            reasons.append(str(reason))
    raise Skipped(", and ".join(sorted(reasons)))


def process_rows(
    problems: Sequence[Problem], min_masks: int = 3, seed: int = 0
) -> tuple[list[dict[str, Any]], Counter[str]]:
    """One task for each solution, and how many were skipped for each reason."""
    chance, rows = random.Random(seed), []
    skipped: Counter[str] = Counter()
    for problem in problems:
        try:
            task = _task(problem, min_masks, chance)
        except Skipped as reason:
            skipped[str(reason)] += 1
        else:
            chat = PromptStyle().chat(task.prompt, (EXAMPLES[task.kind],))
            rows.append(task._asdict() | {"prompt": list(chat.messages)})
    return rows, skipped


def process_reward(
    completions: Sequence[Any], kind: Sequence[str], target: Sequence[list[str]], **columns: Any
) -> list[float]:
    replies = texts_of(completions, columns.get("prompts"))
    return [REWARDS[task](reply, wanted) for reply, task, wanted in zip(replies, kind, target, strict=True)]
