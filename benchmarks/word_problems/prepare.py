"""Write the shipped bundle's training files, and ASDiv's numeric problems as a test file.

    python -m benchmarks.word_problems.prepare DATA OUT

DATA holds gsm8k/{train,test}.jsonl, mawps/test.jsonl and asdiv/ASDiv.xml.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import re
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from benchmarks.word_problems.generate import generated
from benchmarks.word_problems.working import find_steps, solution, written
from lrs.tasks.problems import Problem, family_key, problem_key, read_problems

TRACED = {"mawps": 800, "gsm8k": 700}
GENERATED = 6000
TUNING = {"gsm8k": 250, "generated": 500}
SCORING = {"gsm8k": 100, "generated": 260}
GSM8K_BY_STEPS = {2: 1800, 3: 500}
EXAMPLE_SIGNS = ("-", "/", "+", "*+")
"""the few-shot arm sees every operation, and one problem of two steps"""
SHORT_PROBLEM = 180
SHOWN = 200
"""problems whose answers the bundle keeps as examples of its features, so they are our own"""
SAME_PHRASES, SAME_WORDS = 0.5, 0.35


def asdiv(path: Path) -> list[Problem]:
    return [
        Problem(
            f"{node.findtext('Body', '').strip()} {node.findtext('Question', '').strip()}",
            node.findtext("Answer", "").strip(),
        )
        for node in ElementTree.parse(path).iter("Problem")
    ]


def _overlaps(first: list[str], second: list[str], words: int) -> np.ndarray:
    """Jaccard similarity of the sets of word runs, numbers aside."""
    runs = CountVectorizer(binary=True, token_pattern="[a-z]+", ngram_range=(words, words), dtype=np.float32)
    counts = runs.fit_transform(first + second)
    sizes = np.asarray(counts.sum(axis=1))
    shared = (counts[: len(first)] @ counts[len(first) :].T).toarray()
    return shared / (sizes[: len(first)] + sizes[len(first) :].T - shared)


def unlike(problems: list[Problem], tests: list[Problem]) -> list[Problem]:
    """Drop repeats, and problems that share a test problem's phrasing, or its numbers and much of its wording."""
    problems = list({problem_key(problem.text): problem for problem in problems}.values())
    texts, test_texts = [problem.text for problem in problems], [problem.text for problem in tests]
    numbers, test_numbers = (
        np.array([problem_key(" and ".join(sorted(re.findall(r"\d+", text)))) for text in group])
        for group in (texts, test_texts)
    )
    alike = _overlaps(texts, test_texts, 2) >= SAME_PHRASES
    alike |= (numbers[:, None] == test_numbers) & (_overlaps(texts, test_texts, 1) >= SAME_WORDS)
    return list(itertools.compress(problems, ~alike.any(axis=1)))


def as_typed(problem: Problem) -> Problem:
    """MAWPS puts a space before each mark, as users do not."""
    return Problem(re.sub(r" ([.,?!]|'s\b|n't\b)", r"\1", problem.text).replace("$ ", "$"), problem.answer)


def worked_mawps(problem: Problem, chance: random.Random) -> Problem | None:
    answer = Decimal(problem.answer)
    steps = find_steps(problem.text, answer)
    return steps and Problem(
        problem.text, problem.answer, solution(problem.text, list(map(str, steps)), written(answer), chance)
    )


def worked_gsm8k(row: dict[str, str], steps: int, chance: random.Random) -> Problem | None:
    """The calculations of a solution that has one on each of its `steps` lines."""
    *lines, answer = row["answer"].replace(",", "").removesuffix("\n").split("\n")
    calculations = re.findall(r"<<([^<>]*[-+*/][^<>]*)>>", row["answer"])
    answer = answer.removeprefix("#### ")
    if len(lines) != steps or len(calculations) != steps or calculations[-1].rpartition("=")[2] != answer:
        return None
    spaced = [re.sub(r"(?<=[\d)])([-+*/=])", r" \1 ", calculation) for calculation in calculations]
    return Problem(row["question"].strip(), answer, solution(row["question"], spaced, answer, chance))


def write(path: Path, problems: list[Problem]) -> None:
    rows = [{"problem": problem.text, "answer": problem.answer, "solution": problem.solution} for problem in problems]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{path.name}: {len(rows)} problems")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    data, out, chance = options.data, options.out, random.Random(0)
    out.mkdir(parents=True, exist_ok=True)

    every_asdiv = asdiv(data / "asdiv/ASDiv.xml")
    tests = every_asdiv + read_problems(data / "gsm8k/test.jsonl")
    write(out / "asdiv.jsonl", [p for p in every_asdiv if re.fullmatch(r"-?\d+(\.\d+)?( \([^()]*\))?", p.answer)])

    sources = {"mawps": read_problems(data / "mawps/test.jsonl"), "gsm8k": read_problems(data / "gsm8k/train.jsonl")}
    kept = {name: unlike(problems, tests) for name, problems in sources.items()}
    for name, problems in sources.items():
        print(f"{name}: dropped {len(problems) - len(kept[name])} of {len(problems)} as repeats or near test problems")
    traced = [Problem(p.text, p.answer) for name, count in TRACED.items() for p in chance.sample(kept[name], count)]
    chance.shuffle(traced)
    write(out / "problems.jsonl", traced)

    rows = [json.loads(line) for line in (data / "gsm8k/train.jsonl").read_text().splitlines()]
    short = []
    for steps, count in GSM8K_BY_STEPS.items():
        short += unlike([worked for row in rows if (worked := worked_gsm8k(row, steps, chance))], tests)[:count]
    mawps = [worked for problem in kept["mawps"] if (worked := worked_mawps(problem, chance))]
    invented = unlike(list(itertools.islice(generated(seed=0), GENERATED)), tests)
    print(f"solutions: {len(mawps)} from MAWPS, {len(short)} from GSM8K, {len(invented)} generated")
    write(out / "solutions.jsonl", 2 * mawps + short + invented)  # people's wording of easy problems is scarce
    by_signs = {"".join(re.findall(r" ([-+*/]) ", problem.solution)): problem for problem in invented}
    write(out / "examples.jsonl", [by_signs[signs] for signs in EXAMPLE_SIGNS])

    # Tuning leaves out what the bundle has seen, and its scope gate learns from the whole file.
    seen = traced + short + invented
    families = {family_key(problem.text) for problem in seen}
    pools = {"gsm8k": kept["gsm8k"], "generated": unlike(list(itertools.islice(generated(seed=1), GENERATED)), tests)}
    fresh = [
        problem
        for name, count in TUNING.items()
        for problem in chance.sample([p for p in pools[name] if family_key(p.text) not in families], count)
    ]
    write(out / "tuning.jsonl", [Problem(p.text, p.answer) for p in fresh + traced + chance.sample(invented, 1000)])

    # The score learns from problems that get both right and wrong answers, so of GSM8K it takes short ones.
    pools["gsm8k"] = [p for p in kept["gsm8k"] if len(p.text) < SHORT_PROBLEM]
    scoring = [as_typed(p) for p in kept["mawps"] if not re.search(r"\.\d{8}", p.text)]  # a third as 0.33333333...
    for name, count in SCORING.items():
        scoring += chance.sample([p for p in pools[name] if family_key(p.text) not in families], count)
    chance.shuffle(scoring)
    write(out / "scoring.jsonl", [Problem(p.text, p.answer) for p in scoring])
    write(out / "features.jsonl", [Problem(p.text, p.answer) for p in itertools.islice(generated(seed=7), SHOWN)])


if __name__ == "__main__":
    main()
