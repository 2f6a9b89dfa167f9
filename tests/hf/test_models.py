"""Every family of models gives `generate()`'s tokens, or a refusal that names the cause."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import lrs
from lrs.core.bundle import ModelInfo
from lrs.core.prompt import PromptStyle
from lrs.engines.hf.architecture import PLAIN_FAMILIES, has_plain_attention
from lrs.engines.hf.capacity import Capacity
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.loading import load_model, load_tokenizer
from lrs.engines.hf.states import each_layer_states, layer_states
from lrs.engines.hf.teacher import Teacher, steered_logits
from lrs.engines.protocol import Recording, Sampling
from tests import tiny
from tests.hf import families

# They share an opening, which the lean loop reads apart, and two have one length.
PROMPTS = [[5, 6, *tiny.prompt(length, seed)] for seed, length in enumerate((7, 1, 11, 7))]
TOKENS = 6
LONG_ROPE = {
    "original_max_position_embeddings": 11,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
NAMED = {
    "qwen3_5_text": {},
    "qwen3_next": {},
    "nemotron_h": {},
    "gemma4_text": {},
    "bloom": {},
    "falcon": {"alibi": True},
    "minimax": {},  # padding changes its rows
    "rwkv": {},  # any neighbour does
    "phi3": LONG_ROPE,
}
SEVERAL_STREAMS, NOT_BY_TOKEN, NO_LAYERS = "several residual streams", "one state a token", "decoder layers"
REFUSED = {
    **dict.fromkeys(("gemma3n_text", "deepseek_v4", "hy_v4"), SEVERAL_STREAMS),
    **dict.fromkeys(("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), SEVERAL_STREAMS),
    **dict.fromkeys(("cpmant", "xlnet"), NOT_BY_TOKEN),
    **dict.fromkeys(("hrm_text", "longcat_flash", "modernbert-decoder", "prophetnet", "xlm"), NO_LAYERS),
}


@pytest.fixture(scope="module")
def lent():
    """A bundle's network fits any model of its width."""
    return tiny.bundle(tiny.model())


def generated(model, ids):
    model.generation_config = GenerationConfig(eos_token_id=tiny.EOS, pad_token_id=0)
    ids = torch.tensor([ids])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=TOKENS)
    return output[0, ids.shape[1] :].tolist()


def completed(model, bundle=None, **options):
    engine = HFEngine(model, tiny.tokenizer(), bundle, **options)
    return [answer for (answer,) in engine.complete(PROMPTS, Sampling(TOKENS), bundle and bundle.settings)]


def assert_runs_as_generate(model, lent):
    stock = [generated(model, ids) for ids in PROMPTS]
    assert [answer.token_ids for answer in completed(model)] == stock

    answers = completed(model, bundle := replace(lent, model=ModelInfo.of(model.config)), recording=Recording(1))
    with lrs.steer(model, bundle) as run:
        assert [answer.token_ids for answer in answers] == [generated(model, ids) for ids in PROMPTS]
    for answer, trace in zip(answers, run.traces, strict=True):
        assert answer.steering["reward"] == pytest.approx(trace.reward, abs=2e-3)
        assert len(answer.states) == len(trace.reward) == answer.tokens - 1
    return [answer.token_ids for answer in answers] != stock


@pytest.mark.parametrize("family", NAMED)
def test_a_batch_gives_the_tokens_of_generate_stock_and_steered(family, lent):
    assert assert_runs_as_generate(families.model(family, **NAMED[family]), lent)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_the_text_stack_of_a_model_that_sees_images_loads(family, lent, tmp_path):
    families.model(family).save_pretrained(tmp_path)
    assert assert_runs_as_generate(load_model(str(tmp_path), "cpu"), lent)


def test_a_template_that_is_kept_for_the_processor_is_found(tmp_path):
    tokenizer = tiny.tokenizer()
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).chat_template is None
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load_tokenizer(str(tmp_path)).chat_template == template


@pytest.mark.slow
def test_a_model_with_only_mistrals_own_tokenizer_gets_its_chat_prompt(tmp_path):
    library = pytest.importorskip("mistral_common")
    tiny.config("mistral").save_pretrained(tmp_path)
    shutil.copy(max(Path(library.__file__).parent.glob("data/tekken*.json")), tmp_path / "tekken.json")
    chat = PromptStyle().chat("Why?")
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(list(chat.messages), return_dict=False)
    assert chat.token_ids(load_tokenizer(str(tmp_path))) == expected


def test_an_encoder_and_a_model_that_transformers_cannot_run_are_refused(tmp_path):
    families.model("bert", is_decoder=False).save_pretrained(tmp_path)
    with pytest.raises(lrs.LRSError, match="an encoder"):
        load_model(str(tmp_path))
    with pytest.raises(lrs.LRSError, match=r"cannot generate.*language"):
        completed(families.model("xmod"))


def test_several_residual_streams_are_refused_everywhere(lent):
    model = families.model("gemma3n_text")
    bundle = replace(lent, model=ModelInfo.of(model.config))
    for use in (
        lambda: completed(model, recording=Recording(1)),
        lambda: completed(model, bundle),
        lambda: tiny.solo(model, bundle, PROMPTS[0], 2),
        lambda: lrs.score(model, bundle, PROMPTS[0], 1),
    ):
        with pytest.raises(lrs.LRSError, match=SEVERAL_STREAMS):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("family", families.LISTED)
def test_every_listed_family(family, lent):
    try:
        model = families.model(family)
        generated(model, PROMPTS[0])
    except Exception as error:
        assert family not in PLAIN_FAMILIES | set(NAMED)
        pytest.skip(f"Transformers cannot run our tiny config of it: {error!r:.100}")
    if family in REFUSED:
        with pytest.raises(lrs.LRSError, match=REFUSED[family]):
            assert_runs_as_generate(model, lent)
    else:
        assert_runs_as_generate(model, lent)


