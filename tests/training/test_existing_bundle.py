"""Commands on a bundle that is already made: they grade as it did, and lose nothing of it."""

import json
from dataclasses import replace

import pytest
import torch

import lrs
from lrs.evaluation.arms import Runner
from lrs.jobs.tuning import tune as tuning
from tests import tiny
from tests.synthetic import paper_network
from tests.training.common import SMALL, contents, write_rows


def test_the_users_grader_is_asked_for_and_never_run_from_the_bundle(cli, lab, done, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef grade(text, answer): return 1\n")
    bundle, problems = lrs.load(done), ["--problems", lab.folder / "others.jsonl"]
    for grader in (bundle.training["grader"], f"{tmp_path / 'trap.py'}:grade"):
        lrs.save(replace(bundle, training=bundle.training | {"grader": grader}), done)
        before = contents(done)
        commands = [[name, *problems] for name in ("eval", "tune", "solve", "diagnose")]
        for command in (*commands, ["solve", "--compare", *problems], ["tune", "--traces", f"{done}.traces"]):
            with pytest.raises(SystemExit, match="name it again with --grader"):
                cli(*command, "--bundle", done)
        assert cli("solve", "Why?", "--bundle", done, "--max-tokens", 2, "--attempts", 1)["attempts"] == 1
        assert contents(done) == before and not (tmp_path / "ran").exists()


def test_a_built_in_grader_is_the_default_and_another_gets_a_warning(cli, lab, done, monkeypatch):
    used, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, *rest: used.append(runner.grader.name) or run(runner, *rest))
    flags = ["--bundle", done, "--problems", lab.folder / "others.jsonl", "--max-tokens", 2]
    with pytest.warns(lrs.LRSWarning, match="made with the grader 'has_capitals@"):
        cli("tune", "--bundle", done, "--traces", f"{done}.traces", "--voting", "none", "--grader", "exact")
    used.clear()
    cli("eval", *flags)
    assert set(used) == {"exact"}


def test_a_bundle_that_does_not_know_its_grader_keeps_its_verdict_if_nothing_is_right(cli, lab, done):
    lrs.save(replace(lrs.load(done), training={}), done)
    with pytest.raises(SystemExit, match="name its --grader"):
        cli("tune", "--bundle", done, "--problems", lab.folder / "others.jsonl", "--max-tokens", 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--recipe", "constant"], "recipe was 'default'"),
        (["--latents", 32], "latents was 16"),
        (["--guide-passes", 2], "guide_passes was 1"),
        (["--validation-share", 0.3], "validation_share was"),
        (["--solutions", "worked.jsonl"], "solutions have changed"),
        (["--layers", 1, 2], "layers was"),
        (["--traces", "elsewhere", "--max-tokens", 9], "max_tokens was 40"),
        (["--traces", "elsewhere", "--system", "Hi"], "prompt was"),
    ],
)
def test_fit_refuses_a_bundle_made_in_another_way(cli, lab, fitted, done, monkeypatch, flags, cause):
    monkeypatch.chdir(done.parent)
    write_rows(done.parent / "worked.jsonl", [{"problem": "1+1?", "answer": "2", "solution": "It is 2."}])
    with pytest.raises(SystemExit, match=cause):
        cli("fit", *lab.flags, *SMALL, *flags, "--out", done)
    assert contents(done) == contents(fitted) and not (done.parent / "elsewhere").exists()


def test_train_and_tune_lose_no_bundle_either(cli, lab, fitted, done, tmp_path):
    train = ["train", "--traces", f"{done}.traces", "--grader", lab.grader, "--device", "cpu", "--out", done]
    with pytest.raises(SystemExit, match="latents was 16, and is now 256"):
        cli(*train)
    lrs.save(tiny.bundle(lab.model), tmp_path / "other")
    with pytest.raises(SystemExit, match="holds another bundle"):
        cli("tune", "--bundle", tmp_path / "other", *lab.flags[2:-2], "--out", done)
    cli(*train, *SMALL)
    assert contents(done) == contents(fitted)


def test_tuning_one_kind_of_voting_keeps_the_other(cli, lab, done):
    tune, before = ["tune", "--bundle", done, "--traces", f"{done}.traces", "--grader", lab.grader], lrs.load(done)
    cli(*tune, "--device", "cpu", "--voting", "steer", "--voting-problems", 5)
    both = lrs.load(done).voting
    assert both["score"] == before.voting["score"] and (both["steer"]["problems"], list(before.voting)) == (
        5,
        ["score"],
    )
    cli(*tune, "--device", "cpu", "--voting", "none")
    assert lrs.load(done).voting == both


def test_tuning_on_a_store_uses_the_flags_and_keeps_the_split(cli, lab, done, monkeypatch, tmp_path):
    trials = []
    monkeypatch.setattr(tuning, "best_of", lambda given, voting: trials.extend(given) or given[0].bundle)
    tune = ["tune", "--bundle", done, "--grader", lab.grader, "--traces"]
    cli(*tune, f"{done}.traces")
    cli(*tune, f"{done}.traces", "--model", "copy", "--max-tokens", 7, "--temperature", 0.5, "--seed", 3)
    plain, changed = trials
    assert (plain.runner.session.name, plain.runner.sampling.max_tokens, changed.runner.session.name) == (
        str(lab.path),
        40,
        "copy",
    )
    assert changed.runner.sampling == replace(plain.runner.sampling, max_tokens=7, temperature=0.5, seed=3)
    assert changed.validation == plain.validation

    cli("collect", *lab.flags, "--max-tokens", 2, "--out", tmp_path / "other")
    with pytest.raises(SystemExit, match="not trained on"):
        cli(*tune, tmp_path / "other")


def test_import_trains_on_a_store_that_has_its_own_grader(cli, lab, fitted, traces, tmp_path):
    network, transformer = paper_network(tiny.HIDDEN, 8)
    sae, reward = network.sae, ["--reward", tmp_path / "reward.pt"]
    torch.save({"model_state_dict": transformer.state_dict()}, tmp_path / "reward.pt")
    weights = {"encoder_weight": sae.encoder, "encoder_bias": sae.encoder_bias, "decoder_weight": sae.decoder}
    torch.save(weights | {"b_dec": sae.decoder_bias}, tmp_path / "sae.pt")
    command = ["import", tmp_path / "sae.pt", "--traces", traces]
    with pytest.raises(SystemExit, match="layer 2, not 1"):
        cli(*command, "--layer", 1, "--out", tmp_path / "bundle")
    for name, flags in (("plain", []), ("graded", ["--grader", lab.grader]), ("paper", reward)):
        printed = cli(*command, *flags, "--out", tmp_path / name)
        bundle, expected = lrs.load(tmp_path / name), lrs.load(fitted)
        assert ("auroc_when_steered" in printed["validation"]) == (name == "graded")
        assert bundle.training["grader"] == expected.training["grader"] and "grader.py" not in json.dumps(
            bundle.training
        )
        assert torch.equal(bundle.signature.states, expected.signature.states)
