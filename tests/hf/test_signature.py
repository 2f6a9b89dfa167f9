"""A bundle knows its model by its states, not by its name."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import lrs
from lrs.engines.hf.engine import HFEngine
from tests import tiny

PROMPT = tiny.prompt(7)


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture
def bundle(model):
    return tiny.signed(model, tiny.bundle(model))


def change_weights(model, change):
    for weight in model.get_decoder().layers.parameters():
        if weight.dim() == 2:
            weight.copy_(change(weight.float()))
    return model


def rounded(weight, bits):
    runs = weight.view(-1, 32)
    low, step = runs.amin(1, True), (runs.amax(1, True) - runs.amin(1, True)) / (2**bits - 1)
    return (((runs - low) / step).round() * step + low).view_as(weight)


def assert_refused_everywhere(model, bundle, cause):
    for use in (
        lambda: tiny.solo(model, bundle, PROMPT, 2),
        lambda: lrs.score(model, bundle, PROMPT, 2),
        lambda: HFEngine(model, tiny.tokenizer(), bundle),
    ):
        with pytest.raises(lrs.LRSError, match=cause):
            use()


@pytest.mark.filterwarnings("error::lrs.LRSWarning")
@pytest.mark.parametrize(
    "copy",
    [lambda model: model.bfloat16(), lambda model: change_weights(model, lambda w: rounded(w, 8)), lambda model: model],
)
def test_a_copy_under_another_name_is_accepted_in_silence(bundle, copy):
    other = copy(tiny.model())
    other.config.name_or_path = "a/copy"
    assert any(tiny.solo(other, bundle, PROMPT, 8)[1].steered)


def test_weights_that_change_after_a_first_use_are_refused(model, bundle):
    tiny.solo(model, bundle, PROMPT, 2)
    change_weights(model, lambda weight: weight + 0.1 * weight.std() * torch.randn_like(weight))
    assert_refused_everywhere(model, bundle, "differ by .* another model")
    change_weights(model, lambda weight: weight * torch.nan)
    assert_refused_everywhere(model, bundle, "not all finite")


def test_a_layer_beside_it_is_refused_however_little_it_adds(model):
    change_weights(model, lambda weight: weight * 0.03)
    bundle = tiny.signed(model, tiny.bundle(model))
    for layer in (0, 2):
        assert_refused_everywhere(model, replace(bundle, layer=layer), "a layer beside it")


def test_an_adapter_is_steered_and_stays_on_but_a_merged_one_is_another_model(model, bundle):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(model, config).eval()
    assert (
        tiny.solo(adapted, bundle, PROMPT, 8, mode="off")[0]
        != tiny.solo(tiny.model(), bundle, PROMPT, 8, mode="off")[0]
    )
    assert_refused_everywhere(adapted.merge_and_unload(), bundle, "another model")


@pytest.mark.slow
def test_the_shipped_bundle_takes_a_4_bit_copy_and_refuses_the_base_model():
    bundle = lrs.load("smollm2-360m")
    model, base = (
        AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        for name in (bundle.model.id, bundle.model.id.removesuffix("-Instruct"))
    )
    assert lrs.score(change_weights(model, lambda weight: rounded(weight, 4)), bundle, PROMPT, 2).score
    assert_refused_everywhere(base, bundle, "another model")
    assert_refused_everywhere(change_weights(base, lambda weight: rounded(weight, 4)), bundle, "another model")
