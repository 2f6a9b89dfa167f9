"""One greedy and eight sampled attempts at each problem, on which any way of voting can be replayed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lrs.core.trace import Scorer, Watch
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue, Respondent
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.voting.tally import SAMPLES, UNWEIGHTED, Ballot, Policy, Tally, settle

SIGNALS = {"latent": "reward", "confidence": "confidence"}
"""the per-token signal that each voting arm weighs by"""


class Attempt(NamedTuple):
    answer: str | None
    is_right: bool
    tokens: int
    signals: dict[str, list[float]]
    in_scope: bool = True


class Outcomes(NamedTuple):
    """Of one way of answering, per problem."""

    right: NDArray[np.bool_]
    tokens: NDArray[np.int_]


class Pool:
    def __init__(self, respondent: Respondent, problems: Sequence[Problem], grader: Grader) -> None:
        def dialogue(question: str) -> Dialogue:
            chat = respondent.prompt.chat(question)
            (greedy,) = yield Ask(chat, is_plain=True)
            in_scope = greedy.steering["in_scope"]
            completions = [greedy, *(yield Ask(chat, RETRY_TEMPERATURE, SAMPLES, is_plain=not in_scope))]
            rows = [[c.text, c.truncated, c.tokens, c.steering["reward"], c.confidence] for c in completions]
            return {"attempts": rows, "in_scope": in_scope}

        records = respondent.run("attempts", SAMPLES, [problem.text for problem in problems], dialogue)
        self.attempts = [
            [
                Attempt(
                    None if truncated else grader.stated_answer(text, problem.text),
                    grader(text, problem.answer, truncated).correct,
                    tokens,
                    {"reward": reward, "confidence": confidence[: len(reward)]},  # the same tokens as the reward's
                    record["in_scope"],
                )
                for text, truncated, tokens, reward, confidence in record["attempts"]
            ]
            for problem, record in zip(problems, records, strict=True)
        ]

    def policies(self, policy: Policy) -> list[Policy]:
        """The one that each problem is voted by."""
        return [policy if row[0].in_scope else UNWEIGHTED for row in self.attempts]

    def outcomes(self, tallies: Sequence[Tally]) -> Outcomes:
        winners = zip(self.attempts, (tally.winner() for tally in tallies), strict=True)
        right = [winner is not None and attempts[winner.attempt].is_right for attempts, winner in winners]
        return Outcomes(np.array(right), np.array([tally.tokens for tally in tallies]))

    def majority(self, chosen: range = range(1, 1 + SAMPLES)) -> Outcomes:
        """An unweighted vote among the chosen attempts that finished. Attempt 0 is the greedy one."""
        return self.outcomes(
            [Tally(Ballot(row[i].answer, 1, row[i].tokens, i) for i in chosen) for row in self.attempts]
        )


class Replay:
    """What a settled vote on one signal would have done, to the token."""

    def __init__(self, pool: Pool, signal: str, weighing: Policy, watcher: Scorer) -> None:
        self.pool = pool
        self.ballots = [
            [Ballot(a.answer, weigher.weight(a.signals[signal], i), a.tokens, i) for i, a in enumerate(row)]
            for row, weigher in zip(pool.attempts, pool.policies(weighing), strict=True)
        ]
        self.lows = [[_lowest_so_far(a.signals[signal], watcher) for a in row[1:]] for row in pool.attempts]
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
