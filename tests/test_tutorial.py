"""The tutorial's own commands, on a tiny model with a grader that it can satisfy."""

import json
import re
import shlex
from pathlib import Path

import httpx
import pytest

from tests.vllm.harness import serve

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parents[1] / "docs/tutorial.md").read_text(), re.DOTALL)


def test_the_tutorial_goes_from_a_file_to_a_served_bundle(cli, lab, tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.chdir(tmp_path)
    (table,) = (text for kind, text in BLOCKS if kind == "csv")
    commands = [shlex.split(text.replace("$MODEL", str(lab.path))) for kind, text in BLOCKS if kind == "sh"]
    _, show, fit, evaluate, vllm, curl = commands
    Path("problems.csv").write_text(table)
    assert [row["answer"] for row in cli(*show[1:])] == ["23", "12"]

    for ours, theirs in (("problems.jsonl", "problems.csv"), ("others.jsonl", "test.csv")):
        rows = [json.loads(line)["problem"].replace('"', '""') for line in (lab.folder / ours).read_text().splitlines()]
        Path(theirs).write_text("problem,answer\n" + "".join(f'"{row}",7\n' for row in rows))
    tiny = ["--grader", lab.grader, "--max-tokens", 40]
    assert "verdict" in cli(*fit[1:], *tiny, "--latents", 16)["validation"]["steering"]
    assert list(cli(*evaluate[1:], *tiny)["arms"]) == ["base", "steered", "random"]
    assert Path("report/report.html").exists()

    request, (*_, model), flags = json.loads(curl[-1]), vllm[:3], vllm[3:]
    ours = [request | {"messages": [{"role": "user", "content": row}], "temperature": 0} for row in rows[:8]]
    with serve(model, tmp_path, *flags, "--enforce-eager") as url:
        route = curl[1].replace("http://127.0.0.1:8000", url)
        replies = [httpx.post(route, json=body, timeout=60).json() for body in (request, *ours)]
    other, *own = (reply["choices"][0]["latent_steering"] for reply in replies)
    assert other["in_scope"] is False and any(found["steered_tokens"] and 0 < found["score"] < 1 for found in own)
