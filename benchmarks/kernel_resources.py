"""Compile the step for real GPUs, without one. Each figure is that of the launch that needs the most."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.kernel_reads import DTYPES, case_parser, launches
from benchmarks.timing import show
from lrs_kernels.confidence import confidence_launches
from tests.synthetic import RECIPES


def pretend_gpu(capability: int) -> None:
    """Enough of a driver for the real launcher to compile. Triton keeps its builds by device."""
    target = GPUTarget("cuda", capability, 32)
    answers = {"get_current_target": target, "get_current_device": capability, "get_current_stream": 0}
    triton.runtime.driver.set_active(SimpleNamespace(**{name: Mock(return_value=v) for name, v in answers.items()}))


def resources(launch: Any) -> dict[str, int]:
    kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name])
    found = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage.decode())}
    return {
        "registers": found["REG"],
        "spilled_bytes": found["STACK"] + found["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "tf32_instructions": kernel.asm["ptx"].count(".tf32"),
        "tensor_core_instructions": kernel.asm["ptx"].count("mma."),
    }


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 90, 100])
    options = parser.parse_args()
    # In another process, because Triton either compiles or interprets.
    flags = ["--hidden", str(options.hidden), "--dtypes", *options.dtypes, *["--plain"] * options.plain]
    reads = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.kernel_reads", *flags], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    for case in map(json.loads, reads.splitlines()):
        network, logits = RECIPES[case["recipe"]](options.hidden), torch.zeros(1, 152_064, dtype=DTYPES[case["dtype"]])
        for capability in options.capabilities:
            pretend_gpu(capability)
            built = [*launches(network, case["dtype"], not options.plain), *confidence_launches(logits, torch.zeros(1))]
            found = [resources(launch) for launch in built]
            most = {name: max(figures[name] for figures in found) for name in found[0]}
            show(**case, sm=capability, triton=triton.__version__, **most)


if __name__ == "__main__":
    main()
