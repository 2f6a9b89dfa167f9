"""What both MR-RLVR tasks share: a worked solution without its give-aways."""

import re
from typing import NamedTuple

from lrs.tasks.problems import Problem

# A dollar sign with a space before it cannot close a formula, which keeps "$5 and $6" as prose.
DISPLAYED = (
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\begin\{(?P<environment>\w+\*?)\}.+?\\end\{(?P=environment)\}"
    r"|(?<!\\)\$[^$\n]*[^$\s\\]\$(?!\d)"
)


class Skipped(Exception):
    """A solution that makes no task; the message says why."""


class Task(NamedTuple):
    kind: str
    """fill or order"""
    prompt: str
    target: list[str]
    """the hidden formulas, or the steps' labels in their true order"""


def working(problem: Problem) -> str:
    """Without diagrams, a last line that only states the answer, or a box that marks the last step."""
    text = re.sub(r"\[asy\].*?\[/asy\]|\n(?:####|A:|Answer:)[^\n]*\Z|\0", "", problem.solution.strip(), flags=re.DOTALL)
    return re.sub(r"\\(?:boxed|fbox)(?![a-z])", "", text).strip()
