"""Real builds through the real launcher, in other processes: this one has the interpreter on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.synthetic import RECIPES

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = Path(sys.prefix) / "oldest-triton"


def build(*flags, first_on_path=()):
    folders = os.pathsep.join(map(str, [*first_on_path, ROOT, ROOT / "kernels"]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": folders}
    printed = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/kernel_resources.py", *flags], env=environment
    )
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize(
    ("dtype", "capabilities"),
    [("bf16", [80, 90, 100]), ("fp32", [90]), pytest.param("fp32", [80, 100], marks=pytest.mark.slow)],
)
def test_kernel_compiles_for_three_gpu_generations_within_its_limits(dtype, capabilities):
    builds = build("--dtypes", dtype, "--capabilities", *map(str, capabilities))
    assert [build["sm"] for build in builds] == capabilities * len(RECIPES)
    assert [build for build in builds if build["spilled_bytes"] or build["registers"] > 128] == []
    assert all((build["tensor_core_instructions"] == 0) == (build["dtype"] == "fp32") for build in builds)
    assert all(build["launches"] <= 3 and not build["tf32_instructions"] for build in builds)
    # One program runs all of the paper's layers.
    assert all((build["most_bytes_per_program"] <= 128_000) == (build["recipe"] != "paper") for build in builds)


@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="make test installs it")
def test_kernel_compiles_on_the_oldest_triton_whose_interpreter_accepts_more_than_its_compiler():
    builds = build("--capabilities", "90", "--dtypes", "fp16", "--plain", first_on_path=[OLDEST_TRITON])
    assert [(build["triton"][:3], build["spilled_bytes"]) for build in builds] == [("3.6", 0)] * len(RECIPES)
