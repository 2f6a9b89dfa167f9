"""`lrs solve`: an answer with a calibrated confidence and its cost, by either strategy."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from lrs.core.prompt import PromptStyle
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue, Respondent
from lrs.errors import LRSError, LRSWarning
from lrs.jobs.tuning.thresholds import stored_policy
from lrs.metacognition.diagnosis import read_diagnosis
from lrs.metacognition.harness import ATTEMPTS, harness
from lrs.metacognition.rule import Rule
from lrs.tasks.graders import voter_for
from lrs.tasks.grading import Grader
from lrs.voting.tally import UNWEIGHTED, Ballot, Policy, Tally

MAX_ATTEMPTS = 64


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


def latent(question: str, style: PromptStyle, policy: Policy, grader: Grader) -> Dialogue:
    """The first attempt is greedy and runs to its end, so that there is nearly always an answer."""
    ask, tally, in_scope = Ask(style.chat(question), is_plain=True), Tally(), True
    texts: list[str] = []
    while not tally.is_settled(policy):
        (attempt,) = yield ask
        if not texts:
            if not (in_scope := attempt.steering["in_scope"]):
                policy = replace(UNWEIGHTED, attempts=policy.attempts)
            # The first verdict stands for all attempts.
            ask = Ask(ask.chat, RETRY_TEMPERATURE, stop_below=policy.stop_below, is_plain=not in_scope)
        answer = None if attempt.truncated else grader.stated_answer(attempt.text, question)
        weight = policy.weight(attempt.steering["reward"], len(texts))
        tally.add(Ballot(answer, weight, attempt.tokens, len(texts), attempt.steering.get("dropped", False)))
        texts.append(attempt.text)
    winner = tally.winner()
    return {
        "answer": winner and winner.answer,
        "text": winner and texts[winner.attempt],
        "confidence": policy.confidence(tally) if winner and in_scope else None,
        "tokens": tally.tokens,
        "attempts": len(texts),
        "unparsed": sum(ballot.answer is None for ballot in tally.ballots) - tally.dropped,
        "dropped": tally.dropped,
        "in_scope": in_scope,
    }


def by_vote(questions: Sequence[str], asked: Respondent, grader: Grader, attempts: int | None) -> list[Solution]:
    policy = stored_policy(asked)
    policy = replace(policy, attempts=attempts or policy.attempts)
    job = [asdict(policy), grader.identity]
    records = asked.run("latent", job, questions, lambda text: latent(text, asked.prompt, policy, grader))
    if outside := sum(not record["in_scope"] for record in records):
        warnings.warn(
            f"{outside} of {len(records)} questions are out of the bundle's scope, so its reward cannot be used: "
            "they got a plain majority vote, with no confidence",
            LRSWarning,
            stacklevel=3,
        )
    return [Solution(text, **record) for text, record in zip(questions, records, strict=True)]


def by_harness(questions: Sequence[str], asked: Respondent, rule: Rule, attempts: int = ATTEMPTS) -> list[Solution]:
    job = [asdict(rule), attempts]
    records = asked.run("harness", job, questions, lambda text: harness(text, asked.prompt, rule, attempts))
    return [Solution(text, **record) for text, record in zip(questions, records, strict=True)]


def solve(
    questions: str | Sequence[str],
    respondent: Respondent | None = None,
    *,
    strategy: str = "latent",
    diagnosis: str | os.PathLike[str] | None = None,
    attempts: int | None = None,
    abstain_below: float = 0.0,
    grader: str | Grader | None = None,
) -> Any:
    """A `Solution` for one question, or a list for several.

    `grader` says what kind of answer to look for; by default, it is the bundle's.
    """
    if strategy not in ("latent", "harness"):
        raise LRSError(f"the strategy must be latent or harness; got {strategy!r}")
    if not 0 <= abstain_below <= 1 or not (attempts is None or 1 <= attempts <= MAX_ATTEMPTS):
        raise LRSError(f"abstain_below must be from 0 to 1, and attempts from 1 to {MAX_ATTEMPTS}")
    texts = [questions] if isinstance(questions, str) else list(questions)
    if not all(text.strip() for text in texts):
        raise LRSError("a question is empty")
    with nullcontext(respondent) if respondent else Respondent() as asked:
        if strategy == "latent":
            solutions = by_vote(texts, asked, voter_for(asked.bundle, grader), attempts)
        else:
            solutions = by_harness(texts, asked, read_diagnosis(diagnosis, asked)[0], attempts or ATTEMPTS)
    solutions = [s if (s.confidence or 0) >= abstain_below and s.answer else replace(s, answer=None) for s in solutions]
    return solutions[0] if isinstance(questions, str) else solutions


def is_right(solution: Solution, gold: str, grader: Grader) -> bool:
    """An abstention counts as wrong."""
    return solution.answer is not None and grader(solution.text or "", gold).correct
