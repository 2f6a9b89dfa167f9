"""Flags made from option dataclasses, and what a command hands back."""

import argparse
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from lrs.about import SHIPPED_BUNDLE
from lrs.core.settings import Settings
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.files import write_file
from lrs.locks import locked

STEP_SETTINGS = ("step_size", "steps", "reward_threshold", "confidence_threshold", "scope")
Parser = argparse.ArgumentParser
Arguments = argparse.Namespace


class Output(NamedTuple):
    data: Any
    """printed by --json"""
    text: str
    passed: bool = True


def add_options(parser: Parser, kind: type, only: Sequence[str] = ()) -> None:
    """A flag per field, with the field's docstring as its help. A flag that is not given is None."""
    helps = dict(re.findall(r'^    (\w+): .*\n    """(.*)"""', inspect.getsource(kind), re.MULTILINE))
    group = parser.add_argument_group(re.sub("Options|Style", "", kind.__name__).lower())
    hints = get_type_hints(kind)
    for field in fields(kind):
        if not only or field.name in only:
            value_type, *_ = get_args(hints[field.name]) or [hints[field.name]]
            shown = "" if field.default is None or kind is Settings else f" (default: {field.default})"
            how: Any = {"action": argparse.BooleanOptionalAction} if value_type is bool else {"type": value_type}
            group.add_argument("--" + field.name.replace("_", "-"), help=helps[field.name] + shown, **how)


def given(arguments: Arguments, kind: Any, only: Sequence[str] = ()) -> dict[str, Any]:
    names = only or [field.name for field in fields(kind)]
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def read_options[Options](arguments: Arguments, defaults: Options) -> Options:
    return replace(defaults, **given(arguments, defaults))  # type: ignore[type-var]


def add_columns(parser: Parser, *roles: str) -> None:
    for role in roles:
        parser.add_argument(f"--{role}-column", metavar="NAME", help=f"the column that holds the {role}")


def add_problems(parser: Parser, required: bool = True) -> None:
    parser.add_argument("--problems", required=required, metavar="FILE", help="a file, a Hub dataset or a preset")
    add_columns(parser, "problem", "answer")
    add_grader(parser)


def add_grader(parser: Parser) -> None:
    parser.add_argument(
        "--grader",
        help="auto, math, choice, exact, FILE.py:FUNCTION or MODULE:FUNCTION (default: the bundle's, or auto)",
    )


def add_bundle(parser: Parser) -> None:
    parser.add_argument(
        "--bundle", default=SHIPPED_BUNDLE, help="a shipped name, a folder or a Hub id (default: %(default)s)"
    )
    parser.add_argument("--model", help="by default, the model that the bundle was trained on")


def add_generation(parser: Parser, sampling: Sequence[str] = ()) -> None:
    add_options(parser, Sampling, sampling)
    add_options(parser, EngineOptions)


def problems_of(arguments: Arguments, need_answers: bool = True) -> Any:
    from lrs.tasks.problems import read_problems

    return read_problems(arguments.problems, arguments.problem_column, arguments.answer_column, need_answers)


def bundle_of(arguments: Arguments) -> Any:
    """The bundle, with the settings that were given as its defaults, and the name of the model to run."""
    from lrs.core.bundle_files import load

    bundle = load(arguments.bundle).with_settings(**given(arguments, Settings))
    return bundle, arguments.model or bundle.model.id


def holding_out(run: Callable[[Arguments], Output]) -> Callable[[Arguments], Output]:
    """A command that has its --out folder to itself."""

    @functools.wraps(run)
    def command(arguments: Arguments) -> Output:
        with locked(arguments.out):
            return run(arguments)

    return command


def reported(output: Output, folder: Path | None, name: str, page: Callable[[Any], Any]) -> Output:
    """With a folder, also write the result there as JSON and as a page."""
    if folder is None:
        return output
    write_file(folder / f"{name}.json", json.dumps(output.data, indent=2).encode())
    page(output.data).save(folder / f"{name}.html")
    return output._replace(text=f"{output.text}\n\nwrote {folder / name}.html")


def aligned(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]).rstrip()
        for row in cells
    )


def figure(value: float | None, form: str = ".3f") -> str:
    return "undefined" if value is None else format(value, form)
