"""Rewards that need no judge: the answer's grade, and a bundle's latent score."""

import os
from collections.abc import Sequence
from typing import Any

from lrs.core.prompt import Chat, PromptStyle
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem

Message = dict[str, str]
BOX_THE_ANSWER = PromptStyle(instruction="Put the final answer in \\boxed{}.")


def text_of(completion: str | Sequence[Message]) -> str:
    """TRL passes text, or messages for a chat data set."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def answer_rows(problems: Sequence[Problem], style: PromptStyle = BOX_THE_ANSWER) -> list[dict[str, Any]]:
    return [{"prompt": list(style.chat(problem.text).messages), "answer": problem.answer} for problem in problems]


def answer_reward(completions: Sequence[Any], answer: Sequence[str], **columns: Any) -> list[float]:
    """1 for a right final answer, else 0."""
    grade = Grader()
    return [grade(text_of(completion), gold).credit for completion, gold in zip(completions, answer, strict=True)]


class LatentReward:
    """A bundle's score of each rollout. `model` must be frozen: the policy could learn to fake its own states."""

    __name__ = "latent"

    def __init__(self, model: Any, tokenizer: Any, bundle: Any | str | os.PathLike[str]) -> None:
        from lrs.core.bundle_files import load

        self.model, self.tokenizer, self.bundle = model, tokenizer, load(bundle)

    def __call__(self, prompts: Sequence[Any], completion_ids: Sequence[list[int]], **columns: Any) -> list[float]:
        from lrs.engines.hf.states import score

        scores = []
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            start = self.tokenizer.encode(prompt) if isinstance(prompt, str) else Chat(prompt).token_ids(self.tokenizer)
            # An empty answer has no token to score, and is certainly not right.
            scores.append((ids and score(self.model, self.bundle, start + list(ids), len(start)).score) or 0.0)
        return scores
