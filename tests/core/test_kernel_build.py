import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_kernel_compiles_for_three_gpu_generations_without_spills():
    """In a process of its own, because this one runs Triton's interpreter."""
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
    }
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks/kernel_resources.py"], env=environment)
    builds = [json.loads(line) for line in printed.splitlines()]
    assert {build["sm"] for build in builds} == {80, 90, 100} and len(builds) == 18
    assert [build for build in builds if build["spilled_bytes"]] == []
    assert all((build["tf32_instructions"] == 0) == (build["dtype"] == "fp32") for build in builds)
