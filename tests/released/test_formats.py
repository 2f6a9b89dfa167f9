"""Each numbered folder holds a bundle and a store as a release wrote them. Never rewrite one."""

import shutil
from pathlib import Path

import pytest
import torch

import lrs
from lrs.core.reference import reference_step
from lrs.core.trace import Scorer
from lrs.training.store import StoredTrace, TraceStore
from lrs.voting.live import stored_policy
from tests import tiny

FIRST, SECOND = (Path(__file__).parent / version for version in "12")


def test_a_version_1_bundle_opens_whole_and_steers_as_it_did():
    bundle = lrs.load(FIRST / "bundle")
    assert (bundle.model.architecture, bundle.layer, bundle.prompt.system) == ("llama", 1, "Be brief.")
    assert (bundle.scorer, bundle.seen_problems) == (Scorer(0.8, 0.3, 0.1), {-5, 2**62})
    assert (bundle.training, bundle.validation) == ({"recipe": "default"}, {"auroc": 0.75})
    assert stored_policy(lrs.Respondent(bundle)).stop_below == pytest.approx(0.391, abs=1e-3)
    state, settings = torch.linspace(-1, 1, 64)[None], bundle.settings
    reward, correction = reference_step(bundle.network, state, settings.step_size, settings.steps)
    assert [*reward, *correction[0, :3]] == pytest.approx([0.3660, -1.0714, -0.6149, -0.2706], abs=1e-4)


def test_a_version_1_bundle_scores_but_steers_only_if_all_is_declared_in_scope(caplog, tmp_path):
    model, prompt, copy = tiny.model(), tiny.prompt(7), shutil.copytree(FIRST / "bundle", tmp_path / "bundle")
    stock, _ = tiny.solo(model, copy, prompt, 12, mode="off")
    tokens, trace = tiny.solo(model, copy, prompt, 12)
    assert (tokens, trace.mode, len(trace.reward)) == (stock, "score", len(stock) - 1)
    assert caplog.text.count("will not steer") == 1
    tokens, trace = tiny.solo(model, copy, prompt, 12, scope="all")
    assert tokens != stock and any(trace.steered)
    with pytest.raises(lrs.LRSError, match=r'lrs tune .* scope="all"'):
        tiny.solo(model, copy, prompt, 12, mode="steer")


def test_a_version_2_bundle_opens_with_its_gate_and_signature():
    bundle = lrs.load(SECOND / "bundle")
    assert (bundle.settings_for({}).mode, bundle.settings.scope, bundle.training["grader"]) == (
        "steer",
        "auto",
        "exact",
    )
    assert bundle.validation == {"scope": {"problems_kept_out": 0.25, "others_let_in": 0.125}}
    assert (bundle.network.digest()[:12], bundle.scope_gate.digest()[:12]) == ("5ed4d09cc881", "a76be845cda5")
    assert bundle.scope_gate.admits(torch.stack([bundle.scope_gate.weight * side for side in (9, -9)])).tolist() == [
        1,
        0,
    ]
    assert (bundle.signature.ids.sum(), bundle.signature.states.float().sum()) == pytest.approx(
        (3079, 360.254), abs=0.01
    )
    assert torch.equal(TraceStore(SECOND / "traces").signature().ids, bundle.signature.ids)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_released_store_opens_whole(release):
    store = TraceStore(release / "traces")
    shard = store.read(0)
    assert (store.layer, store.missing(), store.model.hidden_size) == (2, [], 64)
    assert shard.traces == [
        StoredTrace("One?", "", "It is 1. Yes.", "correct", 1.0, 14, 13),
        StoredTrace("Two?", "", "Three", "wrong", 0.0, 6, 5),
    ]
    assert shard.states.float().sum() == pytest.approx(-20.212, abs=1e-3)
    assert shard.sentences.tolist() == [0] * 8 + [1] * 5 + [0] * 5
