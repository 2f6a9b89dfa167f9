"""Rewards that need no judge: the answer's grade, and a bundle's latent score."""

import os
from collections.abc import Sequence
from typing import Any

from lrs.core.prompt import PromptStyle
from lrs.rl.completions import TemplateArguments, prompt_ids, texts_of
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem

BOX_THE_ANSWER = PromptStyle(instruction="Put the final answer in \\boxed{}.")


def answer_rows(problems: Sequence[Problem], style: PromptStyle = BOX_THE_ANSWER) -> list[dict[str, Any]]:
    return [{"prompt": list(style.chat(problem.text).messages), "answer": problem.answer} for problem in problems]


def answer_reward(completions: Sequence[Any], answer: Sequence[str | float], **columns: Any) -> list[float]:
    """1 for a right final answer, else 0."""
    return [grade.credit for grade in map(Grader(), texts_of(completions, columns.get("prompts")), answer, strict=True)]


class LatentReward:
    """A bundle's score of each rollout. `model` must be frozen: the policy could learn to fake its own states."""

    __name__ = "latent"

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        bundle: Any | str | os.PathLike[str],
        chat_template_kwargs: TemplateArguments = None,
    ) -> None:
        from lrs.core.bundle_files import load

        self.model, self.tokenizer, self.bundle = model, tokenizer, load(bundle)
        self.chat_template_kwargs = chat_template_kwargs

    def __call__(self, prompts: Sequence[Any], completion_ids: Sequence[list[int]], **columns: Any) -> list[float]:
        from lrs.engines.hf.score import score

        scores = []
        starts = prompt_ids(self.tokenizer, prompts, self.chat_template_kwargs, columns)
        for start, ids in zip(starts, completion_ids, strict=True):
            # An answer that is empty, or only its end token, is certainly not right.
            scores.append((len(ids) > 1 and score(self.model, self.bundle, start + list(ids), len(start)).score) or 0.0)
        return scores
