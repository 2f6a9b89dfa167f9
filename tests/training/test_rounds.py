import json
import shutil
from dataclasses import replace

import pytest
import torch

import lrs
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.teacher import Teacher
from lrs.engines.protocol import Completion, Recording, Sampling
from lrs.errors import LRSError
from lrs.jobs import rounds as job
from lrs.tasks.problems import Problem, read_problems
from lrs.training.rounds.groups import compared
from lrs.training.rounds.run import STEERING
from tests import tiny
from tests.training.common import contents

BUDGET = 60_000
FLAGS = {"recipe": "rounds", "latents": 64, "max_tokens": 24, "voting": "none", "sample_size": 0, "device": "cpu"}


def has_digit(text, answer):
    return any(map(str.isdigit, text))


def fit(lab, out, **changes):
    rounds = {"token_budget": BUDGET, "rollout_temperature": 1.0, "learning_rate": 2e-3}
    options = FLAGS | rounds | {"grader": has_digit} | changes
    return lrs.fit(lab.path, lab.folder / "problems.jsonl", out=out, **options)


def answers(lab, bundle, **sampling):
    """Steered answers to problems that training never saw."""
    chats = [bundle.prompt.chat(problem.text) for problem in read_problems(lab.folder / "others.jsonl")]
    engine = HFEngine(lab.model, tiny.tokenizer(), bundle, recording=Recording(bundle.layer))
    return [made for own in engine.generate(chats, Sampling(24, **sampling), STEERING) for made in own]


def accuracy(lab, bundle):
    made = answers(lab, bundle, temperature=1.0, samples=8)
    return sum(has_digit(one.text, "") and not one.truncated for one in made) / len(made)


@pytest.fixture(scope="module")
def learned(lab):
    fit(lab, lab.folder / "rounds")
    return lab.folder / "rounds"


@pytest.fixture
def quick(monkeypatch):
    """No scope gate and no tuning, which come after the network is final."""
    monkeypatch.setattr(job, "best_of", lambda trials, voting: trials[0].bundle)


def test_rounds_learn_from_labels_what_the_warm_start_does_not(lab, learned, tmp_path, quick):
    bundle, warm = lrs.load(learned), fit(lab, tmp_path / "warm", token_budget=0)

    assert accuracy(lab, bundle) > accuracy(lab, warm) + 0.15
    assert bundle.scope_gate and bundle.steering["problems"] < 40
    *_, before, last = json.loads((learned.with_suffix(".traces") / "curve.json").read_text())
    assert before["tokens"] < BUDGET <= last["tokens"] and last["round"] == bundle.training["rounds"]


def test_steering_is_the_scores_own_gradient_along_a_sparse_saes_decoder(lab, learned):
    network = (bundle := lrs.load(learned)).network
    states = torch.cat([made.states for made in answers(lab, bundle)])
    codes, distance = network.sae.encode(states)
    features, tape = network.reward.forward(codes.requires_grad_())
    (gradient,) = torch.autograd.grad(network.reward.logit(features).sum(), codes)
    shift = gradient / (gradient.norm(dim=1, keepdim=True) + network.gradient_floor)

    assert (codes > 0).sum(1).max() <= 32 and codes.min() == 0 and shift.norm(dim=1).mean() > 0.05
    expected = distance * shift @ network.sae.decoder
    torch.testing.assert_close(network.correction(codes, distance, tape, [1.0]), expected, atol=1e-4, rtol=1e-4)


def test_a_killed_run_goes_on_from_its_last_round_to_the_same_network(lab, tmp_path, monkeypatch, quick):
    whole, shown = fit(lab, tmp_path / "whole", token_budget=4000), []

    def die_once(point):
        shown.append(point["round"])
        if len(shown) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(job, "_show", die_once)
    with pytest.raises(KeyboardInterrupt):
        fit(lab, tmp_path / "killed", token_budget=4000)
    monkeypatch.setattr(job, "WarmStart", None)
    resumed = fit(lab, tmp_path / "killed", token_budget=4000)

    assert shown == list(range(1, whole.training["rounds"] + 1)) and len(shown) > 2
    assert resumed.network.digest() == whole.network.digest()


def test_a_run_goes_on_from_a_bundle_and_can_gate_its_tokens(lab, learned, tmp_path, quick):
    start = lrs.load(learned)
    bundle = fit(lab, tmp_path / "more", start=learned, token_budget=1, steered_share=0.5)

    assert bundle.network.digest() != start.network.digest()
    torch.testing.assert_close(bundle.network.sae.encoder, start.network.sae.encoder, atol=0.01, rtol=0)
    steered = [fired for made in answers(lab, bundle) for fired in made.steering["steered"]]
    assert 0.2 < sum(steered) / len(steered) < 0.8


