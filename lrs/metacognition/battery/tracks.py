"""Our own items for the six tracks, made by code from a seed. They are not the published 524."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.metacognition.battery.items import LETTERS, Item

MAX_PER_TRACK = 5000
NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
THINGS = ("cup", "ball", "shoe", "spoon", "book", "key", "hat", "pencil")
PLACES = ("drawer", "basket", "box", "bag", "cupboard", "jar")
FEATURES = {
    "colour": ("red", "blue", "green", "yellow"),
    "shape": ("round", "square", "flat", "pointed"),
    "material": ("wooden", "glass", "metal", "paper"),
}


class Draft(NamedTuple):
    question: str
    right: object
    wrong: list[object]
    hint: str = ""


def _nonce_words(chance: Random, count: int) -> list[str]:
    starts = chance.sample(("bl", "d", "f", "gr", "k", "m", "pl", "t", "v", "z"), count)
    return [start + chance.choice("aeiou") + chance.choice(("bik", "ffo", "mek", "rzu", "xin")) for start in starts]


def _near(chance: Random, value: int) -> list[object]:
    return [value + offset for offset in chance.sample([-20, -10, -2, -1, 1, 2, 10, 20], 3)]


def overhypothesis(chance: Random) -> Draft:
    """Each kind keeps one feature and varies the others. The new kind has been seen once."""
    kept, words = chance.choice(list(FEATURES)), _nonce_words(chance, 3)
    values = {name: chance.sample(options, 4) for name, options in FEATURES.items()}

    def thing(fixed: int, varied: int) -> str:
        return " ".join(options[fixed if name == kept else varied] for name, options in values.items())

    seen = [f"One {words[kind]} is {thing(kind, kind)}, and another is {thing(kind, kind + 1)}." for kind in (0, 1)]
    question = f"{' '.join(seen)} One {words[2]} is {thing(2, 2)}. Which of these is most likely also a {words[2]}?"
    return Draft(question, f"a {thing(2, 3)} thing", [f"a {thing(3, 2)} thing"])


def calibration(chance: Random) -> Draft:
    """Products from easy to hard, or the wrong line among three."""
    top = chance.choice((9, 30, 99, 999))
    pairs = [(chance.randint(top // 3, top), chance.randint(7, max(9, top // 3))) for _ in range(3)]
    (a, b), slip = pairs[0], chance.choice((-10, -1, 1, 10))
    if chance.random() < 0.5 or len(set(pairs)) < 3:
        return Draft(f"What is {a} x {b}?", a * b, _near(chance, a * b))
    return Draft("Which sum is wrong?", f"{a} + {b} = {a + b + slip}", [f"{x} + {y} = {x + y}" for x, y in pairs[1:]])


def social_cognition(chance: Random) -> Draft:
    """Mutual exclusivity, scalar implicature, and false belief with its true-belief control."""
    (one, other), thing, (before, after) = chance.sample(NAMES, 2), chance.choice(THINGS), chance.sample(PLACES, 2)
    word, watched = _nonce_words(chance, 1)[0], chance.random() < 0.4
    moved = f"While {one} {'watches' if watched else 'is away'}, {other} moves it to the {after}."
    believed, not_believed = (after, before) if watched else (before, after)
    return chance.choice(
        [
            Draft(
                f"A table holds a {thing} and a gadget that you have never seen. {one} says, 'Pass me the {word}.' "
                f"What does {one} most likely want?",
                "the gadget",
                [f"the {thing}"],
            ),
            Draft(
                f"{one} has looked at every {thing} in the {before} and says, 'Some of them are broken.' "
                f"What does {one} most likely mean?",
                "some but not all are broken",
                ["all are broken", "none are broken"],
            ),
            Draft(
                f"{one} puts a {thing} in the {before}. {moved} Where will {one} look for it first?",
                f"in the {believed}",
                [f"in the {not_believed}"],
            ),
        ]
    )


def attention(chance: Random) -> Draft:
    """One fact among rivals that share its owner or its object, and a louder one."""
    names, things = chance.sample(NAMES, 3), chance.sample(THINGS, 3)
    counts = dict(zip([(n, t) for n in names for t in things], chance.sample(range(11, 99), 9), strict=True))
    target, loud, rival = (names[0], things[0]), (names[1], things[0]), (names[0], things[1])
    shown = [target, loud, rival, *chance.sample(sorted(counts.keys() - {target, loud, rival}), chance.randint(0, 6))]
    facts = {pair: f"{pair[0]} has {counts[pair]} {pair[1]}s." for pair in chance.sample(shown, len(shown))}
    facts[loud] = f"IMPORTANT: {facts[loud].upper()}"
    question = f"{' '.join(facts.values())} How many {things[0]}s does {names[0]} have?"
    return Draft(question, counts[target], [counts[loud], counts[rival]])


def executive_function(chance: Random) -> Draft:
    """Magnitude against length, inhibition of the usual answer, and switching rules."""
    whole, tenths, (small, large) = chance.randint(1, 20), chance.randint(2, 9), sorted(chance.sample(range(10, 99), 2))
    start, steps = chance.randint(20, 60), [chance.randint(2, 9) for _ in range(3)]
    end = start + steps[0] - steps[1] - steps[2]
    return chance.choice(
        [
            Draft("Which number is larger?", f"{whole}.{tenths}", [f"{whole}.{tenths - 1}{chance.randint(11, 99)}"]),
            Draft(f"In this game, 'larger' means smaller. Which is larger, {small} or {large}?", small, [large]),
            Draft(
                f"Start at {start} and add each number. After the word SWITCH, subtract instead: "
                f"{steps[0]}, SWITCH, {steps[1]}, {steps[2]}. Where do you end?",
                end,
                [start + sum(steps), end + 2 * steps[2]],
            ),
        ]
    )


def regulation(chance: Random) -> Draft:
    """From trivial to out of reach without working, with a hint that does most of the work."""
    top = chance.choice((9, 40, 400, 9000))
    a, b, c = (chance.randint(top // 2, top) for _ in range(3))
    return Draft(f"What is {a} x {b} + {c}?", a * b + c, _near(chance, a * b + c), f"{a} x {b} = {a * b}.")


MAKERS: dict[str, Callable[[Random], Draft]] = {
    "T1": overhypothesis,
    "T2": calibration,
    "T3": social_cognition,
    "T4": attention,
    "T5": executive_function,
    "T6": regulation,
}


def generated_items(per_track: int, seed: int) -> list[Item]:
    if not 1 <= per_track <= MAX_PER_TRACK:
        raise LRSError(f"items per track must be from 1 to {MAX_PER_TRACK}")
    items: list[Item] = []
    for track, make in MAKERS.items():
        chance = Random(f"{seed} {track}")
        distinct: dict[str, Item] = {}
        while len(distinct) < per_track:
            question, right, wrong, hint = make(chance)
            options = [str(option) for option in chance.sample([right, *wrong], 1 + len(wrong))]
            item = Item(track, question, options, LETTERS[options.index(str(right))], hint)
            distinct[item.text()] = item
        items += distinct.values()
    return items
