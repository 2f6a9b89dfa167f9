"""The commands on a real thinking model, which is a download of 6 GB."""

import gc
import json

import pytest

from lrs.training.store import TraceStore

MODEL = "HuggingFaceTB/SmolLM3-3B"
SUMS = [(2, 3), (1, 4), (3, 3), (5, 5), (1, 1), (2, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [True, False])
def test_collect_train_and_generate(cli, tmp_path, thinking):
    def run(*arguments):
        gc.collect()  # two copies of the model may not fit in memory
        return cli(*arguments)

    # Training needs both labels, so every other gold answer is false.
    rows = [
        {"problem": f"{a}+{b}?", "answer": str(a + b + index % 2), "solution": f"<think>\nAdd.\n</think>\n{a + b}"}
        for index, (a, b) in enumerate(SUMS)
    ]
    (problems := tmp_path / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    style = ["--thinking" if thinking else "--no-thinking", "--system", "Think in <think> tags, in one short sentence."]
    limit = ["--max-tokens", 100 if thinking else 12]
    instruction = ["--instruction", "Reply with the number alone."]
    run("collect", "--model", MODEL, "--problems", problems, *style, *instruction, *limit, "--out", tmp_path / "traces")

    traces = list(TraceStore(tmp_path / "traces").traces())
    for trace in traces:
        assert trace.response.startswith("<think>") == thinking
        assert trace.outcome == "truncated" or trace.response.count("</think>") == thinking
    assert {"correct", "wrong"} <= {trace.outcome for trace in traces}

    bundle = tmp_path / "bundle"
    guide = ["--guide-passes", 0] if thinking else ["--solutions", problems]  # a guide has every answer written again
    run("train", "--traces", tmp_path / "traces", *guide, "--validation-share", 0.4, "--out", bundle)
    answer = run("generate", "3+4?", "--bundle", bundle, "--mode", "steer", "--scope", "all", "--max-tokens", 8)
    assert answer["text"].startswith("<think>") == thinking and answer["steered_tokens"] > 0
