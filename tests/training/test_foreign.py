"""SAEs and reward models from elsewhere, against SAELens's own classes."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lrs
from lrs.engines.hf.states import layer_states
from lrs.training.foreign import read_sae
from lrs.training.store import TraceStore
from tests import tiny
from tests.synthetic import paper_network

STATES = torch.randn(50, tiny.HIDDEN, generator=torch.Generator().manual_seed(0)) * 2 + 0.5
WIDTH = 600


@pytest.fixture(scope="module")
def sae_lens():
    return pytest.importorskip("sae_lens")


def saved_sae(sae_lens, folder, kind="Standard", metadata=None, **options):
    torch.manual_seed(0)
    described = sae_lens.saes.sae.SAEMetadata(**{"hook_name": "blocks.2.hook_resid_post"} | (metadata or {}))
    config = getattr(sae_lens, f"{kind}SAEConfig")(tiny.HIDDEN, WIDTH, metadata=described, **options)
    sae = getattr(sae_lens, f"{kind}SAE")(config).requires_grad_(False)
    for name, parameter in sae.named_parameters():
        parameter.copy_(torch.rand_like(parameter) if name == "threshold" else torch.randn_like(parameter) * 0.3)
    sae.save_model(folder)
    return sae


def test_imported_features_keep_their_neuronpedia_ids(cli, sae_lens, lab, traces, tmp_path):
    saved_sae(sae_lens, tmp_path / "sae", metadata={"neuronpedia_id": "tiny/2-res"})
    flags = ["--latents", 8, "--guide-passes", 0, "--out", tmp_path / "bundle"]
    cli("train", "--traces", traces, "--sae", tmp_path / "sae", *flags)
    found = cli("features", tmp_path / "bundle", "--traces", traces, "--out", tmp_path / "page.html")
    assert [each["neuronpedia_id"] for each in found] == [f"tiny/2-res/{each['id']}" for each in found]
    assert f"neuronpedia.org/tiny/2-res/{max(each['id'] for each in found)}" in (tmp_path / "page.html").read_text()


def own_pre_activations(sae, states):
    _, cache = sae.run_with_cache(states)
    scale = sae.W_dec.norm(dim=-1) if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False) else 1
    return cache["hook_sae_acts_pre"] * scale


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Standard", {}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("Standard", {"normalize_activations": "constant_norm_rescale"}),
        ("Gated", {}),
        ("JumpReLU", {}),
        ("TopK", {"k": 20}),
        ("TopK", {"k": 20, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_imported_pre_activations_and_codes_equal_saelenss_own(sae_lens, tmp_path, kind, options):
    theirs = saved_sae(sae_lens, tmp_path, kind, **options)
    ours = read_sae(str(tmp_path)).sae
    assert torch.allclose(ours.pre_activations(ours.inputs(STATES)[0]), own_pre_activations(theirs, STATES), atol=1e-4)
    if kind != "TopK":
        assert torch.allclose(ours.encode(STATES)[0], theirs.encode(STATES), atol=1e-4)


def test_an_sae_trained_on_centred_weights_gets_the_same_input(sae_lens, tmp_path):
    flag = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    for model, seen in (("gpt2-small", STATES - STATES.mean(1, keepdim=True)), ("gemma-2-2b", STATES)):
        theirs = saved_sae(sae_lens, tmp_path / model, metadata=flag | {"model_name": model})
        assert torch.allclose(read_sae(str(tmp_path / model)).sae.encode(STATES)[0], theirs.encode(seen), atol=1e-4)


@pytest.mark.parametrize("hook", ["blocks.2.hook_resid_post", "blocks.3.hook_resid_pre", "model.layers.2"])
def test_hook_names_of_one_place_give_one_layer(sae_lens, tmp_path, hook):
    saved_sae(sae_lens, tmp_path, metadata={"hook_name": hook})
    assert read_sae(str(tmp_path)).layer == 2


def test_an_old_config_loads_through_saelens(sae_lens, tmp_path):
    theirs = saved_sae(sae_lens, tmp_path)
    old = {"d_in": tiny.HIDDEN, "d_sae": WIDTH, "dtype": "float32", "hook_point": "blocks.1.hook_resid_pre"}
    (tmp_path / "cfg.json").write_text(json.dumps(old | {"hook_point_layer": 1, "model_name": "m", "device": "cuda"}))
    foreign = read_sae(str(tmp_path))
    assert foreign.layer == 0 and torch.allclose(foreign.sae.encode(STATES)[0], theirs.encode(STATES), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"normalize_activations": "expected_average_only_in"}, "input scale"),
        ({"normalize_activations": "layer_norm"}, "layer_norm"),
        ({"metadata": {"hook_name": "blocks.2.hook_mlp_out"}}, "hook_mlp_out"),
        ({"metadata": {"hook_name": "blocks.2.hook_attn_out"}}, "hook_attn_out"),
        ({"metadata": {"hook_name": "blocks.0.hook_resid_pre"}}, "after a decoder layer"),
    ],
)
def test_an_sae_whose_input_cannot_be_rebuilt_is_refused(sae_lens, tmp_path, options, cause):
    saved_sae(sae_lens, tmp_path, **options)
    with pytest.raises(lrs.LRSError, match=cause):
        read_sae(str(tmp_path))


@pytest.mark.parametrize(("name", "layer"), [("v6.38.0_standard_qwen3-0.6b", 14), ("v6.44.2_standard_pythia-160m", 8)])
def test_published_configs_load(sae_lens, data, tmp_path, name, layer):
    config = json.loads((data / "saelens_cfg" / name / "cfg.json").read_text())
    sae_lens.StandardSAE(sae_lens.StandardSAEConfig(config["d_in"], config["d_sae"])).save_model(tmp_path)
    shutil.copyfile(data / "saelens_cfg" / name / "cfg.json", tmp_path / "cfg.json")
    assert read_sae(str(tmp_path)).layer == layer


def test_a_forks_architecture_is_refused_by_name(sae_lens, data):
    with pytest.raises(lrs.LRSError, match="context_sae"):
        read_sae(str(data / "saelens_cfg/v6.30.1_custom-arch_gemma-2-2b"))


@pytest.mark.parametrize("kind", ["JumpReLU", "TopK"])
def test_a_wide_sae_is_cut_and_its_features_keep_their_ids(sae_lens, cli, lab, traces, tmp_path, kind):
    theirs = saved_sae(sae_lens, tmp_path / "sae", kind)
    cli(
        "train",
        "--traces",
        traces,
        "--sae",
        tmp_path / "sae",
        "--guide-passes",
        0,
        "--latents",
        40,
        "--out",
        tmp_path / "b",
    )
    ids, kept = tiny.prompt(60), lrs.load(tmp_path / "b").network.sae.feature_ids
    codes = lrs.score(lab.model, tmp_path / "b", ids, 0).codes
    agrees = torch.isclose(codes, theirs.encode(layer_states(lab.model, 2, [ids])[0])[:, kept], atol=1e-2)
    # Top-k over all features is served as one threshold on the kept ones.
    assert len(kept) == 40 and codes.any() and agrees.float().mean() >= (0.9 if kind == "TopK" else 1)
    with pytest.raises(SystemExit, match="pass --layer 2"):
        cli("fit", *lab.flags, "--layer", 1, "--sae", tmp_path / "sae", "--out", tmp_path / "c")


def test_our_sae_exports_to_saelens(sae_lens, cli, traces, tmp_path):
    cli("train", "--traces", traces, "--guide-passes", 0, "--latents", 40, "--out", tmp_path / "bundle")
    cli("export", tmp_path / "bundle", "--out", tmp_path / "sae")
    ours, theirs = lrs.load(tmp_path / "bundle").network.sae, sae_lens.SAE.load_from_disk(tmp_path / "sae")
    states = TraceStore(traces).read(0).states.float()
    assert torch.allclose(own_pre_activations(theirs, states), ours.encode(states)[0], atol=1e-4)
    assert (theirs(states) - states).norm() < (states - states.mean(0)).norm()
    assert theirs.cfg.metadata.hook_name == "blocks.2.hook_resid_post"


def paper_files(folder, hidden_size, latents):
    network, transformer = paper_network(hidden_size, latents)
    torch.save(
        {"model_state_dict": transformer.state_dict() | {"pos_encoder.pe": torch.zeros(1, 9, 128)}},
        folder / "reward.pt",
    )
    return network.sae, transformer


def test_the_papers_checkpoints_import_and_a_missing_mean_comes_from_traces(cli, lab, traces, tmp_path):
    sae, transformer = paper_files(tmp_path, tiny.HIDDEN, 5)
    weights = {"encoder_weight": sae.encoder, "encoder_bias": sae.encoder_bias, "decoder_weight": sae.decoder}
    torch.save(weights | {"b_dec": sae.decoder_bias, "topk": np.int64(3), "labels": np.arange(3)}, tmp_path / "sae.pt")
    command = ["import", tmp_path / "sae.pt", "--reward", tmp_path / "reward.pt", "--out", tmp_path / "bundle"]
    with pytest.raises(SystemExit, match="no activation_mean"):
        cli(*command, "--model", lab.path, "--layer", 2)

    cli(*command, "--traces", traces)

    store, ids = TraceStore(traces), tiny.prompt(9)
    mean = torch.cat([store.read(index).states for index in range(store.shard_count)]).float().mean(0)
    inputs = torch.nn.functional.normalize(layer_states(lab.model, 2, [ids])[0] - mean)
    codes = (inputs - sae.decoder_bias) @ sae.encoder.T + sae.encoder_bias
    expected = transformer(codes[:, None])[:, 0].sigmoid()
    assert torch.allclose(lrs.score(lab.model, tmp_path / "bundle", ids, 0).reward, expected, atol=1e-4)


def test_venhoffs_published_files_become_bundles(cli, data, lab, tmp_path):
    """With tiny models of the same hidden size, since only the shapes matter here."""
    for path in sorted((data / "venhoff_sae").glob("*.pt")):
        facts, folder = cli("import", path), tmp_path / path.stem
        tiny.saved_model(folder / "model", "qwen2", hidden_size=facts["hidden_size"], num_hidden_layers=21)
        paper_files(folder, 8, facts["latents"])
        layer = ["--layer", facts["layer"] or 20]
        problems = ["--problems", lab.folder / "others.jsonl", "--max-tokens", 2]
        cli("collect", "--model", folder / "model", *problems, *layer, "--out", folder / "traces")
        cli("import", path, "--reward", folder / "reward.pt", "--traces", folder / "traces", "--out", folder / "bundle")
        sae = lrs.load(folder / "bundle").network.sae
        assert facts["lacks_mean"] and sae.mean.any() and sae.encoder.shape[1] in (1536, 3584)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"encoder_weight": Trap()}, tmp_path / "sae.pt")
    with pytest.raises(lrs.LRSError, match="safely"):
        read_sae(str(tmp_path / "sae.pt"))
    assert not (tmp_path / "ran").exists()


def saved_sparsify(folder, **config):
    """In the layout of sparsify's `save_to_disk`."""
    torch.manual_seed(0)
    shapes = {"encoder.weight": (WIDTH, tiny.HIDDEN), "encoder.bias": (WIDTH,), "W_dec": (WIDTH, tiny.HIDDEN)}
    weights = {name: torch.randn(shape) * 0.3 for name, shape in (shapes | {"b_dec": (tiny.HIDDEN,)}).items()}
    folder.mkdir(parents=True)
    save_file(weights, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": tiny.HIDDEN, "num_latents": WIDTH, "k": 20} | config))
    return weights


@pytest.mark.parametrize(("name", "layer"), [("layers.2", 2), ("h.3/seed1", 3), ("renamed", None)])
def test_a_sparsify_folder_gives_sparsifys_pre_activations(tmp_path, name, layer):
    weights = saved_sparsify(tmp_path / name)
    expected = ((STATES - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]).relu()
    for source in (tmp_path / name, tmp_path):
        foreign = read_sae(str(source))
        assert (foreign.layer, foreign.sae.top_k) == (layer, 20)
        assert torch.allclose(foreign.sae.encode(STATES)[0], expected, atol=1e-4)


def test_a_bundle_trains_on_a_sparsify_sae(cli, traces, tmp_path):
    weights = saved_sparsify(tmp_path / "layers.2")
    options = ["--sae", tmp_path / "layers.2", "--guide-passes", 0, "--latents", 40]
    cli("train", "--traces", traces, *options, "--out", tmp_path / "bundle")
    sae = lrs.load(tmp_path / "bundle").network.sae
    expected = (STATES - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]
    assert torch.allclose(sae.pre_activations(sae.inputs(STATES)[0]), expected[:, sae.feature_ids], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("layers.2.mlp", {}, r"layers\.2\.mlp"),
        ("embed_tokens", {}, "embed_tokens"),
        ("layers.2", {"transcode": True}, "transcoder"),
        ("layers.2", {"activation": "groupmax"}, "groupmax"),
        ("layers.2", {"k": WIDTH + 1}, "damaged"),
    ],
)
def test_a_sparsify_sae_that_cannot_be_served_is_refused(tmp_path, name, config, cause):
    saved_sparsify(tmp_path / name, **config)
    with pytest.raises(lrs.LRSError, match=cause):
        read_sae(str(tmp_path / name))
    saved_sparsify(tmp_path / "layers.3")
    with pytest.raises(lrs.LRSError, match="holds 2 SAEs"):
        read_sae(str(tmp_path))
