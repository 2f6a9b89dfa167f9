"""`lrs diagnose`: which of a model's signals know when it is right, and a decision rule made from them."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lrs.engines.respondent import Ask, Dialogue, Record, Respondent
from lrs.errors import LRSError, LRSWarning
from lrs.metacognition import RULE_SIGNALS
from lrs.metacognition.harness import Conversation
from lrs.metacognition.rule import CANDIDATES, FEWEST_OF_A_KIND, Rule, fit_rule, nested_predictions
from lrs.reports.calibration import measure, verdict
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem, problem_key

FILE, MAX_ANCHORS = "diagnosis.json", 2000
SPOKEN = ("fok", "jol", "joint")


def _first_attempt(respondent: Respondent, question: str) -> Dialogue:
    talk = Conversation(respondent.prompt, question)
    yield from talk.feel()
    attempt = yield from talk.attempt()
    record: Record = {
        "unparsed": talk.unparsed,
        "text": attempt and attempt.text,
        "signals": attempt and attempt.signals,
    }
    if respondent.bundle:  # the reward model was trained on plain answers, not on JSON
        (plain,) = yield Ask(respondent.prompt.chat(question))
        record["plain"] = [plain.text, plain.truncated, plain.steering["score"]]
    return record


def diagnose(
    respondent: Respondent, anchors: Sequence[Problem], grader: Grader, signals: Sequence[str] = RULE_SIGNALS
) -> Record:
    """`signals` are those that the rule may read."""
    if len(anchors) > MAX_ANCHORS:
        raise LRSError(f"a diagnosis takes at most {MAX_ANCHORS} anchor problems: pass --limit")
    records = respondent.run("anchors", None, [p.text for p in anchors], lambda text: _first_attempt(respondent, text))
    pairs = list(zip(anchors, records, strict=True))
    read = [(grader(record["text"], p.answer).correct, record["signals"]) for p, record in pairs if record["text"]]
    if not read:
        raise LRSError(f"none of the {len(anchors)} attempts was readable JSON: raise --max-tokens")

    measured = {}
    for name in (*SPOKEN, "confidence", "reward"):
        if (known := [(right, found[name]) for right, found in read if name in found]) or name in SPOKEN:
            measured[name] = measure([right for right, _ in known], [value for _, value in known])
    names = [name for name in signals if name in measured and 2 * measured[name]["n"] >= len(read)]
    whole = [(right, found) for right, found in read if found.keys() >= set(names)]
    labels, attempts = [right for right, _ in whole], [found for _, found in whole]
    rule = fit_rule(attempts, labels, names)
    if min(labels.count(True), labels.count(False)) >= FEWEST_OF_A_KIND and rule.signals:
        measured["rule"] = measure(labels, nested_predictions(attempts, labels, names))
    if respondent.bundle:
        plain: list[Any] = [(p, *record["plain"]) for p, record in pairs if record["plain"][2] is not None]
        right = [grader(text, problem.answer, truncated).correct for problem, text, truncated, _ in plain]
        measured["reward_on_plain_answers"] = measure(right, [score for *_, score in plain])
    return {
        "respondent": respondent.identity(),
        "model_files": respondent.model_files,
        "n": len(anchors),
        "unparsed": sum(record["unparsed"] for record in records),
        "accuracy": sum(right for right, _ in read) / len(anchors),
        "verdict": verdict(measured[name] for name in SPOKEN),
        "signals": measured,
        "rule": asdict(rule),
        "anchors": sorted(f"{problem_key(problem.text)}" for problem in anchors),
    }


def read_diagnosis(source: str | os.PathLike[str] | None, respondent: Respondent) -> tuple[Rule, set[int]]:
    """The rule in a diagnosis's folder or file, and the keys of its anchor problems."""
    if source is None:
        raise LRSError("the harness needs a decision rule: run lrs diagnose --out DIR, and pass --diagnosis DIR")
    path = Path(source) / FILE if Path(source).is_dir() else Path(source)
    try:
        stored = json.loads(path.read_bytes())
        rule, anchors = Rule(**stored["rule"]), set(map(int, stored["anchors"]))
        differing = [name for name, value in respondent.identity().items() if stored["respondent"][name] != value]
        if len({stored.get("model_files"), respondent.model_files} - {None}) > 1 and "model" not in differing:
            differing.append("model of that name")
        if (rule.classifier, rule.calibration) not in CANDIDATES or not set(rule.signals) <= set(RULE_SIGNALS):
            raise ValueError("its rule is unknown")
        rule([dict.fromkeys(rule.signals, 0.5)])
    except (ValueError, KeyError, TypeError) as error:
        raise LRSError(f"{path} is damaged or is not a diagnosis ({error!s:.100})") from None
    if differing:
        raise LRSError(f"{path} was made with another {' and '.join(differing)}: use the same, or diagnose again")
    if not rule.signals:
        warnings.warn("no signal was above chance, so none decides when to stop", LRSWarning, stacklevel=2)
    return rule, anchors
