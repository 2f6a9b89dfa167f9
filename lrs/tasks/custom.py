"""The user's own grading function: loading it, and telling when its code has changed."""

import contextlib
import functools
import hashlib
import inspect
import pkgutil
import runpy
import types
from collections.abc import Callable
from pathlib import Path

from lrs.errors import LRSError

type GradingFunction = Callable[[str, str], float]


def load(name: str) -> tuple[GradingFunction, str]:
    """The function that FILE.py:FUNCTION or MODULE:FUNCTION names, and its identity, which covers the whole file."""
    location, _, attribute = name.rpartition(":")
    try:
        if location.endswith(".py"):
            function, file = runpy.run_path(location)[attribute], location
        else:
            function, file = pkgutil.resolve_name(name), getattr(pkgutil.resolve_name(location), "__file__", "")
        # The file may only import the function, so its own code counts too.
        return function, _identity(attribute, (Path(file).read_bytes() if file else b"") + _code(function).encode())
    except Exception as error:  # the user's code may raise anything
        raise LRSError(f"cannot load the grader {name!r}: {error!r}") from None


def identity(function: GradingFunction) -> str:
    return _identity(getattr(function, "__name__", type(function).__name__), _code(function).encode())


def _identity(name: str, code: bytes) -> str:
    return f"{name}@{hashlib.sha256(code).hexdigest()[:16]}"


def _code(part: object) -> str:
    """The source; or the bytecode of a function that has none, such as one typed at a prompt."""
    if isinstance(part, functools.partial):
        settings = [*part.args, *(item for pair in sorted(part.keywords.items()) for item in pair)]
        return repr([_code(item) for item in (part.func, *settings)])
    if isinstance(part, types.CodeType):
        return repr([part.co_code, part.co_names, *map(_code, part.co_consts)])
    if not callable(part):
        return repr(part)
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(part if inspect.isroutine(part) else type(part))
    function = part if inspect.isroutine(part) else type(part).__call__
    return _code(getattr(function, "__code__", function.__qualname__))
