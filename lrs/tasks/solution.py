"""What any way of solving gives for one question."""

from dataclasses import dataclass

from lrs.tasks.grading import Grader


@dataclass(frozen=True)
class Solution:
    question: str
    answer: str | None
    """None for an abstention"""
    text: str | None
    """the best attempt, whole, even in an abstention"""
    confidence: float | None
    """the chance that the best attempt is right; None where no signal could be read"""
    tokens: int
    """all that were generated, dropped attempts and judge calls included"""
    attempts: int
    unparsed: int
    """replies that were cut off at the token limit or could not be read"""
    dropped: int = 0
    """attempts ended early as hopeless"""
    in_scope: bool = True
    """False if the question is unlike the bundle's problems: the vote then had no reward, and has no confidence"""
    steered: bool = False

    def is_right(self, gold: str, grader: Grader) -> bool:
        """An abstention counts as wrong."""
        return self.answer is not None and grader(self.text or "", gold).correct
