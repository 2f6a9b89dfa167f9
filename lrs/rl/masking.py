"""MR-RLVR's masked-then-fill task: hide a solution's formulas, and reward their recovery."""

import re
from collections import Counter
from difflib import SequenceMatcher

from lrs.rl.solutions import DISPLAYED, Skipped, Task, working
from lrs.tasks.answers import after_reasoning
from lrs.tasks.problems import Problem
from lrs.tasks.symbolic import verifier

MAX_MASKS, MAX_FORMULA = 12, 200
_TERM = r"[($]*\d(?:[\d,.]*\d)?%?\)*"
_PLAIN_EQUATION = rf"(?<![\w.]){_TERM}(?: ?[-+*/x\u00d7] ?{_TERM})+(?: ?= ?{_TERM}(?: ?[-+*/x\u00d7] ?{_TERM})*)+"
_FORMULA = re.compile(rf"(?P<plain>{_PLAIN_EQUATION})|{DISPLAYED}", re.DOTALL)
INSTRUCTION = "Some formulas in this solution are hidden. Reply with one line for each, such as:\n[1] 2 + 3 = 5"


def _bare(formula: str) -> str:
    return re.sub(r"\s|\\?\$|\\[\[\]()!,]|&|\\(?:begin|end)\{\w+\*?\}|[.,]+(?=[\s$]*(?:\\\])?\Z)", "", formula)


def masked_task(problem: Problem, min_masks: int) -> Task:
    """Equal formulas share a mask. None is hidden that the problem or the visible text would give away."""
    text = working(problem)
    spans = [match for match in _FORMULA.finditer(text) if "=" in match[0] and len(match[0]) <= MAX_FORMULA]
    hidden = list({_bare(match[0]): match[0] for match in spans})[-MAX_MASKS:]
    while True:
        visible = _FORMULA.sub(lambda match, hidden=hidden: "\0" if _bare(match[0]) in hidden else match[0], text)  # type: ignore[misc]
        readable = _bare(f"{problem.text}\0{visible}")
        if (unreadable := [formula for formula in hidden if formula not in readable]) == hidden:
            break
        hidden = unreadable
    if len(hidden) < min_masks:
        raise Skipped(f"fewer than {min_masks} formulas to hide")
    # The final answer would give away the last formula's result.
    if problem.answer != "":
        visible = re.sub(rf"(?<![\w.]){re.escape(str(problem.answer))}(?!\w|\.\d)", "?", visible)
    pieces = visible.split("\0")
    numbers = [hidden.index(bare) + 1 for match in _FORMULA.finditer(text) if (bare := _bare(match[0])) in hidden]
    shown = pieces[0] + "".join(f"[{number}]{piece}" for number, piece in zip(numbers, pieces[1:], strict=True))
    formulas = {_bare(match[0]): " ".join(match[0].split()) for match in spans}
    return Task("fill", f"{problem.text}\n\nSolution:\n{shown}\n\n{INSTRUCTION}", [formulas[bare] for bare in hidden])


def match(guess: str, formula: str) -> float:
    """1 if each side is mathematically equal to its counterpart, else the similarity of the two texts."""
    sides, guessed = _bare(formula).split("="), _bare(guess).split("=")
    hedges = r";|\bor\b"
    if len(guessed) > len(sides) or len(re.findall(hedges, guess)) > len(re.findall(hedges, formula)):
        return 0.0
    if len(guess) > 2 * MAX_FORMULA:
        return 0.0
    pairs = reversed(list(zip(sides, guessed, strict=False)))  # the result is the quickest to differ
    if len(guessed) == len(sides) and all(
        ours == theirs or (theirs and verifier.equal(ours, theirs)) for ours, theirs in pairs
    ):
        return 1.0
    wanted, given = (re.findall(r"\\[a-z]+|[\d.]+|.", _bare(text)) for text in (formula, guess))
    return SequenceMatcher(None, wanted, given, autojunk=False).ratio()


def fill_reward(reply: str, formulas: list[str]) -> float:
    """The mean match over the masks. A mask with no guess, or with several, earns nothing."""
    guesses = re.findall(r"^\s*\[(\d{1,3})\]:?(.*)", after_reasoning(reply), re.MULTILINE)
    counts = Counter(int(number) for number, _ in guesses)
    only = {int(number): guess.strip() for number, guess in guesses if counts[int(number)] == 1}
    return sum(match(only[n], formula) for n, formula in enumerate(formulas, 1) if only.get(n)) / len(formulas)
