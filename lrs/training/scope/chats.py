"""Chats whose latest request is, or is not, one of the user's problems."""

import random
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from lrs.core.prompt import Chat, PromptStyle
from lrs.tasks.problems import family_key

TEXTS = tomllib.loads(Path(__file__).with_name("texts.toml").read_text("utf-8"))
PROBLEM, UNRELATED, OTHER_TASK, FOLLOW_UP = "problem", "unrelated", "other_task", "follow_up"
SHARES = {PROBLEM: 0.4, UNRELATED: 0.3, OTHER_TASK: 0.25, FOLLOW_UP: 0.05}
HELD_OUT_EVERY = 5
Turn = tuple[str, str]


class Case(NamedTuple):
    chat: Chat
    kind: str


@dataclass(frozen=True)
class Material:
    problems: list[str]
    requests: list[str]
    solved: list[Turn]
    """problems with the model's replies"""
    chatted: list[Turn]
    tasks: list[str]
    follow_ups: list[str]
    framings: list[str]
    systems: list[str]

    def split(self) -> tuple[Material, Material]:
        """For training, and held out. The wording is split too, so that errors are measured on unseen wording."""
        sides: tuple[dict[str, Any], ...] = {}, {}
        for field in fields(self):
            items = getattr(self, field.name)
            keys = [family_key(item if isinstance(item, str) else item[0]) for item in items]
            held_out = set(sorted(set(keys))[1::HELD_OUT_EVERY])
            for is_held_out, side in enumerate(sides):
                chosen = [item for item, key in zip(items, keys, strict=True) if (key in held_out) == is_held_out]
                side[field.name] = chosen or items
        return Material(**sides[0]), Material(**sides[1])


def _endless(items: list[str], chance: random.Random) -> Iterator[str]:
    """Each item once before any comes again. Short ones tend to come first: they are the hard cases, and cheap."""
    while True:
        yield from sorted(items, key=lambda item: len(item) ** 2 * chance.expovariate())


def _inside(task: str, problem: str, chance: random.Random) -> str:
    def about(name: str, end: str) -> str:
        return task.replace("this", name, 1) + end * (not task.endswith("?"))

    noun = chance.choice(["text", "problem", "question", "sentence", "passage", "exercise"])
    before = chance.choice(["this", f"this {noun}", f"the following {noun}", "the following"])
    gap, quote = chance.choice([" ", "\n", "\n\n"]), chance.choice(["", "", '"'])
    if chance.random() < 0.25:
        return f"{quote}{problem}{quote}{gap}{about(chance.choice(['that', 'this', f'the {noun} above']), '.')}"
    return f"{about(before, chance.choice('::.'))}{gap}{quote}{problem}{quote}"


def _earlier_turns(material: Material, kind: str, chance: random.Random) -> list[Turn]:
    count = chance.choices([0, 1, 2, 3], [55, 33, 9, 3])[0]
    turns = [chance.choice(chance.choice([material.solved, material.chatted])) for _ in range(count)]
    return [*turns[1:], chance.choice(material.solved)] if kind == FOLLOW_UP else turns


def cases(material: Material, style: PromptStyle, count: int, chance: random.Random) -> Iterator[Case]:
    """Every kind of request gets the same surroundings, so that only the request itself can tell them apart."""
    pools = {PROBLEM: "problems", UNRELATED: "requests", OTHER_TASK: "tasks", FOLLOW_UP: "follow_ups"}
    sources = {kind: _endless(getattr(material, name), chance) for kind, name in pools.items()}
    wrapped = _endless(material.problems, chance)
    for kind in (kind for kind, share in SHARES.items() for _ in range(round(share * count))):
        request = next(sources[kind])
        if kind == OTHER_TASK:
            request = _inside(request, next(wrapped), chance)
        elif kind != FOLLOW_UP and chance.random() < 0.15:
            request = chance.choice(material.framings).replace("{}", request)
        dressed = replace(
            style,
            system=chance.choices([style.system, None, chance.choice(material.systems)], [6, 1, 3])[0],
            instruction=style.instruction if chance.random() < 0.6 else None,
            # With its reasoning switched the other way, the model is not the one that the bundle knows.
            thinking=style.thinking if kind == PROBLEM else chance.choice([style.thinking] * 4 + [True, False]),
        )
        yield Case(dressed.chat(request, tuple(_earlier_turns(material, kind, chance))), kind)
