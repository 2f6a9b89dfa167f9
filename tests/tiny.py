"""Tiny random models, a tokenizer and bundles for them, all made without the network."""

import string
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import lrs
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.reference import reference_step
from lrs.core.scope import ScopeGate
from lrs.core.settings import Settings
from lrs.core.trace import Scorer
from lrs.engines.hf.signature import signature_of
from lrs.engines.hf.states import layer_states
from tests.synthetic import default_network

HIDDEN, LAYERS, EOS = 64, 4, 1
VOCABULARY = ["<pad>", "<eos>", *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]
EXTRAS = {
    "mistral": {"sliding_window": None},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mixtral": {"num_local_experts": LAYERS, "num_experts_per_tok": 2},
}


def tokenizer():
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="?"))
    core.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", padding_side="left", chat_template=template
    )


def config(architecture="llama", **changes):
    shape = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    if architecture not in ("gpt2", "bloom"):
        shape |= {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 96}
    common = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 512, "initializer_range": 0.2}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": EOS, "tie_word_embeddings": False}
    return AutoConfig.for_model(architecture, **shape | common | tokens | EXTRAS.get(architecture, {}) | changes)


def model(architecture="llama", **changes):
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config(architecture, **changes), dtype=torch.float32)
    return built.eval().requires_grad_(False)


def saved_model(folder, architecture="llama", **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(str(folder))


def bundle(model, layer=1, seed=0):
    """Strong enough to change the text, with a gate that fires for some tokens on each of its two tests."""
    network = default_network(HIDDEN, 24, 32, seed)
    network = replace(network, sae=replace(network.sae, unit_norm=True, input_scale=8.0))
    settings = Settings(step_size=0.6, steps=2, reward_threshold=0, confidence_threshold=0, scope="all")
    scored = Bundle(ModelInfo.of(model.config), layer, network, settings, Scorer(0.8, 0.3, 0.1))
    ids = torch.arange(2, 90)
    with torch.no_grad():
        confidence = model(ids[None]).logits[0].softmax(-1).amax(-1).quantile(0.3).item()
    reward = lrs.score(model, scored, ids, 1).reward.quantile(0.3).item()
    return replace(scored, settings=replace(settings, reward_threshold=reward, confidence_threshold=confidence))


def signed(model, bundle):
    return replace(bundle, signature=signature_of(model, tokenizer(), bundle.layer))


def gated(model, bundle):
    """The bundle behind a random scope gate, which lets in about half of all prompts."""
    weight = torch.randn(HIDDEN, generator=torch.Generator().manual_seed(0))
    (states,) = layer_states(model, bundle.layer, [prompt(64, 999)])
    gate = ScopeGate(weight, (states.cpu() @ weight).quantile(0.5))
    return replace(bundle, scope_gate=gate).with_settings(scope="auto")


def prompt(length, seed=0):
    return torch.randint(2, len(VOCABULARY), (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def solo(model, bundle, ids, tokens, stop=True, **settings):
    """The greedy tokens and the trace of one prompt, run alone."""
    with lrs.steer(model, bundle, **settings) as run:
        output = model.generate(
            torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, eos_token_id=EOS if stop else None
        )
    return output[0, len(ids) :].tolist(), run.traces[0]


def with_feature_ids(bundle):
    """As if its features were cut from a wider SAE, whose ids they keep."""
    sae = replace(bundle.network.sae, feature_ids=bundle.network.sae.feature_ids + 100)
    return replace(bundle, network=replace(bundle.network, sae=sae))


def pushing(bundle, pushes, with_step=False):
    """What pushing features adds to a state, by the formula in the docs."""
    network, settings, ids = bundle.network, bundle.settings, bundle.network.sae.feature_ids.tolist()
    direction = sum(strength * network.decoder[ids.index(feature)] for feature, strength in pushes.items())

    def change(state):
        step = reference_step(network, state[0], settings.step_size, settings.steps)[1].float() if with_step else 0
        return (state - network.sae.mean).norm() * direction + step

    return change


def hooked(model, layer, change, ids, tokens):
    """The greedy tokens under a plain PyTorch hook, which adds `change(state)` to each generated token's state."""

    def hook(module, inputs, state):
        return state + change(state) if state.shape[1] == 1 else state

    with model.model.layers[layer].register_forward_hook(hook):
        output = model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    return output[0, len(ids) :].tolist()
