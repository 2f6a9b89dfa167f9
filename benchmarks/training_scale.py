"""Peak memory and time an epoch of `lrs train`, on synthetic stores of one and ten times the usual size."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.timing import show
from lrs.core.prompt import PromptStyle
from lrs.core.signature import Signature
from lrs.training.store import Shard, StoredTrace, TraceStore

TRACES, TOKENS = 256, 128
# The same number of epochs at both sizes, where early stopping would choose its own.
TRAIN = """
import sys
from lrs.cli.main import main
from lrs.training import reward, sae
sae.SAEStage.epochs = reward.TokenRewardStage.epochs = 1
main(sys.argv[1:])
"""


def write_store(folder: Path, shards: int, hidden: int) -> None:
    model = {"id": "synthetic", "architecture": "llama", "hidden_size": hidden, "num_layers": 2}
    problems = {"count": shards * TRACES, "sha256": ""}
    settings = {"model": model, "layer": 1, "prompt": asdict(PromptStyle()), "problems": problems, "sampling": None}
    settings |= {"model_files": "", "engine": "imported", "grader": "auto", "grader_code": "auto"}
    store = TraceStore.open_for(folder, settings | {"states_per_trace": 0, "shard_items": TRACES, "shards": shards})
    store.write_signature(Signature(torch.arange(2), torch.randn(1, 2, hidden)))
    states = torch.randn(TRACES * TOKENS, hidden).bfloat16()
    for index in range(shards):
        traces = [StoredTrace(f"{index} {n}", "", "x" * 400, "wrong", n % 2.0, TOKENS, TOKENS) for n in range(TRACES)]
        store.write(index, Shard(traces, states, torch.zeros(len(states), dtype=torch.int32)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=960)
    parser.add_argument("--shards", type=int, nargs="+", default=[6, 60])
    options = parser.parse_args()
    for shards in options.shards:
        with tempfile.TemporaryDirectory() as folder:
            write_store(Path(folder, "traces"), shards, options.hidden)
            flags = ["--traces", f"{folder}/traces", "--out", f"{folder}/bundle", "--guide-passes", "0", "--json"]
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-c", TRAIN, "train", *flags], stdout=subprocess.PIPE)
            json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
            show(
                traces=shards * TRACES, seconds=round(time.perf_counter() - started, 1), peak_mb=usage.ru_maxrss // 1024
            )


if __name__ == "__main__":
    main()
