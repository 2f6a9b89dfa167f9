"""The GPU tests, then the tables of docs/kernel.md. Needs pytest, pytest-xdist and hypothesis, but no network or vLLM.

PYTHONPATH=kernels python -m benchmarks.gpu
"""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
from typing import Any

import torch

WORKERS = min(os.cpu_count() or 1, 12)  # the tests mostly wait for the compiler
TESTS = [f"tests/core/test_{name}.py" for name in ("step", "step_launches", "sparse_codes", "token_gate")]
TESTS += ["tests/hf/test_steer.py", "tests/hf/test_scope.py"]
SECONDS = {"pytest": 220, "benchmarks.gpu_step": 250, "benchmarks.graph_decode": 100}


def tables(lines: list[dict[str, Any]]) -> str:
    """Markdown: one table for each run of lines that have the same fields."""
    text = []
    for names, group in itertools.groupby(lines, tuple):
        header = [name.replace("_us", ", µs").replace("_", " ") for name in names]
        rows = [header, ["---"] * len(names), *(line.values() for line in group)]
        text.append("".join(f"| {' | '.join(map(str, row))} |\n" for row in rows))
    return "\n".join(text)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this script needs a CUDA device; on a CPU, run python -m benchmarks.step")
    failed = []
    for module, seconds in SECONDS.items():
        command = [sys.executable, "-m", module]
        try:
            if module == "pytest":
                subprocess.run([*command, "-q", "-n", str(WORKERS), *TESTS], check=True, timeout=seconds)
                continue
            printed = subprocess.check_output(command, timeout=seconds)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            failed.append(str(error))
            printed = error.output or b""
        print(tables([json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]), flush=True)
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
