"""The latent strategy: attempts one at a time, until their vote is settled."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace

from lrs.core.prompt import PromptStyle
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue, Respondent
from lrs.errors import LRSError, LRSWarning
from lrs.tasks.grading import Grader
from lrs.tasks.solution import Solution
from lrs.voting.tally import UNWEIGHTED, Ballot, Policy, Tally


def voter(respondent: Respondent) -> Respondent:
    """Unless it was told whether to steer, it does if tuning showed a gain and found steered votes more often right."""
    if respondent.steer is not None or (bundle := respondent.bundle) is None or "steer" not in bundle.voting:
        return respondent
    accuracy = {mode: found["latent"]["accuracy"] for mode, found in bundle.voting.items()}
    chosen = copy.copy(respondent)
    chosen.steer = bundle.settings.mode == "steer" and accuracy["steer"] > accuracy.get("score", -1)
    return chosen


def stored_policy(respondent: Respondent, arm: str = "latent") -> Policy:
    bundle, mode = respondent.bundle, respondent.mode
    if bundle is None:
        raise LRSError("the latent strategy needs a bundle: pass `bundle`, or set `strategy` to harness")
    if mode not in bundle.voting:
        raise LRSError(
            f"bundle {bundle.name!r} has no voting thresholds for {'steered' if respondent.steer else 'unsteered'} "
            f"attempts: tune it with `voting` {mode}"
        )
    try:
        return Policy.of(bundle.voting[mode][arm]["policy"])
    except (KeyError, TypeError) as error:
        raise LRSError(f"the voting thresholds of bundle {bundle.name!r} are damaged ({error}): run lrs tune") from None


def latent(question: str, style: PromptStyle, policy: Policy, grader: Grader) -> Dialogue[Solution]:
    """The first attempt is greedy and runs to its end, so that there is nearly always an answer."""
    ask, tally, in_scope = Ask(style.chat(question), is_plain=True), Tally(), True
    texts: list[str] = []
    while not tally.is_settled(policy):
        (attempt,) = yield ask
        if not texts:
            if not (in_scope := attempt.in_scope):
                policy = replace(UNWEIGHTED, attempts=policy.attempts)
            # The first verdict stands for all attempts.
            ask = Ask(ask.chat, RETRY_TEMPERATURE, stop_below=policy.stop_below, is_plain=not in_scope)
        answer = None if attempt.truncated else grader.stated_answer(attempt.text, question)
        weight = policy.weight(attempt.reward, len(texts))
        tally.add(Ballot(answer, weight, attempt.tokens, len(texts), attempt.steering.get("dropped", False)))
        texts.append(attempt.text)
    answer, text = (winner.answer, texts[winner.attempt]) if (winner := tally.winner()) else (None, None)
    confidence = policy.confidence(tally) if winner and in_scope else None
    unparsed = sum(ballot.answer is None for ballot in tally.ballots) - tally.dropped
    return Solution(question, answer, text, confidence, tally.tokens, len(texts), unparsed, tally.dropped, in_scope)


def by_vote(questions: Sequence[str], asked: Respondent, grader: Grader, attempts: int | None) -> list[Solution]:
    policy = stored_policy(asked := voter(asked))
    policy = replace(policy, attempts=attempts or policy.attempts)
    solutions = asked.run("voting", questions, lambda text: latent(text, asked.prompt, policy, grader), policy.attempts)
    if outside := sum(not solution.in_scope for solution in solutions):
        warnings.warn(
            f"{outside} of {len(solutions)} questions are out of the bundle's scope, so its reward cannot be used: "
            "they got a plain majority vote, with no confidence",
            LRSWarning,
            stacklevel=3,
        )
    return [replace(solution, steered=bool(asked.steer) and solution.in_scope) for solution in solutions]
