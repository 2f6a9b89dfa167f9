"""A first look at the model's answers, so that a hopeless fit stops in its first minutes."""

import random
from collections import Counter
from dataclasses import replace
from typing import Any

from lrs import progress
from lrs.errors import LRSError
from lrs.training.collect import Collection

SECOND_LOOK, NEARLY_NONE = 4, 0.03
ADVICE = {
    "right": "Use harder problems, or sample with a `temperature`",
    "wrong": "Use easier problems, and check with lrs problems that their answers are read as you meant",
    "cut off": "Raise `max_tokens`",
    "unreadable": "Say how to write the answer with `instruction`, or choose another `grader`",
}


def check_sample(collection: Collection, size: int) -> None:
    """Stops only once a second, larger look agrees with the first."""
    progress.stage("answering a sample")
    sampling, items = replace(collection.sampling, samples=1), collection.items
    problems: list[Any] = random.Random(sampling.seed).sample(items, min(SECOND_LOOK * size, len(items)))
    grader, counts = collection.grader, Counter[str]()
    for part in filter(None, (problems[:size], problems[size:])):
        with progress.bar("sample", len(part)) as bar:
            chats = [collection.prompt.chat(problem.text) for problem in part]
            groups = collection.session.engine().generate(chats, sampling, None, bar.update)
        for problem, (answer,) in zip(part, groups, strict=True):
            grade = grader(answer.text, problem.answer, answer.truncated)
            mistake = "unreadable" if grader.is_built_in and not grade.extracted else "wrong"
            counts["right" if grade.correct else "cut off" if grade.outcome == "truncated" else mistake] += 1
        share, found = counts["right"] / counts.total(), ", ".join(f"{counts[kind]} {kind}" for kind in ADVICE)
        progress.say(f"base accuracy {share:.0%} on a sample of {counts.total()} ({found})")
        if NEARLY_NONE < share < 1 - NEARLY_NONE:
            return
    raise LRSError(
        f"a bundle learns from both right and wrong answers, but of {counts.total()} there were {found}. "
        f"{ADVICE[max(counts, key=counts.__getitem__)]}. To go on anyway, set `sample_size` to 0"
    )
