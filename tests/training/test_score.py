"""The score that is trained on several attempts at each problem, and `lrs rescore`."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lrs
from lrs.core.trace import GRACE_TOKENS, Scorer, Watch
from lrs.tasks.problems import problem_key, read_problems
from tests import tiny
from tests.synthetic import default_network, paper_network
from tests.training.common import contents


@given(st.lists(st.floats(0, 1), min_size=GRACE_TOKENS, max_size=60), st.floats(0, 20))
def test_a_growing_score_equals_the_whole_one_and_leans_to_the_most_telling_token(rewards, focus):
    watch = Watch(scorer := Scorer(0.7, 0.2, -0.1, focus=focus))
    assert list(map(watch.add, rewards))[-1] == pytest.approx(scorer(rewards))
    telling = [0.5] * len(rewards) + rewards[:1]
    plain, focused, alone = (
        abs(s.features(r)[0]) for s, r in ((Scorer(), telling), (scorer, telling), (scorer, rewards[:1]))
    )
    assert plain - 1e-9 <= focused <= alone + 1e-9 and (focus < 1 or alone < 1 or focused > 2 * plain)


@pytest.mark.parametrize("focus", [-1, 21, math.nan])
def test_a_focus_out_of_range_is_refused(focus):
    with pytest.raises(lrs.LRSError, match="focus"):
        Scorer(focus=focus)


@pytest.fixture(scope="module")
def old(lab):
    bundle, network = tiny.gated(lab.model, tiny.bundle(lab.model, layer=0)), default_network(tiny.HIDDEN, 64, 32)
    bundle = replace(bundle, network=replace(network, sae=replace(network.sae, unit_norm=True, input_scale=8.0)))
    lrs.save(bundle.with_settings(reward_threshold=1, step_size=0.2), lab.folder / "to-rescore")
    return lab.folder / "to-rescore"


def test_rescore_ranks_attempts_at_one_problem_and_leaves_steering_as_it_was(cli, lab, old, tmp_path):
    (tmp_path / "grader.py").write_text("def no_digit(text, answer):\n    return not any(c in '01234' for c in text)\n")
    flags = ["--problems", lab.folder / "problems.jsonl", "--grader", f"{tmp_path}/grader.py:no_digit"]
    flags += ["--bundle", old, "--max-tokens", 40, "--score-samples", 16, "--out", tmp_path / "new"]

    printed = cli("rescore", *flags)

    before, after = lrs.load(old), lrs.load(tmp_path / "new")
    assert printed["validation"]["auroc_within_problem_when_steered"] > 0.7
    assert after.scorer.focus and set(after.voting) == {"score", "steer"}
    assert after.seen_problems == {problem_key(p.text) for p in read_problems(lab.folder / "problems.jsonl")}
    for ids in (tiny.prompt(9, seed) for seed in range(5)):
        (text, trace), (same, other) = (
            tiny.solo(lab.model, each, ids, 20, False, scope="all") for each in (before, after)
        )
        assert text == same and trace.reward != other.reward
        assert torch.allclose(*(lrs.score(lab.model, each, ids, 1).gradient for each in (before, after)), atol=1e-6)

    written = contents(tmp_path / "new")
    cli("rescore", *flags)
    assert contents(tmp_path / "new") == written
    with pytest.raises(SystemExit, match="samples was 16"):
        cli("rescore", *flags, "--score-samples", 2)
    with pytest.raises(SystemExit, match="did not make"):
        cli("rescore", *flags, "--out", old)


def test_steering_that_the_old_reward_gated_is_tuned_again(lab, old):
    gated, problems = lrs.load(old).with_settings(reward_threshold=0.4), lab.folder / "problems.jsonl"
    options = {"model": lab.path, "grader": lab.grader, "max_tokens": 40, "score_samples": 2, "voting": "none"}
    assert lrs.rescore(gated, problems, **options).steering["candidates"] > 1


def test_a_score_that_is_its_steering_too_is_refused(lab, old):
    paper = replace(lrs.load(old), network=paper_network(tiny.HIDDEN)[0])
    with pytest.raises(lrs.LRSError, match="paper's reward model"):
        lrs.rescore(paper, lab.folder / "problems.jsonl")


def test_fit_does_not_write_over_a_bundle_whose_score_was_trained_in_another_way(cli, lab, done):
    bundle = lrs.load(done)
    lrs.save(replace(bundle, training={k: v for k, v in bundle.training.items() if k != "score_samples"}), done)
    with pytest.raises(SystemExit, match="score_samples was 'not set'"):
        cli("fit", *lab.flags, "--latents", 16, "--out", done)
