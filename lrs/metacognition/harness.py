"""The metacognitive control harness (Cao et al., arXiv 2605.14186). The prompts are ours."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

from lrs.core.prompt import PromptStyle
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue, Respondent
from lrs.metacognition.forms import Form, Reply, fill, free_text, one_of, probability
from lrs.metacognition.rule import Rule
from lrs.tasks.grading import Grader
from lrs.tasks.solution import Solution

TRUST, ATTEMPTS, JUDGE_CALLS = 0.7, 4, 3
FEELING: Form = {
    "topic": free_text("a few words", 60),
    "score": probability("from 0 to 1, the chance that you would solve it"),
    "reason": free_text("one sentence"),
}
ATTEMPT: Form = {
    "reasoning": free_text("your working", None),
    "answer": free_text("the final answer alone"),
    "score": probability("from 0 to 1, the chance that this answer is right"),
    "reason": free_text("one sentence on that chance"),
}


class Judged(NamedTuple):
    """A filled-in attempt form, with the signals that bear on it."""

    reasoning: str
    answer: str
    reason: str
    signals: dict[str, float]

    @property
    def text(self) -> str:
        return f"{self.reasoning}\n\n\\boxed{{{self.answer}}}"


@dataclass
class Conversation:
    """The calls about one problem, with their cost."""

    style: PromptStyle
    question: str
    tokens: int = 0
    unparsed: int = 0
    feeling: dict[str, Any] | None = None
    attempts: list[Judged] = field(default_factory=list)
    """those that could be read"""

    def _call(self, request: str, form: Form, temperature: float = 0.0) -> Dialogue[Reply]:
        reply = yield from fill(self.style.opening(), f"Problem: {self.question}\n\n{request}", form, temperature)
        self.tokens += reply.completion.tokens
        self.unparsed += reply.fields is None
        return reply

    def feel(self) -> Dialogue[None]:
        self.feeling = (yield from self._call("Do not solve it or show working. Could you solve it?", FEELING)).fields

    def attempt(self, is_retry: bool = False) -> Dialogue[Judged | None]:
        """A retry sees the earlier answers and judgements, never their reasoning."""
        notes = [f"At first sight you put your chance at {f['score']}: {f['reason']}" for f in [self.feeling] if f]
        notes += [f"You answered {a.answer}, with a chance of {a.signals['jol']}: {a.reason}" for a in self.attempts]
        notes.append("Solve it again, by another method." if self.attempts else "Solve it.")
        fields, completion, _ = yield from self._call("\n".join(notes), ATTEMPT, RETRY_TEMPERATURE * is_retry)
        if fields is None:
            return None
        signals = {"jol": fields["score"], "reward": completion.steering.get("score")}
        if self.feeling:
            signals |= {"fok": self.feeling["score"], "joint": (self.feeling["score"] + fields["score"]) / 2}
        if completion.confidence:
            signals["confidence"] = geometric_mean(completion.confidence)
        known = {name: value for name, value in signals.items() if value is not None}
        self.attempts.append(Judged(fields["reasoning"], fields["answer"], fields["reason"], known))
        return self.attempts[-1]

    def judge(self) -> Dialogue[Judged]:
        """A fresh call picks among the attempts, shuffled and without their confidences."""
        shuffled = random.Random(self.question).sample(self.attempts, len(self.attempts))
        shown = [f"Solution {n}: {a.reasoning}\nIts answer: {a.answer}" for n, a in enumerate(shuffled, 1)]
        form = {"best": one_of([str(number) for number in range(1, len(shown) + 1)])}
        for call in range(JUDGE_CALLS):
            request = "\n\n".join([*shown, "Which solution is right?"])
            if fields := (yield from self._call(request, form, RETRY_TEMPERATURE * (call > 0))).fields:
                return shuffled[int(fields["best"]) - 1]
        return self.attempts[-1]


def _chance(rule: Rule, attempt: Judged | None) -> float | None:
    """None where a signal that the rule reads is missing: no score is made up."""
    return rule([attempt.signals])[0] if attempt and attempt.signals.keys() >= set(rule.signals) else None


def harness(question: str, style: PromptStyle, rule: Rule, most_attempts: int) -> Dialogue[Solution]:
    talk, made = Conversation(style, question), 0
    yield from talk.feel()
    while made < most_attempts:
        attempt = yield from talk.attempt(is_retry=made > 0)
        made += 1
        if (_chance(rule, attempt) or 0) >= TRUST:
            break
    chosen = (yield from talk.judge()) if len(talk.attempts) > 1 else next(iter(talk.attempts), None)
    answer, text = (chosen.answer, chosen.text) if chosen else (None, None)
    return Solution(question, answer, text, _chance(rule, chosen), talk.tokens, made, talk.unparsed)


def plain_harness(question: str, style: PromptStyle, rule: Rule, most: int, grader: Grader) -> Dialogue[Solution]:
    """The same loop with the reward in place of the model's own words: it trusts, retries, and picks the answer."""
    answered: list[tuple[float, float, str, str]] = []
    tokens = made = 0
    while made < most and not (answered and answered[-1][0] >= TRUST):
        (attempt,) = yield Ask(style.chat(question), RETRY_TEMPERATURE * (made > 0))
        tokens, made, score = tokens + attempt.tokens, made + 1, attempt.steering.get("score") or 0.0
        if not attempt.truncated and (stated := grader.stated_answer(attempt.text, question)) is not None:
            answered.append((rule([{"reward": score}])[0], score, stated, attempt.text))
    chance, _, answer, text = max(answered, default=(None, None, None, None))
    return Solution(question, answer, text, chance, tokens, made, made - len(answered))


def by_harness(
    questions: Sequence[str], asked: Respondent, rule: Rule, grader: Grader, attempts: int = ATTEMPTS
) -> list[Solution]:
    loop = partial(plain_harness, grader=grader) if rule.on_plain_answers else harness
    most_calls = attempts + (0 if rule.on_plain_answers else 1 + JUDGE_CALLS)
    solutions = asked.run("harness", questions, lambda text: loop(text, asked.prompt, rule, attempts), most_calls)
    return [replace(solution, steered=bool(asked.steer)) for solution in solutions]
