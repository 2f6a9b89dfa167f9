"""Paired arms on the same problems, and what steering does to other requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from lrs import progress
from lrs.engines.protocol import Completion
from lrs.evaluation.arms import Answers, Arm, Runner
from lrs.evaluation.results import ArmResult, GradedAnswer, SideEffects
from lrs.evaluation.verdict import where_both_finished
from lrs.reports.ranking import Ranked, ranking
from lrs.reports.statistics import accuracy_interval, paired, pass_at_k
from lrs.tasks.problems import Problem


def _finished(right: Sequence[bool], samples: Sequence[Completion]) -> list[Ranked]:
    pairs = ((is_right, made) for is_right, made in zip(right, samples, strict=True) if not made.truncated)
    return [Ranked.of(is_right, made.steering["score"], made.confidence, made.tokens) for is_right, made in pairs]


def _described(name: str, arm: Arm, every: Mapping[str, Answers]) -> ArmResult:
    answers, where_apt = every[name], dict[str, Any]()
    right, admitted = answers.right, list(map(all, answers.in_scope))
    scored = answers.each(lambda completion: len(completion.reward)).sum()
    if (samples := right.shape[1]) > 1:
        sizes = sorted({2**power for power in range(samples.bit_length())} | {samples})
        where_apt["pass_at_k"] = {str(k): pass_at_k(right, k) for k in sizes}
    if arm.bundle:
        where_apt |= {"in_scope_share": answers.in_scope.mean(), "settings": arm.bundle.settings}
    if scored and any(admitted):
        where_apt["auroc"] = ranking(list(compress(map(_finished, right, answers.completions, strict=True), admitted)))
    if name != "base":
        where_apt |= paired(every["base"].right, right)._asdict()
        if finished := where_both_finished(every["base"], answers):
            where_apt["both_finished"] = finished
        if name != "steered" and "steered" in every:
            where_apt["steered_lead"] = paired(right, every["steered"].right)._asdict()
    return ArmResult(
        accuracy=right.mean(),
        accuracy_ci95=accuracy_interval(right),
        tokens=answers.each(lambda completion: completion.tokens).mean(),
        truncated=int(answers.truncated.sum()),
        looped=answers.loops,
        timeouts=int((answers.outcomes == "timeout").sum()),
        steered_share=answers.each(lambda c: c.steering.get("steered_tokens", 0)).sum() / max(scored, 1),
        **where_apt,
    )


def _graded(arm: str, answers: Answers, problems: Sequence[Problem]) -> Iterator[GradedAnswer]:
    for problem, row, grades in zip(problems, answers.completions, answers.grades, strict=True):
        for sample, (made, grade) in enumerate(zip(row, grades, strict=True)):
            found: dict[str, Any] = {name: made.steering.get(name) for name in ("in_scope", "score")}
            found |= {"response": made.text, "outcome": grade.outcome, "extracted": grade.extracted}
            yield GradedAnswer(
                arm=arm, problem=problem.text, answer=problem.answer, sample=sample, tokens=made.tokens, **found
            )


def compare_arms(
    runner: Runner, arms: Mapping[str, Arm], problems: Sequence[Problem]
) -> tuple[dict[str, ArmResult], list[GradedAnswer]]:
    """`arms` must include `base`."""
    answers = {}
    for name, arm in arms.items():
        progress.stage(f"the {name} arm")
        with progress.bar(name, len(problems) * runner.sampling.samples) as bar:
            answers[name] = runner.run(arm, problems, bar.update)
    every = [graded for name, found in answers.items() for graded in _graded(name, found, problems)]
    return {name: _described(name, arm, answers) for name, arm in arms.items()}, every


def side_effects(runner: Runner, steered: Arm, requests: Sequence[str]) -> SideEffects:
    """How many greedy answers differ from base's, and which."""
    progress.stage("unrelated requests")
    runner = replace(runner, sampling=replace(runner.sampling, temperature=0.0, samples=1))
    glance, changes = replace(runner, sampling=replace(runner.sampling, max_tokens=1)), []
    with progress.bar("unrelated", 3 * len(requests)) as bar:
        admitted = [answer.in_scope for (answer,) in glance.answer(steered, requests, bar.update)]
        # Run apart: in 16 bits, a steered answer that ends early would change its neighbours' batch, and so their text.
        for side in (True, False):
            group = [request for request, is_admitted in zip(requests, admitted, strict=True) if is_admitted == side]
            before, after = (runner.answer(arm, group, bar.update) for arm in (Arm(steered.prompt), steered))
            changes += [
                {"request": request, "base": base.text, "steered": answer.text}
                for request, (base,), (answer,) in zip(group, before, after, strict=True)
                if base.text != answer.text
            ]
    count, changed = len(requests), len(changes)
    return SideEffects(n=count, in_scope=sum(admitted), changed=changed, changed_share=changed / count, changes=changes)
