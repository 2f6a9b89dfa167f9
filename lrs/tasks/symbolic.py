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


def serve() -> None:
    from math_verify import parse, verify

    logging.disable(logging.WARNING)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))

    def equal(gold: str, answer: str) -> bool:
        parsed = [parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (gold, answer)]
        return verify(*parsed, timeout_seconds=None)

    print(equal("x + 1", "1 + x"), flush=True)  # the first parse is slow, and must not count against the limit
    for line in sys.stdin:
        print(json.dumps(equal(*json.loads(line))), flush=True)


verifier = Verifier()
