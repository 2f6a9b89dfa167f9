"""The product as a user gets it: installed outside the checkout, with the shipped bundle and its real model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
QUESTION = "Mia has 14 shells and finds 9 more. How many has she now?"


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_works_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    result = json.loads(python(site / "bin/lrs", "generate", QUESTION, "--max-tokens", 40, "--json", **outside))

    assert "23" in result["text"] and 0 <= result["score"] <= 1 and result["steered_tokens"] > 0
    where = "import lrs_kernels as k, lrs.core.bundle_files as b; print(k.__file__, b.locate('smollm2-360m'))"
    assert [Path(path).is_relative_to(site) for path in python("-c", where, **outside).split()] == [True, True]
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "lrs", "lrs_kernels"}


def test_the_transformers_example_runs():
    assert python(ROOT / "examples/steer_generate.py").count("tokens steered") == 2
