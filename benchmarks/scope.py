"""What the shipped bundle's scope gate lets in, on public requests and problems that it never saw.

    python -m benchmarks.scope DATA WORK

DATA holds instructions/, gsm8k/ and math500/, and WORK is from `benchmarks.word_problems.prepare`. The wordings
here are not among those that the gate trains on.
"""

from __future__ import annotations

import argparse
import random
from itertools import cycle
from pathlib import Path

import lrs
from benchmarks.timing import show
from lrs.core.prompt import Chat, PromptStyle
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.tasks.problems import read_problems

SYSTEMS = [
    "You are Max, the assistant of an online school. Reply in a warm tone.",
    "Respond to the user as best you can.",
    "You are a precise and reliable AI model. Do not make things up.",
]
SMALL_TALK = [
    ("Evening! How has your day been?", "Busy, but good. How about yours?"),
    ("Did you see the match last night?", "I didn't, as I can't watch television. Was it a good one?"),
    ("Sorry to bother you again.", "It's no bother at all."),
]
OTHER_TASKS = [
    "Please translate into Danish:\n{}",
    "{}\n\nWhat would that be in French?",
    "Proofread the exercise below and point out any errors.\n\n{}",
    'Is there a spelling mistake here? "{}"',
    "Write a Ruby method that works out the following. {}",
    "{} Give me Python code for it.",
    "Sum up in five words: {}",
    "Retell it as a fairy tale: {}",
    "Pick out the proper nouns.\nText: {}",
    "Think of a catchy heading for this worksheet item: {}",
]
COUNT = 200


def chat_sets(data: Path, work: Path, solved: tuple[tuple[str, str], ...]) -> dict[str, list[Chat]]:
    def sample(path: Path) -> list[str]:
        return random.Random(0).sample([problem.text for problem in read_problems(path)], COUNT)

    (path,), plain, problems = (data / "instructions").glob("*.jsonl"), PromptStyle(), sample(work / "asdiv.jsonl")
    requests = [request.text for request in read_problems(path, need_answers=False)]
    return {
        "ASDiv, with a system prompt": list(map(PromptStyle.chat, map(PromptStyle, cycle(SYSTEMS)), problems)),
        "ASDiv, after small talk": [plain.chat(text, (turn,)) for text, turn in zip(problems, cycle(SMALL_TALK))],
        "GSM8K test": list(map(plain.chat, sample(data / "gsm8k/test.jsonl"))),
        "everyday requests": list(map(plain.chat, requests)),
        "everyday requests, after a word problem": [plain.chat(text, (t,)) for text, t in zip(requests, cycle(solved))],
        "ASDiv, inside another task": list(map(plain.chat, map(str.format, cycle(OTHER_TASKS), problems))),
        "MATH-500": list(map(plain.chat, sample(data / "math500/math500.jsonl"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bundle", default=lrs.SHIPPED_BUNDLE)
    options = parser.parse_args()
    bundle = lrs.load(options.bundle).on_trial()
    engine = EngineOptions(batch_size=32).open(bundle.model.id, bundle)
    earlier = [problem.text for problem in read_problems(options.work / "asdiv.jsonl")[::200]]
    replies = engine.generate(list(map(bundle.prompt.chat, earlier)), Sampling(128), bundle.settings)
    solved = tuple((text, reply.text) for text, (reply,) in zip(earlier, replies, strict=True))
    for name, chats in chat_sets(options.data, options.work, solved).items():
        verdicts = [reply.steering["in_scope"] for (reply,) in engine.generate(chats, Sampling(1), bundle.settings)]
        rare = sum(verdicts) < len(verdicts) / 2
        exceptions = [chat.messages[-1]["content"][:120] for chat, v in zip(chats, verdicts, strict=True) if v == rare]
        show(chats=name, n=len(chats), in_scope=sum(verdicts), exceptions=exceptions[:12])


if __name__ == "__main__":
    main()
