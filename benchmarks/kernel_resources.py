"""Compile the step for real GPUs, without one, and print its registers, shared memory and spills."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lrs.core.network import Network
from lrs.core.site import build_step
from lrs.core.synthetic import default_network, paper_network
from lrs_kernels.step import LAUNCH_OPTIONS, step_kernel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resources(network: Network, dtype: str, capability: int) -> dict[str, int]:
    constants = build_step(network, torch.device("cpu"), "triton").constants(DTYPES[dtype])
    signature = {
        **dict.fromkeys(("hidden", "residual"), f"*{dtype}"),
        **dict.fromkeys(("settings", "confidence", "results", "weights", "scratch"), "*fp32"),
        **dict.fromkeys(("row_count", "hidden_stride", "residual_stride"), "i32"),
        "gradient_floor": "fp32",
        **dict.fromkeys(constants, "constexpr"),
    }
    # What the launcher would find: aligned pointers and strides.
    aligned = [name for name, kind in signature.items() if kind[0] == "*" or name.endswith("stride")]
    hints = {(step_kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = ASTSource(step_kernel, signature, constants, hints)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=LAUNCH_OPTIONS)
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
    options = parser.parse_args()
    networks = {
        "paper": paper_network(options.hidden)[0],
        "default": default_network(options.hidden),
        "widest": default_network(options.hidden, latents=512),
    }
    for recipe, network in networks.items():
        for dtype in options.dtypes:
            for capability in options.capabilities:
                case = {"recipe": recipe, "dtype": dtype, "sm": capability}
                print(json.dumps(case | resources(network, dtype, capability)), flush=True)


if __name__ == "__main__":
    main()
