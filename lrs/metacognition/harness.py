"""The metacognitive control harness (Cao et al., arXiv 2605.14186). The prompts are ours."""

import random
from collections.abc import Generator
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from lrs.core.prompt import PromptStyle
from lrs.engines.protocol import Completion
from lrs.engines.respondent import RETRY_TEMPERATURE, Ask, Dialogue
from lrs.metacognition.forms import Form, OneOf, Probability, Reply, Text, fill
from lrs.metacognition.rule import Rule

TRUST, ATTEMPTS, JUDGE_CALLS = 0.7, 4, 3
FEELING: Form = {
    "topic": Text("a few words", 60),
    "score": Probability("from 0 to 1, the chance that you would solve it"),
    "reason": Text("one sentence"),
}
ATTEMPT: Form = {
    "reasoning": Text("your working", None),
    "answer": Text("the final answer alone"),
    "score": Probability("from 0 to 1, the chance that this answer is right"),
    "reason": Text("one sentence on that chance"),
}


class Attempt(NamedTuple):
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
    attempts: list[Attempt] = field(default_factory=list)
    """those that could be read"""

    def _call(self, request: str, form: Form, temperature: float = 0.0) -> Generator[Ask, list[Completion], Reply]:
        reply = yield from fill(self.style.opening(), f"Problem: {self.question}\n\n{request}", form, temperature)
        self.tokens += reply.completion.tokens
        self.unparsed += reply.fields is None
        return reply

    def feel(self) -> Generator[Ask, list[Completion]]:
        self.feeling = (yield from self._call("Do not solve it or show working. Could you solve it?", FEELING)).fields

    def attempt(self, is_retry: bool = False) -> Generator[Ask, list[Completion], Attempt | None]:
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
        self.attempts.append(Attempt(fields["reasoning"], fields["answer"], fields["reason"], known))
        return self.attempts[-1]

    def judge(self) -> Generator[Ask, list[Completion], Attempt]:
        """A fresh call picks among the attempts, shuffled and without their confidences."""
        shuffled = random.Random(self.question).sample(self.attempts, len(self.attempts))
        shown = [f"Solution {n}: {a.reasoning}\nIts answer: {a.answer}" for n, a in enumerate(shuffled, 1)]
        form = {"best": OneOf([str(number) for number in range(1, len(shown) + 1)])}
        for call in range(JUDGE_CALLS):
            request = "\n\n".join([*shown, "Which solution is right?"])
            if fields := (yield from self._call(request, form, RETRY_TEMPERATURE * (call > 0))).fields:
                return shuffled[int(fields["best"]) - 1]
        return self.attempts[-1]


def _chance(rule: Rule, attempt: Attempt | None) -> float | None:
    """None where a signal that the rule reads is missing: no score is made up."""
    return rule([attempt.signals])[0] if attempt and attempt.signals.keys() >= set(rule.signals) else None


def harness(question: str, style: PromptStyle, rule: Rule, most_attempts: int) -> Dialogue:
    talk, made = Conversation(style, question), 0
    yield from talk.feel()
    while made < most_attempts:
        attempt = yield from talk.attempt(is_retry=made > 0)
        made += 1
        if (_chance(rule, attempt) or 0) >= TRUST:
            break
    chosen = (yield from talk.judge()) if len(talk.attempts) > 1 else next(iter(talk.attempts), None)
    return {
        "answer": chosen and chosen.answer,
        "text": chosen and chosen.text,
        "confidence": _chance(rule, chosen),
        "tokens": talk.tokens,
        "attempts": made,
        "unparsed": talk.unparsed,
    }
