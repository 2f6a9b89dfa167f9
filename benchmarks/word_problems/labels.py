"""Write the files of the bundle that learns from labels: problems and final answers, with no solutions.

    python -m benchmarks.word_problems.labels DATA OUT

DATA is as for `prepare`.
"""

from __future__ import annotations

import argparse
import itertools
import random
from pathlib import Path

from benchmarks.word_problems.generate import generated
from benchmarks.word_problems.prepare import as_typed, asdiv, unlike, write
from lrs.tasks.problems import Problem, family_key, read_problems

HELD_OUT = 400
GENERATED = 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    data, out, chance = options.data, options.out, random.Random(0)
    out.mkdir(parents=True, exist_ok=True)

    tests = asdiv(data / "asdiv/ASDiv.xml") + read_problems(data / "gsm8k/test.jsonl")
    mawps = list(map(as_typed, unlike(read_problems(data / "mawps/test.jsonl"), tests)))
    families = {family_key(problem.text) for problem in chance.sample(mawps, HELD_OUT)}
    held_out = [problem for problem in mawps if family_key(problem.text) in families]
    invented = [Problem(p.text, p.answer) for p in itertools.islice(generated(seed=0), GENERATED)]
    training = unlike([p for p in mawps if family_key(p.text) not in families] + invented, tests + held_out)
    chance.shuffle(training)
    write(out / "labels.jsonl", training)
    write(out / "held_out.jsonl", held_out)


if __name__ == "__main__":
    main()
