"""One greedy and eight sampled attempts at each problem, on which any way of voting can be counted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lrs import progress
from lrs.core.trace import Scorer, Watch
from lrs.engines.protocol import Completion
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue, Respondent
from lrs.engines.resumable import ResumableEngine
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.voting.tally import SAMPLES, UNWEIGHTED, Ballot, Policy, Tally, settle

MARGINS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0, 1.25, 1.5, 2.0)
SIGNALS: dict[str, Callable[[Completion], list[float]]] = {
    "latent": lambda attempt: attempt.reward,
    "confidence": lambda attempt: (attempt.confidence or [])[: len(attempt.reward)],  # the same tokens as the reward's
}
"""the per-token signal that each voting arm weighs by"""


class Outcomes(NamedTuple):
    """Of one way of answering, per problem."""

    right: NDArray[np.bool_]
    tokens: NDArray[np.int_]


class Pool(NamedTuple):
    """A row per problem, and a column per attempt: the greedy one, if any, and then the samples."""

    attempts: list[list[Completion]]
    answers: list[list[str | None]]
    right: NDArray[np.bool_]

    @classmethod
    def of(cls, respondent: Respondent, problems: Sequence[Problem], grader: Grader) -> Pool:
        def dialogue(question: str) -> Dialogue[list[Completion]]:
            chat = respondent.prompt.chat(question)
            (greedy,) = yield Ask(chat, is_plain=True)
            return [greedy, *(yield Ask(chat, RETRY_TEMPERATURE, SAMPLES, is_plain=not greedy.in_scope))]

        questions = [problem.text for problem in problems]
        return cls.graded(respondent.run("attempts", questions, dialogue, 1 + SAMPLES), problems, grader)

    @classmethod
    def of_stock(cls, respondent: Respondent, problems: Sequence[Problem], grader: Grader) -> Pool:
        """Samples of the model alone. Kept apart from any bundle's, they serve every comparison in the same folder."""
        chats = [respondent.prompt.chat(problem.text) for problem in problems]
        sampling = replace(respondent.sampling, temperature=RETRY_TEMPERATURE, samples=SAMPLES)
        with progress.bar("stock attempts", len(chats) * SAMPLES) as bar:
            attempts = ResumableEngine(respondent.session, respondent.out).generate(chats, sampling, None, bar.update)
        return cls.graded(attempts, problems, grader)

    @classmethod
    def graded(cls, attempts: list[list[Completion]], problems: Sequence[Problem], grader: Grader) -> Pool:
        rows = list(zip(problems, attempts, strict=True))
        answers = [[None if a.truncated else grader.stated_answer(a.text, p.text) for a in row] for p, row in rows]
        right = [[grader(a.text, p.answer, a.truncated).correct for a in row] for p, row in rows]
        return cls(attempts, answers, np.array(right))

    def policies(self, policy: Policy) -> list[Policy]:
        """The one that each problem is voted by."""
        return [policy if row[0].in_scope else UNWEIGHTED for row in self.attempts]

    def outcomes(self, tallies: Sequence[Tally]) -> Outcomes:
        winners = enumerate(tally.winner() for tally in tallies)
        right = [winner is not None and self.right[problem, winner.attempt] for problem, winner in winners]
        return Outcomes(np.array(right), np.array([tally.tokens for tally in tallies]))

    def majority(self, chosen: slice = slice(-SAMPLES, None)) -> Outcomes:
        """An unweighted vote among the chosen attempts that finished."""
        rows, columns = zip(self.answers, self.attempts, strict=True), range(self.right.shape[1])[chosen]
        return self.outcomes([Tally(Ballot(said[i], 1, row[i].tokens, i) for i in columns) for said, row in rows])


class Recount:
    """What a settled vote on one arm's signal would have done, to the token."""

    def __init__(self, pool: Pool, arm: str, weighing: Policy, scorer: Scorer) -> None:
        # An engine drops attempts by the bundle's own score, so the latent arm must too.
        self.pool, signal, watcher = pool, SIGNALS[arm], scorer if arm == "latent" else weighing.weigher
        self.ballots = [
            [Ballot(answers[i], weigher.weight(signal(a), i), a.tokens, i) for i, a in enumerate(row)]
            for row, answers, weigher in zip(pool.attempts, pool.answers, pool.policies(weighing), strict=True)
        ]
        self.lows = [[_lowest_so_far(signal(a), watcher) for a in row[1:]] for row in pool.attempts]
        self._cut: dict[float, list[list[Ballot]]] = {}

    def _after_drops(self, stop_below: float) -> list[list[Ballot]]:
        def cut(ballot: Ballot, lows: NDArray[np.float64]) -> Ballot:
            survived = int((lows >= stop_below).sum())
            if survived == len(lows):
                return ballot
            # The reward of one token is known only when the next has been sampled.
            return ballot._replace(answer=None, tokens=survived + 2, dropped=True)

        if stop_below not in self._cut:
            rows = zip(self.ballots, self.lows, strict=True)
            self._cut[stop_below] = [
                [greedy, *map(cut, sampled, lows, strict=True)] for (greedy, *sampled), lows in rows
            ]
        return self._cut[stop_below]

    def tallies(self, policy: Policy, rotation: int = 0) -> list[Tally]:
        """`rotation` starts at another sample, which gives another equally likely run."""
        rows = zip(self._after_drops(policy.stop_below), self.pool.policies(policy), strict=True)
        return [settle([greedy, *sampled[rotation:], *sampled[:rotation]], own) for (greedy, *sampled), own in rows]

    def outcomes(self, policy: Policy, rotation: int = 0) -> Outcomes:
        return self.pool.outcomes(self.tallies(policy, rotation))


def _lowest_so_far(signal: list[float], watcher: Scorer) -> NDArray[np.float64]:
    """The last value comes when the attempt has ended anyway."""
    return np.minimum.accumulate(np.fromiter(map(Watch(watcher).add, signal[:-1]), np.float64))
