import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

import lrs
from lrs.core.reference import reference_step
from lrs.engines.options import EngineOptions
from lrs.engines.protocol import Sampling
from lrs.engines.session import Session
from lrs.evaluation.arms import Runner, scrambled
from lrs.evaluation.check import check_step
from lrs.jobs.tuning.halving import choose_settings
from lrs.tasks.grading import Grader
from lrs.tasks.problems import problem_key, read_problems
from tests import tiny


@pytest.fixture
def bundle(lab):
    return tiny.bundle(lab.model)


@pytest.fixture
def evaluate(cli, lab, bundle, tmp_path):
    seen = {problem_key(problem.text.upper()) for problem in read_problems(lab.folder / "problems.jsonl")[:10]}
    lrs.save(replace(bundle, seen_problems=frozenset(seen)), tmp_path / "bundle")
    return lambda *flags: cli("eval", "--bundle", tmp_path / "bundle", *lab.flags[2:-2], *flags)


def test_step_size_zero_gains_exactly_nothing_greedy_or_sampled(evaluate):
    for sampling in ([], ["--temperature", 0.8, "--samples", 3]):
        result = evaluate("--step-size", 0, *sampling)
        assert 0 < result["arms"]["base"]["accuracy"] < 1
        for name in ("steered", "random"):
            arm = result["arms"][name]
            assert (arm["gain"], arm["p"], arm["fixed"], arm["broken"]) == (0, 1, 0, 0) and arm["steered_share"] > 0


def test_accuracy_is_that_of_solo_runs_on_unseen_problems(evaluate, lab, bundle):
    result, tokenizer, grader = evaluate(), tiny.tokenizer(), Grader(lab.grader)
    assert (result["n"], result["left_out"]["seen"]) == (70, 10)
    prompts = [
        bundle.prompt.chat(p.text).token_ids(tokenizer) for p in read_problems(lab.folder / "problems.jsonl")[10:]
    ]
    for name, mode in (("base", "off"), ("steered", "steer")):
        runs = [tiny.solo(lab.model, bundle, ids, 40, mode=mode)[0] for ids in prompts]
        grades = [grader(tokenizer.decode(ids, skip_special_tokens=True), "", ids[-1] != tiny.EOS) for ids in runs]
        assert result["arms"][name]["accuracy"] == pytest.approx(sum(grade.correct for grade in grades) / 70)
        assert result["arms"][name]["truncated"] == sum(grade.outcome == "truncated" for grade in grades)


def test_random_arm_has_the_same_reward_and_size_in_another_direction(bundle):
    states = torch.randn(20, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))
    (reward, ours), (same, other) = (reference_step(b.network, states, 0.3, 2) for b in (bundle, scrambled(bundle, 0)))
    assert torch.equal(reward, same) and torch.allclose(ours.norm(dim=1), other.norm(dim=1))
    assert torch.cosine_similarity(ours, other).abs().mean() < 0.25


def test_further_arms_a_report_and_a_rerun_that_generates_nothing(evaluate, tmp_path, monkeypatch):
    (tmp_path / "examples.csv").write_text("problem,answer,solution\n1+1?,2,It is 2.\n")
    arms = ["--arms", "steered", "ungated", "cot", "few-shot", f"<b>={tmp_path / 'bundle'}"]
    flags = [*arms, "--examples", tmp_path / "examples.csv", "--limit", 12, "--out", tmp_path / "out"]
    result = evaluate(*flags)
    assert (
        result["n"] == 12
        and result["arms"]["ungated"]["steered_share"] == 1 > result["arms"]["steered"]["steered_share"]
    )
    assert result["arms"]["<b>"]["steered_lead"]["gain"] == 0
    assert json.loads((tmp_path / "out/report.json").read_text()) == result
    assert "b" not in tags((tmp_path / "out/report.html").read_text())
    monkeypatch.delattr(Session, "engine")
    assert evaluate(*flags) == result


@pytest.mark.parametrize(
    ("prefers_base", "verdict", "mode"),
    [(True, "harmful", "score"), (False, "gain shown", "steer"), (None, "no gain shown", "score")],
)
def test_tuning_gives_a_verdict_and_steers_only_where_a_gain_is_shown(lab, bundle, prefers_base, verdict, mode):
    """The grader is rigged to like, or dislike, exactly the unsteered text."""
    problems, options, sampling = (
        read_problems(lab.folder / "problems.jsonl"),
        EngineOptions(device="cpu"),
        Sampling(200),
    )
    base = options.open(str(lab.path)).generate([bundle.prompt.chat(p.text) for p in problems], sampling)
    problems = [replace(problem, answer=group[0].text) for problem, group in zip(problems, base, strict=True)]
    grader = Grader(lambda text, answer: (text == answer) == prefers_base)

    tuned = choose_settings(bundle, Runner(Session(lab.path, device="cpu"), sampling, grader), problems)

    assert (tuned.steering["verdict"], tuned.settings.mode) == (verdict, mode)
    assert len(tuned.seen_problems) == tuned.steering["problems"] == 80


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append(name)
    parser.feed(page)
    return found


def test_view_marks_each_steered_token_and_keeps_text_as_text(lab, bundle):
    prompt, tokenizer = '<script>alert("x")</script>', tiny.tokenizer()
    page = lrs.view(lab.model, tokenizer, bundle, prompt, max_tokens=60)
    _, trace = tiny.solo(lab.model, bundle, bundle.prompt.chat(prompt).token_ids(tokenizer), 60)
    assert page.html().count('class="steered"') == sum(trace.steered) > 0
    assert tags(page.html()).count("script") == 1 and "table" in tags(page.html())
    assert tags(page._repr_html_()) == ["iframe"]


def test_the_view_command_writes_that_page_with_the_settings_given(cli, lab, bundle, tmp_path):
    lrs.save(bundle, tmp_path / "bundle")
    flags = ["--bundle", tmp_path / "bundle", "--max-tokens", 9, "--reward-threshold", 1, "--device", "cpu"]
    printed = cli("view", "Why?", *flags, "--out", tmp_path / "page.html")
    _, trace = tiny.solo(
        lab.model, bundle, bundle.prompt.chat("Why?").token_ids(tiny.tokenizer()), 9, reward_threshold=1
    )
    assert printed == {"page": str(tmp_path / "page.html")}
    assert (tmp_path / "page.html").read_text().count('class="steered"') == len(trace.steered) > 0


@pytest.mark.parametrize(("most_active", "least_gradient"), [(None, 0.0), (4, 1e3)])
def test_check_fails_when_the_step_is_wrong(bundle, most_active, least_gradient, monkeypatch):
    sae = replace(bundle.network.sae, most_active=most_active)
    bundle = replace(bundle, network=replace(bundle.network, sae=sae, least_gradient=least_gradient))
    assert check_step(bundle, torch.device("cpu"))["passed"]
    decoded = type(bundle.network).decoded
    monkeypatch.setattr(type(bundle.network), "decoded", lambda *arguments: decoded(*arguments) * 1.001)
    assert not check_step(bundle, torch.device("cpu"))["passed"]
