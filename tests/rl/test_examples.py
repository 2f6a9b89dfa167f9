"""The examples, through the real `GRPOTrainer` and a real small model."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples import smoke

pytest.importorskip("trl")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("script", "stages"), [("train_mar.py", ["."]), ("train_mr_rlvr.py", ["process", "answer"])])
def test_smoke_run_changes_the_weights_in_each_stage(tmp_path, script, stages):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script, "--smoke", "--out", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    weights = [
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).model.layers[0].mlp.up_proj.weight
        for name in (smoke.MODEL, *(tmp_path / stage for stage in stages))
    ]
    assert all((after - before).abs().max() > 1e-6 for before, after in itertools.pairwise(weights))
