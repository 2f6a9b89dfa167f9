import threading
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, TextIteratorStreamer, pipeline

import lrs
from lrs.core.reference import reference_step
from lrs.engines.hf.states import decoder_layer, layer_states
from tests import tiny

ARCHITECTURES = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma3_text", "gpt2", "mixtral", "bloom"]
PROMPT = tiny.prompt(7)
IDS = torch.tensor([PROMPT])
GREEDY = {"max_new_tokens": 16, "do_sample": False}


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture
def bundle(model):
    return tiny.bundle(model)


def new_tokens(output):
    return output[0, len(PROMPT) :].tolist()


def assert_same(trace, expected):
    assert trace.steered == expected.steered
    assert trace.reward == pytest.approx(expected.reward, abs=1e-4)


def by_definition(model, bundle, ids, count):
    """No cache and no op: rerun the whole text for each token, adding autograd's corrections."""
    settings, tokens, corrections, rewards, steered, confidence = bundle.settings, list(ids), [], [], [], None

    def hook(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if len(tokens) > len(ids):
            reward, correction = reference_step(bundle.network, hidden[0, -1:], settings.step_size, settings.steps)
            rewards.append(reward.item())
            steered.append(reward.item() < settings.reward_threshold or confidence < settings.confidence_threshold)
            corrections.append(correction[0].float() * steered[-1])
            hidden[0, len(ids) :] += torch.stack(corrections)

    with decoder_layer(model, bundle.layer).register_forward_hook(hook):
        while len(tokens) < len(ids) + count and tokens[-1] != tiny.EOS:
            probabilities = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].softmax(-1)
            confidence = probabilities.max().item()
            tokens.append(probabilities.argmax().item())
    return tokens[len(ids) :], lrs.Trace("steer", rewards, steered)


@pytest.mark.parametrize("architecture", ARCHITECTURES)  # Bloom's blocks return tuples
def test_each_row_of_a_padded_batch_is_steered_as_defined(architecture):
    model = tiny.model(architecture)
    bundle = tiny.bundle(model)
    prompts = [tiny.prompt(length, length) for length in (1, 5, 12)]
    batch = tiny.tokenizer().pad({"input_ids": prompts}, return_tensors="pt")

    with lrs.steer(model, bundle) as run:
        output = model.generate(**batch, **GREEDY)

    for ids, row, trace in zip(prompts, output[:, 12:].tolist(), run.traces, strict=True):
        tokens, expected = by_definition(model, bundle, ids, 16)
        assert row[: len(tokens)] == tokens
        assert_same(trace, expected)
    assert {gate for trace in run.traces for gate in trace.steered} == {True, False}
    assert output.tolist() != model.generate(**batch, **GREEDY).tolist()


