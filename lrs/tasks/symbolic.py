"""math-verify in a process of its own.

Its own time limit is a signal, which works only in the main thread and cannot stop a huge power.
"""

import atexit
import contextlib
import importlib.util
import json
import logging
import subprocess
import sys
import threading
from typing import Any

from lrs.errors import LRSError

TIME_LIMIT = 5.0
MEMORY_LIMIT = 4 * 2**30


class Verifier:
    """Starts on first use, and again after a time-out. Safe to call from any thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._turn = threading.Lock()
        atexit.register(self._stop)

    def equal(self, gold: str, answer: str) -> bool | None:
        """None for a time-out."""
        with self._turn:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            watchdog = threading.Timer(TIME_LIMIT, process.kill)
            watchdog.start()
            reply = ""
            try:
                print(json.dumps([gold, answer]), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                watchdog.cancel()
                if not reply:
                    self._stop()
            return json.loads(reply or "null")

    def _start(self) -> subprocess.Popen[str]:
        if importlib.util.find_spec("math_verify") is None:
            raise LRSError("grading answers that are not plain numbers needs math-verify: pip install math-verify")
        command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve()"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if not (process.stdout and process.stdout.readline()):
            raise LRSError("math-verify did not start; its error is above")
        return process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
        self._process = None


def _sizes(parsed: Any) -> list[Any]:
    """The size of each value in an answer. A formula is sized at one arbitrary point."""
    import sympy

    if isinstance(parsed, sympy.Eq):
        return _sizes(parsed.rhs) if parsed.lhs.is_Symbol and not parsed.rhs.free_symbols else []
    if isinstance(parsed, sympy.Tuple | sympy.FiniteSet | sympy.Interval | sympy.Union | sympy.MatrixBase):
        parts = list(parsed) if isinstance(parsed, sympy.MatrixBase) else parsed.args
        return [size for part in parts for size in _sizes(part)]
    if not isinstance(parsed, sympy.Expr):
        return []
    with contextlib.suppress(TypeError, ValueError, ArithmeticError):
        size = abs(parsed.subs(dict.fromkeys(parsed.free_symbols, sympy.Rational(13, 7))).evalf(30))
        if size.is_Number and size.is_finite:
            # With no digit known, it is what remains of terms that cancel.
            return [0 if size.is_Float and size._prec < 10 else size]
    return []


def serve() -> None:
    from math_verify import parse, verify

    logging.disable(logging.WARNING)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))

    def equal(gold: str, answer: str) -> bool:
        parsed = [parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (gold, answer)]
        if not verify(*parsed, timeout_seconds=None):
            return False
        # math-verify rounds, so to it all small numbers are equal. A percent sign may be a unit, and changes the size.
        ours, theirs = (sorted(_sizes(found[0])) for found in parsed)
        if len(ours) != len(theirs) or "%" in gold + answer:
            return True
        return all(abs(a - b) <= max(a, b) / 10**4 for a, b in zip(ours, theirs, strict=True))

    print(equal("x + 1", "1 + x"), flush=True)  # the first parse is slow, and must not count against the limit
    for line in sys.stdin:
        print(json.dumps(equal(*json.loads(line))), flush=True)


verifier = Verifier()
