"""Speculative decoding, compiled: the tokens, gates and rewards are those of Transformers, which has no drafts."""

import json

import pytest
import torch
from safetensors.torch import save_file

import lrs
from tests import tiny
from tests.vllm.client import assert_choice, assert_equals_transformers, routed_server
from tests.vllm.harness import BLOCK

pytestmark = pytest.mark.slow
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
STEERED = {"lrs_bundle": "early", "lrs_scope": "all", "lrs_confidence_threshold": 0}


def drafting(config):
    return "--speculative-config", json.dumps(config)


def assert_some_drafts_were_accepted_and_some_not(server):
    drafted, accepted = (server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    print(f"{accepted:.0f} of {drafted:.0f} drafts were accepted")
    assert 0 < accepted < drafted


def stream(server, ids, tokens, keys, **options):
    """One part for each step."""
    return [part.choices[0] for part in server.complete(ids, tokens, keys, stream=True, **options)]


@pytest.fixture(scope="module")
def ngram(native_world):
    with routed_server(native_world, native_world.folder, *drafting(NGRAM)) as server:
        yield server


def test_ngram_drafts_leave_no_trace(ngram, native_world):
    assert_equals_transformers(ngram, native_world)
    assert_some_drafts_were_accepted_and_some_not(ngram)


def test_stops_among_accepted_drafts_end_text_and_result_at_the_same_token(ngram, native_world):
    solo, scorer, checked = native_world.solo, native_world.bundles["early"].scorer, set()
    for ids in (tiny.prompt(20, seed) for seed in range(20)):
        (tokens, trace), parts = solo(ids, 60, **STEERED), stream(ngram, ids, 60, STEERED)
        ends = torch.tensor([len(part.token_ids) for part in parts]).cumsum(0).tolist()
        text, scores = tiny.tokenizer().decode(tokens), [scorer(trace.reward[:count]) for count in range(16, 60)]
        for length in sorted(set(range(19, 60)) - set(ends)):  # inside a step
            score, lowest_before = scores[length - 17], min(scores[: length - 17])
            if "stop_below" not in checked and score < lowest_before - 1e-3:
                keys = STEERED | {"lrs_stop_below": (score + lowest_before) / 2}
                choice = ngram.complete(ids, 60, keys, logprobs=1).choices[0]
                assert choice.latent_steering["dropped"] and len(choice.logprobs.tokens) == length
                assert_choice(choice, solo(ids, length, **STEERED))
                checked.add("stop_below")
            if (
                "string" not in checked
                and len(text) == 60
                and text.find(stop := text[length - 12 : length]) == length - 12
            ):
                assert_choice(ngram.complete(ids, 60, STEERED, stop=[stop]).choices[0], solo(ids, length, **STEERED))
                checked.add("string")
        if len(checked) == 2:
            break
    assert checked == {"stop_below", "string"}


def test_sampled_text_gets_the_rewards_and_gates_of_its_own_tokens(ngram, native_world):
    """With step size 0 the states are stock, so Transformers can read any sampled text in one pass."""
    bundle, ids = native_world.bundles["early"], tiny.prompt(20, 3)
    keys = {"lrs_bundle": "early", "lrs_scope": "all", "lrs_step_size": 0}
    for choice in ngram.complete(ids, 40, keys, n=3, temperature=0.3, seed=1).choices:
        text, result = ids + choice.token_ids, choice.latent_steering
        reward = lrs.score(native_world.model, bundle, text, len(ids)).reward[:-1]
        confidence = native_world.model(torch.tensor([text])).logits[0, len(ids) - 1 : -1].softmax(-1).amax(-1)
        gates = (reward < bundle.settings.reward_threshold) | (confidence[:-1] < bundle.settings.confidence_threshold)
        assert result["reward"] == pytest.approx(reward.tolist(), abs=2e-3) and result["steered"] == gates.tolist()
        assert result["confidence"] == pytest.approx(confidence.tolist(), abs=1e-3)


def test_follow_up_does_not_reuse_blocks_of_steered_drafts(ngram, native_world):
    prompt = tiny.prompt(BLOCK + 3, 60)
    text = prompt + ngram.complete(prompt, BLOCK + 8, STEERED | {"lrs_reward_threshold": 1}).choices[0].token_ids
    choice = ngram.complete(text, 8, STEERED | {"lrs_mode": "score"}).choices[0]
    cold = lrs.score(native_world.model, native_world.bundles["early"], text + choice.token_ids, len(text))
    assert choice.latent_steering["reward"] == pytest.approx(cold.reward[:-1].tolist(), abs=2e-3)


def test_draft_model_of_the_same_class_is_not_steered(native_world):
    """The draft is the model itself. Unsteered, it is always right about stock text, and not about steered text."""
    config = {"method": "draft_model", "model": native_world.path, "num_speculative_tokens": 2}
    with routed_server(native_world, native_world.folder, *drafting(config)) as server:
        keys = STEERED | {"lrs_reward_threshold": 1}
        steps = [len(stream(server, tiny.prompt(9), 13, keys | {"lrs_mode": mode})) for mode in ("score", "steer")]
        assert steps[0] == 1 + 12 // 3 < steps[1]
        # Room for drafts is reserved from the start, so only a third block forces preemption.
        assert_equals_transformers(server, native_world, routed_tokens=40)
        assert_some_drafts_were_accepted_and_some_not(server)


def test_eagle_head(native_world, tmp_path):
    """A head that passes the model's last state on, and so proposes the same token again."""
    head = tiny.model(num_hidden_layers=1, architectures=["LlamaForCausalLM"], num_key_value_heads=2)
    weights = {name: weight * 0 for name, weight in head.model.state_dict().items() if name.startswith("layers")}
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.cat([torch.zeros(tiny.HIDDEN, tiny.HIDDEN), torch.eye(tiny.HIDDEN)], dim=1)
    head.config.save_pretrained(tmp_path)
    save_file(weights, tmp_path / "model.safetensors")
    config = {"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 2}
    with routed_server(native_world, native_world.folder, *drafting(config)) as server:
        assert_equals_transformers(server, native_world)
        assert_some_drafts_were_accepted_and_some_not(server)
