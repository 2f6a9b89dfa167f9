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
    ours = request | {"messages": [{"role": "user", "content": rows[0]}]}
    with serve(model, tmp_path, *flags, "--enforce-eager") as url:
        route = curl[1].replace("http://127.0.0.1:8000", url)
        other, own = (httpx.post(route, json=body, timeout=60).json()["choices"][0] for body in (request, ours))
    assert other["latent_steering"]["in_scope"] is False
    assert own["latent_steering"]["steered_tokens"] > 0 and 0 < own["latent_steering"]["score"] < 1