def test_a_finished_bundle_is_not_lost_to_another_budget(lab, learned, tmp_path):
    before = contents(done := shutil.copytree(learned, tmp_path / "done"))
    with pytest.raises(LRSError, match="token_budget was"):
        fit(lab, done, token_budget=5)
    assert contents(done) == before


def test_the_command_takes_the_rounds_flags_and_only_fit_runs_them(cli, lab, traces, tmp_path, capfd, quick):
    flags = ["--recipe", "rounds", "--latents", 16]
    cli("fit", *lab.flags, *flags, "--token-budget", 1, "--rollout-tokens", 5, "--out", tmp_path / "bundle")

    (point,) = json.loads((tmp_path / "bundle.traces" / "curve.json").read_text())
    assert 1 < point["length"] <= 5
    with pytest.raises(SystemExit) as stop:
        cli("train", "--traces", traces, *flags, "--out", tmp_path / "other")
    assert "use lrs fit" in f"{stop.value} {capfd.readouterr().err}"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"recipe": "default"}, "is for `recipe` rounds"),
        ({"solutions": [{"problem": "a", "solution": "b"}]}, "takes no `solutions`"),
        ({"engine": "vllm"}, "on Transformers"),
        ({"layers": [1, 2]}, "one layer"),
        ({"rollouts": 1}, "at least 2"),
        ({"start": "smollm2-360m"}, "must be a bundle that `recipe` rounds made"),
    ],
)
def test_what_rounds_cannot_do_is_refused(lab, tmp_path, changes, cause):
    with pytest.raises(LRSError, match=cause):
        fit(lab, tmp_path / "bundle", **changes)


def test_going_on_never_holds_out_what_the_start_trained_on(lab, learned, tmp_path):
    with pytest.raises(LRSError, match="validation_share"):
        fit(lab, tmp_path / "bundle", start=learned, validation_share=0.5)
    problems = [
        Problem(f"{'a' * n} had {count} cats and then she got one more", "1") for n in range(40) for count in (2, 3)
    ]
    training, held_out = job.split(problems, 0.3)

    assert not {p.text.split()[0] for p in training} & {p.text.split()[0] for p in held_out}
    assert job.split(problems[:19:-1], 0.3)[1] == [p for p in problems[:19:-1] if p in held_out]


def test_advantages_favour_right_then_short_and_count_repeats():
    def made(*ids):
        return Completion("", False, len(ids), [9], list(ids), states=torch.zeros(len(ids) - 1, 2))

    samples = [made(2, 1), made(2, 3, 4, 1), made(5, 1), made(6, 1), made(6, 1), made(7, 1)]
    short, long, wrong, twice = (a.advantage for a in compared(samples, [1.0, 1.0, 0.0, 0.0, 0.0, None]).attempts)

    assert short > long > 0 > wrong and twice == pytest.approx(2 * wrong)
    assert short + long + wrong + twice == pytest.approx(0)
    assert compared(samples, [1.0] * 6) is None and compared(samples, [0.0] * 5 + [None]) is None


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text"])
def test_updates_see_the_probabilities_that_were_sampled_from(architecture):
    """From the recorded states, without the lower layers where the model allows it."""
    model = tiny.model(architecture)
    bundle, prompts = tiny.bundle(model), [tiny.prompt(length, length) for length in (4, 9)]
    network, engine = bundle.network, HFEngine(model, tiny.tokenizer(), bundle, recording=Recording(bundle.layer))
    sampled = engine.complete(prompts, Sampling(8, 1.0, samples=3), replace(STEERING, step_size=0.5))
    made = [sampled[1][0], sampled[0][2], sampled[1][1]]

    def correction(hidden):
        codes, distance = network.sae.encode(hidden)
        return network.correction(codes, distance, network.reward.forward(codes)[1], [0.5])

    teacher, states = Teacher(model, bundle.layer, prompts), torch.cat([one.states for one in made])
    expected = torch.tensor([confidence for one in made for confidence in one.confidence[1:]])
    for given in (states, None):
        logits = teacher.logits([1, 0, 1], [one.token_ids for one in made], correction, given)
        torch.testing.assert_close(logits.softmax(-1).amax(-1), expected, atol=1e-4, rtol=0)
