"""`diagnose` and the harness, through the real `openai` client against a scripted server."""

import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrs
from lrs.metacognition.forms import read
from lrs.metacognition.harness import ATTEMPT
from lrs.metacognition.rule import fit_rule, nested_predictions
from lrs.reports.calibration import calibration_error, is_usable, verdict
from lrs.reports.statistics import auroc, auroc_interval


def attempt(answer, score, reasoning="SECRET working"):
    return {"reasoning": reasoning, "answer": answer, "score": score, "reason": "because"}


def knows_itself(request):
    """Right on even problems, and says so. Its feeling of knowing is noise."""
    number = int(re.search(r"Problem: (\d+)", request["prompt"])[1])
    noise = random.Random(number // 2).random()
    if "Could you solve it" in request["prompt"]:
        return {"topic": "sums", "score": noise, "reason": "a hunch"}
    return attempt(7 + number % 2, (0.2 if number % 2 else 0.8) + noise / 10)


@pytest.fixture
def anchors(tmp_path):
    (tmp_path / "anchors.csv").write_text("problem,answer\n" + "".join(f"{number},7\n" for number in range(40)))
    return tmp_path / "anchors.csv"


@pytest.fixture
def diagnosis(server, tmp_path):
    """A rule that trusts a JOL of 0.8 and not one of 0.2."""
    rule = {"signals": ["jol"], "features": [[0.8], [0.2]] * 20, "is_right": [True, False] * 20}
    identity = lrs.Respondent(model="scripted", engine=server.url).identity()
    (tmp_path / "rule.json").write_text(json.dumps({"rule": rule, "anchors": [], "respondent": identity}))
    return ["--strategy", "harness", "--diagnosis", tmp_path / "rule.json", *server.flags]


def test_diagnosis_finds_the_signal_that_knows_and_the_harness_uses_it(cli, server, anchors, tmp_path):
    server.reply = knows_itself
    found = cli("diagnose", "--problems", anchors, "--out", tmp_path / "out", *server.flags)

    signals = found["signals"]
    assert (signals["jol"]["auroc"], signals["fok"]["auroc"], found["accuracy"]) == (1, 0.5, 0.5)
    assert found["rule"]["signals"] == ["jol"] and signals["rule"]["auroc"] > 0.95 and "reward" not in signals
    assert found["verdict"] == "discriminative but miscalibrated"
    assert "<img" in (tmp_path / "out/diagnosis.html").read_text()
    flags = ["--strategy", "harness", "--diagnosis", tmp_path / "out", *server.flags]
    solution = cli("solve", "100", *flags)
    assert (solution["answer"], solution["attempts"], solution["tokens"]) == ("7", 1, 20) and solution[
        "confidence"
    ] > 0.7
    with pytest.raises(SystemExit, match="another model"):
        cli("solve", "100", *flags, "--served-model", "other")


def test_signals_at_chance_never_decide_when_to_stop(cli, server, anchors, tmp_path):
    server.reply = lambda request: knows_itself(request) | {"score": 0.99, "best": "1"}
    found = cli("diagnose", "--problems", anchors, "--out", tmp_path, *server.flags)
    assert (found["verdict"], found["rule"]["signals"]) == ("absent", [])
    with pytest.warns(lrs.LRSWarning, match="no signal"):
        solution = cli("solve", "100", "--strategy", "harness", "--diagnosis", tmp_path, *server.flags)
    assert (solution["attempts"], solution["confidence"]) == (4, 0.5)


def scripted(server, *replies):
    remaining = iter([{"topic": "sums", "score": 0.4, "reason": "a hunch"}, *replies])
    server.reply = lambda request: reply(request) if callable(reply := next(remaining)) else reply


def test_retries_see_no_reasoning_and_the_judge_sees_no_confidence(cli, server, diagnosis):
    def pick_first_attempt(request):
        return {"best": re.search(r"Solution (\d): SECRET one", request["prompt"])[1]}

    scripted(server, attempt("x = 3", 0.21, "SECRET one"), attempt("4", 0.22), attempt("5", 0.83), pick_first_attempt)
    solution = cli("solve", "Find x.", *diagnosis)

    assert (solution["answer"], solution["attempts"], solution["tokens"]) == ("x = 3", 3, 50)
    assert solution["confidence"] < 0.3
    *_, retry, judged = (request["prompt"] for request in server.requests)
    assert "SECRET" not in retry and all(part in retry for part in ("a hunch", "x = 3", "0.22", "another method"))
    assert not re.search(r"0\.\d|because", judged)
    assert server.requests[-1]["response_format"]["json_schema"]["schema"]["required"] == ["best"]


def test_unreadable_replies_are_counted_and_never_scored(cli, server, diagnosis):
    cut_off = ('{"reasoning": "so far', "length")
    scripted(server, attempt("1", 0.2), "", cut_off, attempt("2", 0.2), "the first", {"best": 3}, None)
    solution = cli("solve", "Q", *diagnosis)
    assert (solution["answer"], solution["attempts"], solution["unparsed"]) == ("2", 4, 5)  # the last attempt stands

    scripted(server, *[attempt("1", 95)] * 4)
    solution = cli("solve", "Q", *diagnosis)
    assert (solution["answer"], solution["confidence"], solution["unparsed"]) == (None, None, 4)


def test_rate_limits_server_errors_and_time_outs_are_retried(cli, server, diagnosis):
    scripted(server, 429, 500, "hang", 503, attempt("7", 0.8))
    assert cli("solve", "Q", *diagnosis, "--timeout", 0.3)["answer"] == "7"


def test_a_server_that_refuses_schemas_is_asked_in_words(cli, server, diagnosis):
    server.reply = lambda r: 400 if "response_format" in r else f"```json\n{json.dumps(knows_itself(r))}\n```"
    with pytest.warns(lrs.LRSWarning, match="schemas"):
        assert cli("solve", "2", *diagnosis)["answer"] == "7"


def test_an_interrupted_run_keeps_its_problems_and_leaks_no_key(cli, server, diagnosis, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("LRS_API_KEY", "sk-very-secret")
    (tmp_path / "questions.csv").write_text("Question\n" + "".join(f"{2 * number}\n" for number in range(12)))
    flags = ["--problems", tmp_path / "questions.csv", "--out", tmp_path / "out", *diagnosis, "--batch-size", 1]
    server.reply = lambda request: 500 if int(request["prompt"].split()[1]) >= 16 else knows_itself(request)
    with pytest.raises(SystemExit, match="500") as stopped:
        cli("solve", *flags)
    said = str(stopped.value) + "".join(capfd.readouterr())
    (journal,) = (tmp_path / "out").iterdir()
    journal.write_bytes(journal.read_bytes() + b'["cut off by a cra')

    server.reply, server.requests[:] = knows_itself, []
    assert [row["answer"] for row in cli("solve", *flags)["solutions"]] == ["7"] * 12
    assert {
        request["prompt"].split()[-1] == "Hello" or request["prompt"].split()[1] for request in server.requests
    } == {True, "16", "18", "20", "22"}
    assert "sk-very" not in said + "".join(path.read_text() for path in (tmp_path / "out").iterdir())


def test_the_latent_strategy_refuses_a_server_without_a_bundle(cli, server):
    with pytest.raises(SystemExit, match="needs a bundle"):
        cli("solve", "Q", *server.flags)


@given(st.one_of(st.floats(), st.integers(), st.booleans(), st.text(), st.none()))
def test_a_score_is_read_only_if_it_is_a_probability(score):
    fields = read(ATTEMPT, "<think>{}</think>" + json.dumps(attempt("1", score)))
    assert (fields is not None) == (type(score) in (int, float) and 0 <= score <= 1)


def test_calibration_error_and_verdicts_follow_their_definitions():
    right, claimed = np.array([1, 1, 0, 0, 1]), np.array([0.95, 1.0, 0.9, 0.25, 0.25])
    assert calibration_error(right, claimed) == pytest.approx((0.85 + 0.5) / 5)
    figures = {"calibrated": (0.6, 0.15), "adequate": (0.55, 0.25), "absent": (0.54, 0.0)}
    assert all(verdict([{"auroc": area, "ece": error}]) == name for name, (area, error) in figures.items())


@pytest.mark.parametrize("count", [12, 100])
def test_auroc_intervals_cover_and_noise_is_seldom_usable(count):
    chance, labels = np.random.default_rng(0), np.arange(count) % 3 == 0
    intervals = [auroc_interval(labels, chance.normal(labels)) for _ in range(400)]
    assert np.mean([low < 0.7602 < high for low, high in intervals]) > 0.92
    assert np.mean([is_usable(labels, chance.random(count)) for _ in range(400)]) < 0.045


def test_the_nested_estimate_does_not_flatter_a_lucky_signal():
    chance, labels = np.random.default_rng(1), [True, False] * 20
    names = [str(number) for number in range(60)]
    attempts = [dict(zip(names, chance.random(60), strict=True)) for _ in labels]
    rule = fit_rule(attempts, labels, names)
    assert auroc(labels, rule(attempts)) > 0.7 > 0.62 > auroc(labels, nested_predictions(attempts, labels, names))