def test_tokens_stay_steered_when_long_rope_reads_them_again(lent):
    """Past the switch, every token has been read with the long frequencies, as if they had held all along."""
    model = families.model("phi3", **LONG_ROPE)
    bundle = replace(lent, model=ModelInfo.of(model.config)).with_settings(reward_threshold=1)
    prompt, passes = tiny.prompt(8), []
    with model.model.layers[2].register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0][0])):
        tokens, _ = tiny.solo(model, bundle, prompt, 5, stop=False)
    (stock,) = layer_states(model, 1, [prompt + tokens[:-1]])
    assert ((passes[-1] - stock).norm(dim=1) > 1e-2).tolist() == [False] * 8 + [True] * 4


def test_a_short_text_does_not_get_the_long_frequencies_of_its_neighbour():
    model, texts = families.model("phi3", **LONG_ROPE), [tiny.prompt(9), tiny.prompt(14)]
    for index, states in each_layer_states(model, 1, texts):
        assert torch.allclose(states, layer_states(model, 1, [texts[index]])[0], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])  # our loop, and Transformers' own
def test_a_models_generation_config_does_not_change_its_samples(family):
    model, sampling = tiny.model(family), Sampling(12, temperature=1, samples=2)
    before = HFEngine(model, tiny.tokenizer()).complete(PROMPTS, sampling)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, num_beams=2, suppress_tokens=[7])
    assert HFEngine(model, tiny.tokenizer()).complete(PROMPTS, sampling) == before
    assert model.generation_config.top_k == 1 and has_plain_attention(model) == (family == "llama")


def test_transformers_loop_keeps_each_rows_scope_and_drops_only_hopeless_rows():
    model = tiny.model("mistral", sliding_window=6)
    bundle = tiny.gated(model, tiny.bundle(model)).with_settings(stop_below=1)
    prompts = [tiny.prompt(2 + seed, seed) for seed in range(6)]
    groups = HFEngine(model, tiny.tokenizer(), bundle).complete(prompts, Sampling(20), bundle.settings)
    for prompt, (answer,) in zip(prompts, groups, strict=True):
        tokens, trace = tiny.solo(model, bundle, prompt, 20)
        assert (answer.token_ids, answer.steering["in_scope"]) == (tokens, trace.in_scope)
        assert answer.steering.get("dropped", False) == trace.dropped
    assert {answer.steering.get("dropped") for (answer,) in groups} == {True, None}
    assert {answer.steering["in_scope"] for (answer,) in groups} == {True, False}


def test_capacity_counts_each_layers_head_size_and_recurrent_states():
    assert Capacity(tiny.model()).token_bytes == tiny.LAYERS * 2 * 32 * 4
    assert Capacity(families.model("gemma4_text")).token_bytes == 2 * 4 * (3 * 16 + 32) * 4
    assert Capacity(families.model("qwen3_5_text")).fixed_bytes >= 3 * 4 * 16 * 16 * 4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_the_guides_pass_corrects_only_answers_and_has_the_true_gradient(family):
    model, answers = families.model(family), [tiny.prompt(length, 9) for length in (5, 1, 3, 2)]
    push = torch.randn(tiny.HIDDEN, generator=torch.Generator().manual_seed(0)).requires_grad_()
    logits, expected = steered_logits(model, 1, PROMPTS, answers, lambda hidden: push.expand_as(hidden)), []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = torch.tensor([prompt + answer[:-1]])
        pushed = push * (torch.arange(ids.shape[1]) >= len(prompt))[:, None]
        with model.model.layers[1].register_forward_hook(lambda _, __, output, pushed=pushed: output + pushed):
            expected.append(model(ids, use_cache=False).logits[0, len(prompt) :])
    assert torch.allclose(logits, torch.cat(expected), atol=1e-3)
    ours, true = (torch.autograd.grad(part.logsumexp(1).sum(), push)[0] for part in (logits, torch.cat(expected)))
    assert torch.allclose(ours, true, atol=1e-3) and true.any()


@pytest.mark.parametrize("family", sorted(PLAIN_FAMILIES))
def test_recorded_states_stand_in_for_the_lower_layers(family):
    teacher, answers = Teacher(families.model(family), 1, PROMPTS), [tiny.prompt(length, 9) for length in (5, 3, 4)]
    seen = []
    expected = teacher.logits([2, 0, 2], answers, lambda hidden: seen.append(hidden.clone()) or hidden.sin())

    assert torch.allclose(teacher.logits([2, 0, 2], answers, torch.sin, seen[0]), expected, atol=1e-4)
    assert not torch.allclose(teacher.logits([2, 0, 2], answers, torch.sin, -seen[0]), expected, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "nemotron_h", "gemma4_text"])
def test_fit_works_on_hybrid_models_and_a_head_size_per_layer(family, lab, cli, tmp_path):
    model = families.model(family)
    model.lm_head.weight[tiny.EOS] = model.lm_head.weight[2::9].sum(0) * 0.6
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    cli("fit", *lab.flags, "--model", tmp_path / "model", "--latents", 16, "--out", tmp_path / "bundle")
    assert lrs.load(tmp_path / "bundle").network.reward.guide.any()


def test_a_mistyped_folder_is_named_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("a/b", "./a/b/c", str(tmp_path / "absent")):
        with pytest.raises(lrs.LRSError, match="no such folder, and not on the Hub"):
            load_model(name)
    with pytest.raises(lrs.LRSError, match=r"config\.json"):
        load_model(str(tmp_path))