def test_the_kernel_gives_the_torch_paths_run(model, bundle, monkeypatch):
    tokens, expected = tiny.solo(model, bundle, PROMPT, 8)
    monkeypatch.setenv("LRS_BACKEND", "triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with lrs.steer(model.to(device), bundle) as run:
        assert new_tokens(model.generate(IDS.to(device), max_new_tokens=8, do_sample=False)) == tokens
    assert_same(run.traces[0], expected)


@pytest.mark.parametrize("settings", [{"mode": "score"}, {"mode": "off"}, {"step_size": 0}])
def test_score_off_and_step_size_zero_give_stock_text(model, bundle, settings):
    tokens, trace = tiny.solo(model, bundle, PROMPT, 16, **settings)
    assert tokens == new_tokens(model.generate(IDS, **GREEDY))
    assert len(trace.reward) == (0 if settings.get("mode") == "off" else len(tokens) - 1)


def test_score_of_existing_text_matches_its_trace(model, bundle):
    tokens, trace = tiny.solo(model, bundle, PROMPT, 16, mode="score")
    scores = lrs.score(model, bundle, torch.tensor([PROMPT + tokens]), len(PROMPT))
    assert scores.reward[:-1].tolist() == pytest.approx(trace.reward, abs=1e-5)
    assert scores.score == pytest.approx(trace.score, abs=1e-5)
    assert scores.codes.shape == scores.gradient.shape == (len(tokens), 24)


def test_layer_is_not_off_by_one_and_the_last_is_read_before_the_norm(model):
    hidden_states = model(IDS, output_hidden_states=True).hidden_states
    assert torch.allclose(layer_states(model, 1, [PROMPT])[0], hidden_states[2][0], atol=1e-5)
    last = layer_states(model, tiny.LAYERS - 1, [PROMPT])[0]
    assert torch.allclose(model.model.norm(last), hidden_states[-1][0], atol=1e-5)
    assert not torch.allclose(last, hidden_states[-1][0], atol=0.1)


def test_sampled_sequences_get_their_own_traces_that_end_with_them(model, bundle):
    torch.manual_seed(1)
    with lrs.steer(model, bundle, mode="score") as run:
        output = model.generate(
            IDS, do_sample=True, num_return_sequences=8, max_new_tokens=30, eos_token_id=[*range(1, 9)]
        )
    assert len({len(trace.reward) for trace in run.traces}) > 2
    for row, trace in zip(output[:, len(PROMPT) :].tolist(), run.traces, strict=True):
        length = next((index for index, token in enumerate(row) if 1 <= token < 9), 29)
        expected = lrs.score(model, bundle, PROMPT + row, len(PROMPT)).reward[:length]
        assert trace.reward == pytest.approx(expected.tolist(), abs=1e-4)


def test_confidence_is_read_before_temperature(model, bundle):
    with lrs.steer(model, bundle) as run:
        model.generate(IDS, max_new_tokens=16, do_sample=True, temperature=0.01, top_k=1)
    assert_same(run.traces[0], tiny.solo(model, bundle, PROMPT, 16)[1])


def test_one_token_prefill_chunk_is_not_steered(model, bundle):
    tokens, expected = tiny.solo(model, bundle, PROMPT, 16, reward_threshold=1)
    with lrs.steer(model, bundle, reward_threshold=1) as run:
        assert new_tokens(model.generate(IDS, prefill_chunk_size=3, **GREEDY)) == tokens
    assert_same(run.traces[0], expected)


def test_streaming_thread_stays_steered_when_the_block_ends_first(model, bundle):
    tokenizer = tiny.tokenizer()
    tokens, expected = tiny.solo(model, bundle, PROMPT, 60)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with lrs.steer(model, bundle) as run:
        late = model.generate
        options = {"max_new_tokens": 60, "do_sample": False, "streamer": streamer}
        threading.Thread(target=model.generate, args=(IDS,), kwargs=options).start()
        first = next(streamer)
    assert first + "".join(streamer) == tokenizer.decode(tokens)
    assert_same(run.traces[0], expected)
    with pytest.raises(lrs.LRSError, match="had ended"):
        late(IDS, **GREEDY)


def test_pipeline_is_steered(model, bundle):
    tokenizer = tiny.tokenizer()
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    with lrs.steer(model, bundle) as run:
        answers = generator(["ab", "cde"], return_full_text=False, **GREEDY)
    for text, answer, trace in zip(["ab", "cde"], answers, run.traces, strict=True):
        tokens, expected = tiny.solo(model, bundle, tokenizer.encode(text), 16)
        assert answer[0]["generated_text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        assert_same(trace, expected)


def test_compiled_static_cache_follows_the_block_in_and_out(model, bundle):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    compile_config._compile_all_devices = True
    options = GREEDY | {"cache_implementation": "static", "compile_config": compile_config}
    model.generation_config.update(**options)
    stock = model.generate(IDS)
    other = tiny.bundle(model, layer=2, seed=1)

    frames = []
    for chosen, settings in ((bundle, {}), (bundle, {"step_size": 0.3}), (other, {})):
        tokens, expected = by_definition(model, replace(chosen, settings=chosen.settings.updated(settings)), PROMPT, 16)
        with lrs.steer(model, chosen, **settings) as run:
            assert new_tokens(model.generate(IDS)) == tokens != new_tokens(stock)
        assert_same(run.traces[0], expected)
        frames.append(len(graphs))

    assert torch.equal(model.generate(IDS), stock)
    assert 1 < frames[0] <= frames[1] < frames[2]
    # Torch 2.11, which some GPU machines have, drops a graph once the wrapper that it was traced through is freed.
    assert frames[0] == frames[1] or torch.__version__ < "2.14"


def test_peft_model_is_steered(model, bundle):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    tokens, trace = tiny.solo(wrapped, bundle, PROMPT, 16)
    with torch.no_grad():
        merged_tokens, expected = by_definition(wrapped.merge_and_unload(), bundle, PROMPT, 16)
    assert tokens == merged_tokens
    assert_same(trace, expected)


def test_model_split_over_devices_is_steered(tmp_path):
    model = tiny.saved_model(tmp_path)
    bundle = tiny.bundle(model)
    rest = 0 if torch.cuda.is_available() else "cpu"
    places = {name: rest for name in ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")}
    places |= {f"model.layers.{index}": "disk" if index == 1 else rest for index in range(tiny.LAYERS)}
    split = AutoModelForCausalLM.from_pretrained(str(tmp_path), device_map=places, offload_folder=tmp_path / "offload")
    hooked_forward = split.model.layers[1].forward
    with lrs.steer(split, bundle) as run:
        output = split.generate(IDS.to(split.device), **GREEDY)
    tokens, expected = tiny.solo(model, bundle, PROMPT, 16)
    assert new_tokens(output) == tokens and split.model.layers[1].forward is hooked_forward
    assert_same(run.traces[0], expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"assistant_model": tiny.model()}, "assisted generation"),
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "paged"}, "continuous batching"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"custom_generate": print}, "custom_generate"),
    ],
)
def test_decoding_that_would_bypass_the_step_is_refused(model, bundle, options, cause):
    with lrs.steer(model, bundle), pytest.raises(lrs.LRSError, match=cause):
        model.generate(IDS, **GREEDY, **options)


def test_own_loops_and_nested_blocks_are_refused(model, bundle):
    early = model.generate
    with lrs.steer(model, bundle):
        for call in (lambda: model(IDS), lambda: early(IDS, **GREEDY)):
            with pytest.raises(lrs.LRSError, match="inside the block"):
                call()
        with pytest.raises(lrs.LRSError, match="nested"), lrs.steer(model, bundle):
            pass


def test_an_exception_leaves_the_model_as_it_was(model, bundle):
    def interrupt(ids, scores):
        if ids.shape[1] > 10:
            raise KeyboardInterrupt
        return scores

    stock = model.generate(IDS, **GREEDY)
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(KeyboardInterrupt), lrs.steer(model, bundle):
        model.generate(IDS, logits_processor=[interrupt], **GREEDY)
    assert [set(vars(module)) for module in model.modules()] == before
    assert torch.equal(model.generate(IDS, **GREEDY), stock)


def test_another_model_is_refused_and_another_name_is_a_warning(model, bundle):
    for other in (tiny.model("qwen2"), tiny.model(hidden_size=32), tiny.model(num_hidden_layers=3)):
        with pytest.raises(lrs.LRSError, match="lrs fit --model"), lrs.steer(other, bundle):
            pass
    model.config.name_or_path = "a/copy"
    with pytest.warns(lrs.LRSWarning, match="a/copy"), lrs.steer(model, bundle):
        pass
