"""Compile the step for real GPUs, without one, and print its registers, shared memory and spills."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lrs.core.network import Network
from lrs.core.site import Site, build_step
from lrs.core.synthetic import default_network, paper_network
from lrs_kernels.confidence import BLOCK, top_probability_kernel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pretend_gpu(capability: int) -> None:
    """Enough of a driver for the real launcher to compile. Triton keeps its builds by device."""
    target = GPUTarget("cuda", capability, 32)
    answers = {"get_current_target": target, "get_current_device": capability, "get_current_stream": 0}
    triton.runtime.driver.set_active(SimpleNamespace(**{name: Mock(return_value=v) for name, v in answers.items()}))


def resources(network: Network, dtype: str, has_residual: bool) -> dict[str, int]:
    site, hidden = Site(network, torch.device("cpu"), 16), torch.zeros(16, len(network.sae.mean), dtype=DTYPES[dtype])
    step: Any = build_step(network, hidden.device, "triton")
    kernel = step(
        hidden, hidden if has_residual else None, site.settings, site.confidence, site.results, site.kept, True
    )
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
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=3584)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 90, 100])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--plain", action="store_true", help="a state with no separate residual")
    options = parser.parse_args()
    networks = {
        "paper": paper_network(options.hidden)[0],
        "default": default_network(options.hidden),
        "widest": default_network(options.hidden, latents=512),
    }
    for recipe, network in networks.items():
        for dtype in options.dtypes:
            for capability in options.capabilities:
                pretend_gpu(capability)
                logits = torch.zeros(1, 152_064, dtype=DTYPES[dtype])
                top_probability_kernel.warmup(logits, torch.zeros(1), 152_064, 152_064, BLOCK, grid=(1,), num_warps=16)
                case = {"recipe": recipe, "dtype": dtype, "sm": capability, "triton": triton.__version__}
                print(json.dumps(case | resources(network, dtype, not options.plain)), flush=True)


if __name__ == "__main__":
    main()
