"""`lrs diagnose`: which of a model's signals know when it is right, and a decision rule made from them."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lrs.engines.protocol import Completion
from lrs.engines.respondent import Ask, Dialogue, Respondent
from lrs.errors import LRSError, LRSWarning
from lrs.metacognition import RULE_SIGNALS
from lrs.metacognition.harness import Conversation
from lrs.metacognition.rule import CANDIDATES, FEWEST_OF_A_KIND, Rule, fit_rule, nested_predictions
from lrs.reports.calibration import measure, verdict
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem, problem_key

FILE, MAX_ANCHORS = "diagnosis.json", 2000
SPOKEN = ("fok", "jol", "joint")


def _first_attempt(respondent: Respondent, question: str) -> Dialogue[tuple[Conversation, list[Completion]]]:
    """With a bundle, a plain answer too: the reward model was trained on those, not on JSON."""
    talk = Conversation(respondent.prompt, question)
    yield from talk.feel()
    yield from talk.attempt()
    return talk, (yield Ask(respondent.prompt.chat(question))) if respondent.bundle else []


def diagnosis_of(
    respondent: Respondent, anchors: Sequence[Problem], grader: Grader, signals: Sequence[str] = RULE_SIGNALS
) -> dict[str, Any]:
    """`signals` are those that the rule may read."""
    if len(anchors) > MAX_ANCHORS:
        raise LRSError(f"a diagnosis takes at most {MAX_ANCHORS} anchor problems: pass `limit`")
    talks = respondent.run("anchors", [p.text for p in anchors], lambda text: _first_attempt(respondent, text), 3)
    rows = [(problem.answer, *found) for problem, found in zip(anchors, talks, strict=True)]
    read = [(grader(made.text, gold).correct, made.signals) for gold, talk, _ in rows for made in talk.attempts]
    if not read:
        raise LRSError(f"none of the {len(anchors)} attempts was readable JSON: raise `max_tokens`")

    measured = {}
    for name in (*SPOKEN, "confidence", "reward"):
        if (known := [(right, found[name]) for right, found in read if name in found]) or name in SPOKEN:
            measured[name] = measure([right for right, _ in known], [value for _, value in known])
    names = [name for name in signals if name in measured and 2 * measured[name]["n"] >= len(read)]
    whole = [(right, found) for right, found in read if found.keys() >= set(names)]
    labels, attempts = [right for right, _ in whole], [found for _, found in whole]
    is_plain = False
    if respondent.bundle:
        plain = [(gold, made) for gold, _, (made,) in rows if made.reward and not made.truncated]
        right = [grader(made.text, gold).correct for gold, made in plain]
        scores = [made.steering["score"] or 0.0 for _, made in plain]
        measured["reward_on_plain_answers"] = measure(right, scores)
        # The forms cost tokens and accuracy, which only a spoken signal that knows something can repay.
        has_voice = any(measured[name]["usable"] for name in SPOKEN if name in signals)
        if is_plain := "reward" in signals and measured["reward_on_plain_answers"]["usable"] and not has_voice:
            labels, attempts, names = right, [{"reward": score} for score in scores], ["reward"]
    rule = replace(fit_rule(attempts, labels, names), on_plain_answers=is_plain)
    if min(labels.count(True), labels.count(False)) >= FEWEST_OF_A_KIND and rule.signals:
        measured["rule"] = measure(labels, nested_predictions(attempts, labels, names))
    return {
        "respondent": respondent.identity(),
        "model_files": respondent.model_files,
        "n": len(anchors),
        "unparsed": sum(talk.unparsed for talk, _ in talks),
        "accuracy": sum(right for right, _ in read) / len(anchors),
        "verdict": verdict(measured[name] for name in SPOKEN),
        "signals": measured,
        "rule": asdict(rule),
        "anchors": sorted(f"{problem_key(problem.text)}" for problem in anchors),
    }


def read_diagnosis(source: str | os.PathLike[str] | None, respondent: Respondent) -> tuple[Rule, set[int]]:
    """The rule in a diagnosis's folder or file, and the keys of its anchor problems."""
    if source is None:
        raise LRSError("the harness needs a decision rule: run lrs diagnose, and pass its folder as `diagnosis`")
    path = Path(source) / FILE if Path(source).is_dir() else Path(source)
    try:
        stored = json.loads(path.read_bytes())
        rule, anchors = Rule(**stored["rule"]), set(map(int, stored["anchors"]))
        differing = [name for name, value in respondent.identity().items() if stored["respondent"][name] != value]
        if len({stored.get("model_files"), respondent.model_files} - {None}) > 1 and "model" not in differing:
            differing.append("model of that name")
        if (rule.classifier, rule.calibration) not in CANDIDATES or not set(rule.signals) <= set(RULE_SIGNALS):
            raise ValueError("its rule is unknown")
        if rule.on_plain_answers and not set(rule.signals) <= {"reward"}:
            raise ValueError("a rule on plain answers reads only the reward")
        rule([dict.fromkeys(rule.signals, 0.5)])
    except (ValueError, KeyError, TypeError) as error:
        raise LRSError(f"{path} is damaged or is not a diagnosis ({error!s:.100})") from None
    if differing:
        raise LRSError(f"{path} was made with another {' and '.join(differing)}: use the same, or diagnose again")
    if not rule.signals:
        warnings.warn("no signal was above chance, so none decides when to stop", LRSWarning, stacklevel=2)
    return rule, anchors
