"""The GPU tests, then the kernel's timings. Needs pytest and hypothesis, but no network, vLLM or installation.

PYTHONPATH=kernels python -m benchmarks.gpu
"""

from __future__ import annotations

import subprocess
import sys

import torch

SECONDS = {"tests": 230, "step": 150, "decode": 90}
COMMANDS = {
    "tests": ["pytest", "-q", "tests/core/test_step.py", "tests/hf/test_steer.py"],
    "step": ["benchmarks.step", "--batches", "1", "16", "256"],
    "decode": ["benchmarks.graph_decode"],
}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this script needs a CUDA device; on a CPU, run python -m benchmarks.step")
    failed = []
    for name, command in COMMANDS.items():
        try:
            subprocess.run([sys.executable, "-m", *command], check=True, timeout=SECONDS[name])
        except subprocess.SubprocessError as error:
            failed.append(f"{name}: {error}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
