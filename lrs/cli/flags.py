"""Declaring commands, and the flags that several share. A command gets only the flags that were given, as keywords."""

import argparse
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from lrs.about import SHIPPED_BUNDLE
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions

type Flags = dict[str, dict[str, Any]]
COMMANDS: dict[str, tuple[Callable[..., Output], Flags]] = {}


class Output(NamedTuple):
    data: Any
    """printed by --json"""
    text: str
    passed: bool = True


def command[Run: Callable[..., Output]](words: str, *flags: Flags) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        COMMANDS[words] = run, {name: how for group in flags for name, how in group.items()}
        return run

    return register


def flag(usage: str, help: str, **how: Any) -> Flags:
    """`usage` is as in `--limit N`, where N is a whole number and DIR a path. A bare `--name` is a switch."""
    name, _, value = usage.partition(" ")
    if value:
        how = {"metavar": value, "type": {"N": int, "P": float, "DIR": Path}.get(value, str)} | how
    elif name.startswith("--") and not how:
        how = {"action": "store_true"}
    return {name: {"help": help, **how}}


@functools.cache
def options(kind: Any, *only: str) -> Flags:
    """A flag for each field of a dataclass, with the field's docstring as its help."""
    helps = dict(re.findall(r'^    (\w+): .*\n    """(.*)"""', inspect.getsource(kind), re.MULTILINE))
    hints, flags = get_type_hints(kind), dict[str, Any]()
    for field in fields(kind):
        value_type, *_ = get_args(hints[field.name]) or [hints[field.name]]
        shown = "" if field.default is None or kind is Settings else f" (default: {field.default})"
        how: Any = {"action": argparse.BooleanOptionalAction} if value_type is bool else {"type": value_type}
        if not only or field.name in only:
            flags |= flag("--" + field.name.replace("_", "-"), helps[field.name] + shown, **how)
    return flags


def columns(first: str) -> Flags:
    return {f"--{role}-column": {"metavar": "NAME", "help": f"the {role}'s column"} for role in (first, "answer")}


SOURCE = "a file, a Hub dataset or a preset"
GRADER = flag("--grader NAME", "auto, math, choice, exact, FILE.py:FUNCTION or MODULE:FUNCTION (default: the bundle's)")
PROBLEMS = flag("--problems FILE", SOURCE) | columns("problem") | GRADER
MODEL = flag("--model MODEL", "by default, the model that the bundle was trained on")
BUNDLE = flag("--bundle BUNDLE", f"a shipped name, a folder or a Hub id (default: {SHIPPED_BUNDLE})") | MODEL
STEP = options(Settings, "step_size", "steps", "reward_threshold", "confidence_threshold", "scope", "features")
ENGINE = options(EngineOptions)
