"""Pushing features and vectors, against a plain PyTorch hook."""

import json

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import lrs
from lrs.cli.main import main
from lrs.core.pushes import read_pushes
from lrs.engines.hf.engine import HFEngine
from lrs.engines.protocol import Sampling
from lrs.training.corpus import Corpus, choose_validation
from lrs.training.store import TraceStore
from tests import tiny

VECTOR = torch.randn(tiny.HIDDEN, generator=torch.Generator().manual_seed(1))
ALONE = {"step_size": 0, "reward_threshold": 1}
PROMPT, TOKENS = tiny.prompt(7), 24


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setenv("LRS_BACKEND", request.param)


def write_gguf(path, vectors):
    """As repeng and EasySteer write it."""
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for layer, vector in vectors.items():
        writer.add_tensor(f"direction.{layer}", np.asarray(vector))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def test_pushed_features_equal_a_hook_alone_and_on_top_of_the_step(lab, backend):
    bundle, pushes = tiny.with_feature_ids(tiny.bundle(lab.model)), {117: 0.6, 102: -0.3}
    stock = tiny.hooked(lab.model, bundle.layer, lambda state: 0, PROMPT, TOKENS)
    alone = tiny.solo(lab.model, bundle, PROMPT, TOKENS, False, features=pushes, **ALONE)[0]
    both = tiny.solo(lab.model, bundle, PROMPT, TOKENS, False, features=pushes, reward_threshold=1)[0]
    assert alone == tiny.hooked(lab.model, bundle.layer, tiny.pushing(bundle, pushes), PROMPT, TOKENS) != stock
    assert both == tiny.hooked(lab.model, bundle.layer, tiny.pushing(bundle, pushes, True), PROMPT, TOKENS) != alone


def test_pushes_obey_the_scope_and_the_token_gate_in_the_engines_batches(lab):
    bundle = tiny.gated(lab.model, tiny.bundle(lab.model))
    settings, prompts = bundle.settings_for({"features": "3:0.8"}), [tiny.prompt(5 + n, n) for n in range(8)]
    groups = HFEngine(lab.model, tiny.tokenizer(), bundle).complete(prompts, Sampling(TOKENS), settings)
    for ids, (answer,) in zip(prompts, groups, strict=True):
        tokens, trace = tiny.solo(lab.model, bundle, ids, TOKENS, features={3: 0.8})
        assert (answer.token_ids, answer.steering["steered"]) == (tokens, trace.steered)
        assert trace.in_scope or tokens == tiny.solo(lab.model, bundle, ids, TOKENS, mode="off")[0]
    assert {answer.in_scope for (answer,) in groups} == {True, False}
    never = {"reward_threshold": 0, "confidence_threshold": 0, "scope": "all"}
    assert not any(tiny.solo(lab.model, bundle, PROMPT, TOKENS, features={3: 0.8}, **never)[1].steered)


def test_a_bundle_that_only_scores_pushes_without_its_own_step(lab):
    bundle = tiny.bundle(lab.model).with_settings(mode="score")
    assert (found := bundle.settings_for({"features": {3: 1}})).mode == "steer" and found.step_size == 0
    with pytest.raises(lrs.LRSError, match="no scope gate"):
        bundle.settings_for({"features": {3: 1}, "scope": "auto"})


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({24: 1}, "no feature 24"),
        ({-1: 1}, "no feature -1"),
        ({3: 1e9}, "feature 3 has strength"),
        ("3:nan", "feature 3 has strength nan"),
        ("3:1,3:2", "each feature once"),
        *((bad, "as in 17:2") for bad in ("3", "a:1", {3: True}, {3.5: 1}, [3], 3, None, "{3: 1}")),
    ],
)
def test_bad_pushes_are_refused_by_name(lab, features, cause):
    with pytest.raises(lrs.LRSError, match=cause), lrs.steer(lab.model, tiny.bundle(lab.model), features=features):
        pass


@given(st.dictionaries(st.integers(0, 10**6), st.floats(-100, 100), max_size=5))
def test_every_spelling_gives_the_same_pushes(pushes):
    pairs = [f"{feature}: {strength}" for feature, strength in pushes.items()]
    for spelling in (pushes, json.dumps(pushes), pairs, " , ".join(pairs), lrs.Settings(features=pushes).features):
        assert read_pushes(spelling) == pushes


