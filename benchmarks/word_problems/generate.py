"""Seeded grade-school word problems from `templates.txt`, each with its calculations."""

from __future__ import annotations

import ast
import random
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from benchmarks.word_problems.working import NUMBER_WORDS, Step, solution, written
from lrs.tasks.problems import Problem

GIRLS = "Ava Mia Zoe Nora Lucy Priya Elena Grace Hannah Ruby Sofia Tara Wendy Olivia Maya Kate Julia Rosa Amy Beth"
BOYS = "Ben Leo Omar Noah Ethan Jack Carlos Felix Henry Ivan Kevin Liam Mark Owen Peter Ravi Sean Tom Victor Adam"
# Keys with spaces are drawn together: from one entry with slashes, or as different entries.
WORDS = {
    "T T2 T3": "apples, marbles, stickers, books, pencils, cookies, stamps, shells, crayons, balloons, cards, beads, "
    "oranges, toy cars, buttons, coins, flowers, eggs, candies, blocks, peaches, cupcakes, erasers, bottles, magnets, "
    "ribbons, plums, rocks, postcards, muffins, tickets, pens, nails, tomatoes, photos, candles, paper clips, seeds",
    "c1 c2 c3": "red, green, blue, yellow, white, small, large, striped",
    "beasts beasts2": "ducks, birds, frogs, rabbits, bees, deer, goats, squirrels, geese, ants",
    "good good2": "book, game, hat, kite, jacket, lamp, puzzle, ball, backpack, shirt, bike, watch",
    "kin": "mother, father, aunt, uncle, teacher, neighbor, grandmother, friend",
    "kin2": "brother, sister, cousin",
    "wild": "pond, field, barn, river, park, forest, garden",
    "folk": "students, people, children, guests, visitors, players, campers, tourists",
    "len": "inches, feet, meters, centimeters, yards",
    "mass": "pounds, kilograms",
    "shop": "store, market, shop, bakery, stall, school shop",
    "place": "theater, library, museum, stadium, hall, gym",
    "period": "day, week, hour, month",
    "box boxes": "box/boxes, bag/bags, basket/baskets, jar/jars, pack/packs, crate/crates, tray/trays, bin/bins",
    "do did did2 work": "read/read/read/pages, run/ran/run/laps, solve/solved/solved/problems, bake/baked/baked/cakes, "
    "plant/planted/planted/trees, walk/walked/walked/miles, pick/picked/picked/berries, write/wrote/written/letters, "
    "wash/washed/washed/dishes, sell/sold/sold/tickets, deliver/delivered/delivered/newspapers",
    "t1 t2 t3": "on Monday/on Tuesday/on Wednesday, in the morning/in the afternoon/in the evening, "
    "last week/this week/during the holiday, in May/in June/in July, on Friday/on Saturday/on Sunday",
    "legged L": "dogs/4, cows/4, chickens/2, spiders/8, beetles/6, horses/4",
    "big small U": "feet/inches/12, hours/minutes/60, weeks/days/7, yards/feet/3, years/months/12, days/hours/24",
    "u v": "2/3, 3/4, 2/5, 3/5, 4/5, 3/2, 5/3, 4/3, 7/2, 5/2",
}
# Sentences that change nothing, so that a problem's length says less about its working.
SCENES = [
    "{A} and {B} are spending the day at the {place}.",
    "It is a busy week at the {shop}.",
    "{A} is helping {his} {kin} get ready for a party.",
    "School is out, and {A} has plenty of free time.",
    "{A}'s class is working on a project for the spring fair.",
    "On a rainy afternoon, {A} decided to tidy up and count everything.",
    "The whole town is looking forward to the festival, and {A} wants to take part.",
    "{A} likes to keep careful notes about what happens each {period}.",
]
SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.FloorDiv: "//"}


def _draw(chance: random.Random) -> dict[str, str]:
    is_girl = chance.random() < 0.5
    values = {"A": chance.choice((GIRLS if is_girl else BOYS).split())}
    values["B"], values["C"] = chance.sample([name for name in f"{GIRLS} {BOYS}".split() if name != values["A"]], 2)
    pronouns = "she her her She Her" if is_girl else "he his him He His"
    values |= zip(["he", "his", "him", "He", "His"], pronouns.split(), strict=True)
    for keys, entries in WORDS.items():
        drawn = chance.sample(entries.split(", "), len(keys.split()))
        values |= zip(keys.split(), drawn[0].split("/") if "/" in entries else drawn, strict=True)
    top, scale = chance.choice([9, 20, 20, 60, 99, 99, 500, 900, 5000]), chance.choice([10, 100])
    numbers = {name: chance.randint(max(2, top // 10), top) for name in "abcd"}
    numbers |= zip("mnk", chance.sample(range(2, 13), 3), strict=True)
    numbers |= {"j": chance.randint(2, 4), "s": chance.randint(25, 70), "q": chance.randint(1, numbers["m"] - 1)}
    numbers["g"] = chance.randint(2, chance.choice([9, 12, 12, 30, 60, 150]))
    decimals = {name: Decimal(chance.randint(2, 15 * scale)) / scale for name in "xy"}
    return values | {name: str(number) for name, number in (numbers | decimals).items()}


def _step(node: ast.expr, values: dict[str, str]) -> Step:
    if isinstance(node, ast.BinOp):
        return Step(_value(node.left, values), SIGNS[type(node.op)], _value(node.right, values))
    assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return Step(_value(node.args[0], values), node.func.id, _value(node.args[1], values))


def _value(node: ast.expr, values: dict[str, str]) -> Decimal:
    if isinstance(node, ast.Constant | ast.Name):
        return Decimal(values[node.id] if isinstance(node, ast.Name) else node.value)
    return _step(node, values).result


def _problem(template: str, chance: random.Random) -> Problem | None:
    values = _draw(chance)
    text, formulas = template.split(" => ")
    if chance.random() < 0.25:
        text = " ".join([*chance.sample(SCENES, chance.randint(1, 2)), text])
    text = re.sub(r"\[([^\[\]]*)\]", lambda choice: chance.choice(choice[1].split("|")), text)
    text = re.sub(
        r"\{([^{}]*)\}",
        lambda slot: values.get(slot[1]) or written(_value(ast.parse(slot[1], mode="eval").body, values)),
        text,
    )
    if chance.random() < 0.15:
        text = re.sub(
            r"(?<![\d$./:])\b(\d|1[012])\b(?![\d%/:]|\.\d)", lambda number: NUMBER_WORDS[int(number[1])], text
        )
    text = re.sub(r"(^|[.?] )([a-z])", lambda start: start[0].upper(), text)
    steps = []
    for index, formula in enumerate(formulas.split("; "), 1):
        steps.append(_step(ast.parse(formula, mode="eval").body, values))
        values["r"] = values[f"r{index}"] = written(steps[-1].result)
    if any(min(step.left, step.right, step.result) <= 0 for step in steps):
        return None
    return Problem(text, values["r"], solution(text, [str(step) for step in steps], values["r"], chance))


def generated(seed: int) -> Iterator[Problem]:
    chance = random.Random(seed)
    lines = Path(__file__).with_name("templates.txt").read_text().splitlines()
    templates = [line for line in lines if line and not line.startswith("#")]
    while True:
        if problem := _problem(chance.choice(templates), chance):
            yield problem
