import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither worker is left to finish one alone."""
    first = ("tests/vllm/test_offline", "tests/vllm/test_server", "tests/vllm", "tests/rl", "tests/training", "")
    items.sort(key=lambda item: next(rank for rank, start in enumerate(first) if item.nodeid.startswith(start)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data():
    """Public data sets, which are not part of the project."""
    folder = Path(os.environ.get("LRS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set LRS_DATA to the folder of public data sets")
    return folder


@pytest.fixture
def cli(capfd):
    """Run a command in this process, and return its JSON."""
    from lrs.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        main([*map(str, arguments), "--json"])
        return json.loads(capfd.readouterr().out)

    return run


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A tiny model on disk, problems, and a grader under which about half of its answers are right."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("lab")
    model = tiny.saved_model(folder / "model")
    tokenizer = tiny.tokenizer()
    rows = [{"problem": tokenizer.decode(tiny.prompt(6, seed)) + "z", "answer": "7"} for seed in range(120)]
    for name, part in (("problems", rows[:80]), ("others", rows[80:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    (folder / "grader.py").write_text("def has_capitals(text, answer):\n    return sum(map(str.isupper, text)) > 2\n")
    # Make answers end: the stop token takes over the logits of every ninth other token.
    head = model.lm_head.weight.data
    head[tiny.EOS] = head[2::9].sum(0) * 0.6
    model.save_pretrained(folder / "model")
    grader = f"{folder / 'grader.py'}:has_capitals"
    common = ["--problems", folder / "problems.jsonl", "--grader", grader, "--max-tokens", 40, "--device", "cpu"]
    return SimpleNamespace(
        folder=folder,
        model=model,
        path=folder / "model",
        grader=grader,
        flags=["--model", folder / "model", *common, "--shard-size", 20],
    )