@pytest.mark.parametrize("layer", [1, 3])
def test_a_gguf_vector_is_added_after_the_layer_that_it_names(cli, lab, tmp_path, backend, layer):
    file = write_gguf(tmp_path / "calm.GGUF", {layer: VECTOR, 2: 0 * VECTOR})
    cli("import", file, "--model", lab.path, "--strength", 1.5, "--out", tmp_path / "bundle")
    for strength, settings in ((1.5, {}), (-2, {"features": {0: -2}})):
        how = {"mode": "steer", "scope": "all", **settings}
        tokens, trace = tiny.solo(lab.model, tmp_path / "bundle", PROMPT, TOKENS, False, **how)
        expected = [tiny.hooked(lab.model, at, lambda _, by=strength: by * VECTOR, PROMPT, TOKENS) for at in range(4)]
        assert [tokens == other for other in expected] == [at == layer for at in range(4)]
        assert trace.score is None and all(trace.steered)
    with pytest.raises(lrs.LRSError, match="stop_below needs scores"):
        lrs.load(tmp_path / "bundle").settings_for({"stop_below": 0.6})


def test_a_vector_is_tuned_and_evaluated_like_any_bundle(cli, lab, tmp_path):
    save_file({"steering": VECTOR[None].half()}, file := tmp_path / "vector.safetensors")
    cli("import", file, "--model", lab.path, "--layer", 2, "--out", bundle := tmp_path / "bundle")
    assert cli("tune", "--bundle", bundle, *lab.flags[2:-2])["validation"]["steering"]["candidates"] == 4
    flags = ["--bundle", bundle, *lab.flags[4:-2], "--problems", lab.folder / "others.jsonl", "--scope", "all"]
    pushed, still = (cli("eval", *flags, f"--features=0:{strength}")["arms"]["steered"] for strength in (-3, 0))
    assert pushed["fixed"] + pushed["broken"] > 0 == still["fixed"] + still["broken"]


@pytest.mark.parametrize(
    ("tensors", "flags", "cause"),
    [
        ({"direction.1": VECTOR, "direction.2": -VECTOR}, [], "layers 1, 2, .* choose it with --layer"),
        ({"direction.1": VECTOR}, ["--layer", 2], "no vector for layer 2"),
        ({"direction.4": VECTOR}, [], "layer 4 is out of range"),
        ({"direction.1": VECTOR[:9]}, [], "has 9 numbers"),
        ({"direction.1": VECTOR / 0}, [], "not one finite vector"),
        ({"all": VECTOR.repeat(4, 1)}, ["--layer", 1], r"shape \(4, 64\)"),
        ({"one": VECTOR, "two": -VECTOR}, ["--layer", 1], "several vectors"),
        ({"vector": VECTOR}, [], "pass --layer"),
        ({"direction.1": VECTOR}, ["--strength", 1e6], "the limit is 100"),
    ],
)
def test_a_vector_that_cannot_be_served_whole_is_refused(cli, lab, tmp_path, tensors, flags, cause):
    save_file(tensors, file := tmp_path / "vector.safetensors")
    with pytest.raises(SystemExit, match=cause):
        cli("import", file, "--model", lab.path, *flags, "--out", tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_a_cut_gguf_file_is_refused_and_a_chosen_layer_says_what_it_leaves_out(cli, lab, tmp_path, capfd):
    whole = write_gguf(tmp_path / "two.gguf", {1: VECTOR, 2: -VECTOR}).read_bytes()
    main(["import", f"{tmp_path}/two.gguf", "--model", str(lab.path), "--layer=2", f"--out={tmp_path}/b"])
    assert "all but that of layer 2 are left out" in capfd.readouterr().err
    assert torch.equal(lrs.load(tmp_path / "b").network.decoder[0], -VECTOR)
    for length in range(0, len(whole), 37):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(SystemExit, match=r"cut\.gguf"):
            cli("import", tmp_path / "cut.gguf", "--model", lab.path, "--layer", 2, "--out", tmp_path / "c")


def test_the_difference_recipe_adds_the_mean_right_state_less_the_mean_wrong_one(cli, lab, tmp_path):
    cli("fit", *lab.flags, "--recipe", "difference", "--voting", "none", "--out", tmp_path / "bundle")
    bundle, store = lrs.load(tmp_path / "bundle"), TraceStore(tmp_path / "bundle.traces")
    examples = list(Corpus([store], choose_validation(store, 0.2, 0)).examples(validation=False))
    right, wrong = (torch.stack([e.states.float().mean(0) for e in examples if e.trace.label == y]) for y in (1, 0))
    how = {"mode": "steer", "scope": "all", "reward_threshold": 1, "features": {0: 9}}
    tokens, trace = tiny.solo(lab.model, bundle, PROMPT, TOKENS, False, **how)
    assert tokens == tiny.hooked(lab.model, 2, lambda _: 9 * (right.mean(0) - wrong.mean(0)), PROMPT, TOKENS)
    assert 0 < trace.score < 1 and tokens != tiny.hooked(lab.model, 2, lambda _: 0, PROMPT, TOKENS)
