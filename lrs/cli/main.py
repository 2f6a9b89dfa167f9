"""The `lrs` command."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from lrs.about import __version__
from lrs.cli import answering, bundles, inspection  # noqa: F401  (they register their commands)
from lrs.cli.flags import COMMANDS
from lrs.errors import LRSError
from lrs.progress import is_first_process

GROUPS = {"battery": "Measure whether a model withdraws its wrong answers."}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lrs", description="Latent reward steering for reasoning models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    groups: dict[str, Any] = {"": commands}
    for words, (run, flags) in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            parent = commands.add_parser(group, help=GROUPS[group], description=GROUPS[group])
            groups[group] = parent.add_subparsers(required=True, metavar="COMMAND")
        command = groups[group].add_parser(name, help=run.__doc__, description=run.__doc__)
        command.add_argument("--json", action="store_true", help="print the result alone, as JSON")
        command.set_defaults(run=run)
        for flag, how in flags.items():
            command.add_argument(flag, default=argparse.SUPPRESS, **how)
    return parser


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Libraries and their child processes log to stdout, which is for the result alone."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _printable(text: str) -> str:
    """Model text and file contents must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _with_flags(message: object) -> str:
    """Messages name a Python argument as `max_tokens`, which is --max-tokens here."""
    known = {flag for _, flags in COMMANDS.values() for flag in flags}

    def as_flag(found: re.Match[str]) -> str:
        name = found[1].replace("_", "-")
        return f"--{'no-' * bool(found[2])}{name}" if f"--{name}" in known else found[0]

    return _printable(re.sub(r"`(\w+)(=False)?`", as_flag, str(message)))


def main(argv: Sequence[str] | None = None) -> None:
    given = vars(build_parser().parse_args(argv))
    run, as_json = given.pop("run"), given.pop("json")
    warnings.formatwarning = lambda message, *details, **more: f"warning: {_with_flags(message)}\n"
    try:
        with _stdout_to_stderr():
            output = run(**given)
        if is_first_process():
            print(json.dumps(output.data, indent=2) if as_json else _printable(output.text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
    except (LRSError, OSError) as error:
        sys.exit(f"error: {_with_flags(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
    if not output.passed:
        sys.exit(1)
