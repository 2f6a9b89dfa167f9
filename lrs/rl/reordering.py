"""MR-RLVR's reordering task: shuffle a solution's steps, and reward their true order."""

import random
import re

from lrs.rl.solutions import DISPLAYED, Skipped, Task, working
from lrs.tasks.answers import after_reasoning, last_box
from lrs.tasks.problems import Problem

MIN_STEPS, MAX_STEPS = 3, 12
_BREAK = re.compile(
    rf"{DISPLAYED}|(?P<break>\n+|(?:(?<=[a-z]{{2}}[.?])(?<!Mrs\.)|(?<=[$)\d][.?]))\s+(?=[A-Z]))", re.DOTALL
)
_NUMBERING = re.compile(
    r"^(?:[\s*#-]*(?:step\s*\d+\b[\s*:.)-]*|\(?\d{1,2}[.):]\s+(?=\D)|(?:first|second|third|final|last)(?:ly)?,\s*))+",
    re.IGNORECASE,
)


def steps_of(text: str) -> list[str]:
    """Lines and sentences, never split inside a formula, and without the numbering that tells their order."""
    text = "\n".join(_NUMBERING.sub("", line) for line in text.splitlines())
    cuts = [found.end() for found in _BREAK.finditer(text) if found["break"]]
    pieces = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
    steps = [" ".join(_NUMBERING.sub("", piece).split()) for piece in pieces]
    return [step for step in steps if re.search(r"\w", step)]


def order_task(problem: Problem, chance: random.Random) -> Task:
    steps = steps_of(working(problem))
    if not MIN_STEPS <= len(steps) <= MAX_STEPS:
        raise Skipped(f"not {MIN_STEPS} to {MAX_STEPS} steps")
    if len(set(steps)) < len(steps):
        raise Skipped("a repeated step makes the order ambiguous")
    shown = steps
    while shown == steps:
        shown = chance.sample(steps, len(steps))
    lines = "\n".join(f"{label}. {step}" for label, step in enumerate(shown, 1))
    request = f"Reply with the numbers 1 to {len(steps)} in the right order, separated by commas."
    prompt = f"{problem.text}\n\nThe steps of its solution are shuffled:\n{lines}\n\n{request}"
    return Task("order", prompt, [str(shown.index(step) + 1) for step in steps])


def order_reward(reply: str, order: list[str]) -> float:
    """The share of steps in their true position, by the last box or line. Anything but a permutation earns nothing."""
    text = after_reasoning(reply)
    line = re.sub(r"(?<=\d)\s*->?", ",", last_box(text) or text.rpartition("\n")[2])
    guess = re.findall(r"-?\d+", line)
    if sorted(guess) != sorted(order) or re.search(r"\d\s*[+=/]\s*\d", line):  # "2 + 1 = 3" is a sum, not an order
        return 0.0
    return sum(ours == theirs for ours, theirs in zip(order, guess, strict=True)) / len(order)
