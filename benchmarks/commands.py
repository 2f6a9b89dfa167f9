"""Time and added peak memory of every command and Python entry point, on a small input and one ten times as large.

The models are tiny and random, so that what is timed is our own work. Each job runs in a fork of a process
that has done the imports.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoTokenizer

import lrs
from benchmarks.timing import show, show_machine
from examples import smoke
from lrs.cli.main import main as run_command
from lrs.jobs import solve  # noqa: F401  (imports scikit-learn before the forks)
from lrs.rl import mr_rlvr
from lrs.tasks.problems import read_problems
from tests import tiny
from tests.synthetic import paper_network

WIDE_VOCABULARY = 152_064
GRADER = "def odd(text, answer):\n    return len(text.encode()) % 2\n"
Job = Callable[[], object] | str


def write_rows(name: str, rows: list[dict[str, object]]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_models() -> None:
    """`narrow` ends its answers early, `wide` has Qwen's vocabulary, and `long` has room for long traces."""
    Path("grader.py").write_text(GRADER)
    real = AutoTokenizer.from_pretrained(smoke.MODEL)
    shapes = {"narrow": {}, "wide": {"vocab_size": WIDE_VOCABULARY, "eos_token_id": real.eos_token_id}, "long": {}}
    for name, shape in shapes.items():
        model = tiny.model(max_position_embeddings=40_000, **shape)
        head = model.lm_head.weight.data
        head[tiny.EOS] = head[2::9].sum(0) * 0.6 * (name == "narrow")
        model.save_pretrained(name)
        (real if name == "wide" else tiny.tokenizer()).save_pretrained(name)
        model.config.name_or_path = name
        lrs.save(tiny.bundle(model), f"{name}.bundle")


def jobs(scale: int) -> dict[str, Job]:
    """Writes the inputs into the current folder. `scale` is 1 or 10."""
    chance, count, length = random.Random(scale), 500 * scale, 3200 * scale
    words = ["".join(chance.choices("abcdefgh", k=8)) for _ in range(2 * count)]
    worked = "Take 4 + 5 = 9.\nThen 9 * 2 = 18.\nSo 18 - 3 = 15."
    rows = [{"problem": word, "answer": "15", "solution": worked, "response": worked * 10} for word in words]
    write_rows("problems.jsonl", rows[:count])
    write_rows("others.jsonl", rows[count:])
    write_rows("few.jsonl", rows[: 4 * scale])
    write_rows("long.jsonl", [{"problem": "Q", "answer": "1", "response": ("so {1} = $x$ " * length)[:length]}])
    network, _ = paper_network(3584, latents=50 * scale)
    sae = {"encoder_weight": network.sae.encoder, "decoder_weight": network.sae.decoder}
    torch.save(sae | {"encoder_bias": network.sae.encoder_bias, "b_dec": network.sae.mean}, "sae.pt")
    graded = "--grader grader.py:odd --max-tokens 16"

    def with_model(name: str, work: Callable[..., object]) -> Job:
        return lambda: work(tiny.AutoModelForCausalLM.from_pretrained(name), lrs.load(f"{name}.bundle"))

    def steer(model: object, bundle: lrs.Bundle) -> None:
        with lrs.steer(model, bundle, confidence_threshold=0.5):
            model.generate(torch.tensor([[5]]), max_new_tokens=length // 10)

    return {
        f"problems, {count} rows": "problems problems.jsonl",
        f"grade, {count} rows": "grade problems.jsonl",
        f"grade, {length} letters": "grade long.jsonl",
        f"import, {50 * scale} latents": "import sae.pt",
        f"generate, {length // 10} tokens": f"generate Q --bundle long.bundle --max-tokens {length // 10}",
        f"lrs.steer, {length // 10} tokens": with_model("long", steer),
        f"view, {length // 10} tokens": f"view Q --bundle long.bundle --max-tokens {length // 10}",
        f"lrs.score, {length} tokens": with_model("long", lambda *both: lrs.score(*both, tiny.prompt(length), 1)),
        f"collect, a trace of {length} tokens": "collect --model long --labelled long.jsonl --out long.traces",
        f"collect, {count} problems": f"collect --model narrow --problems problems.jsonl --out traces {graded}",
        f"collect, wide, {4 * scale} problems": f"collect --model wide --problems few.jsonl --out wide.traces {graded}",
        f"train, {count} traces": "train --traces traces --out trained --grader grader.py:odd --latents 32",
        f"tune, {count // 5} problems": "tune --bundle trained --traces traces --grader grader.py:odd",
        f"eval, {count} problems": f"eval --bundle trained --problems others.jsonl --out eval {graded}",
        f"solve, {count} problems": f"solve --bundle trained --problems others.jsonl --out solved {graded}",
        f"solve --compare, {count // 5} problems": (
            f"solve --compare --bundle trained --problems others.jsonl --limit {count // 5} --out compared {graded}"
        ),
        f"battery run, wide, {6 * scale} items": f"battery run --bundle wide.bundle --per-track {scale} --out battery",
        f"battery score, {6 * scale} items": "battery score battery/file_map.jsonl",
        f"diagnose, the rule on {100 * scale} anchors": lambda: fit_rule(100 * scale),
        f"MR-RLVR tasks, {count} solutions": lambda: mr_rlvr.process_rows(read_problems("problems.jsonl")),
    }


def fit_rule(anchors: int) -> None:
    """All of a diagnosis but its generation: a random model never ends its free text."""
    from lrs.metacognition.rule import nested_predictions

    chance, labels = random.Random(0), [True, False] * (anchors // 2)
    nested_predictions([{name: chance.gauss(right) for name in "ab"} for right in labels], labels, "ab")


def measure(name: str, job: Job) -> None:
    started = time.perf_counter()
    if not (child := os.fork()):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with open("log", "w") as log:
            shown = os.fdopen(os.dup(1), "w")
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
            run_command(job.split()) if isinstance(job, str) else job()
        added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024
        figures = {"job": name, "seconds": round(time.perf_counter() - started, 2), "added_mb": added}
        print(json.dumps(figures), file=shown, flush=True)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(f"{name} failed: {Path('log').read_text()[-1500:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    scales = parser.parse_args().scales
    show_machine()
    for arguments in (["-c", "import lrs"], ["-m", "lrs", "--help"]):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        show(job=" ".join(arguments), seconds=round(time.perf_counter() - started, 3))
    for scale in scales:
        os.chdir(folder := tempfile.mkdtemp())
        write_models()
        for name, job in jobs(scale).items():
            measure(name, job)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
