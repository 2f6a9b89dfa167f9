import pytest
import torch

import lrs
from lrs.core.prompt import PromptStyle
from lrs.engines.hf.cpu import has_fast_bf16, tune_for_cpu
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.states import layer_states
from lrs.engines.protocol import Recording, Sampling
from lrs.engines.session import Session
from tests import tiny

CHATS = [PromptStyle(system="Be brief.").chat("why? " * count) for count in (9, 1, 30, 4, 2, 17, 4)]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "mixtral"])
def test_lean_loop_gives_each_prompt_its_solo_run(architecture):
    model = tiny.model(architecture)
    bundle = tiny.bundle(model)
    engine = HFEngine(model, tiny.tokenizer(), bundle, batch_size=4)

    completions = [group[0] for group in engine.generate(CHATS, Sampling(max_tokens=70), bundle.settings)]

    for chat, completion in zip(CHATS, completions, strict=True):
        tokens, trace = tiny.solo(model, bundle, chat.token_ids(engine.tokenizer), 70)
        assert completion.token_ids == tokens and completion.truncated == (tokens[-1] != tiny.EOS)
        assert completion.steering["steered"] == trace.steered
        assert completion.steering["reward"] == pytest.approx(trace.reward, abs=1e-3)
    assert len({completion.tokens for completion in completions}) > 1


def test_recorded_states_of_samples_equal_a_teacher_forced_pass():
    model = tiny.model()
    engine = HFEngine(model, tiny.tokenizer(), recording=Recording(2))
    sampling = Sampling(max_tokens=50, temperature=1, top_p=0.95, samples=3, seed=5)
    groups = engine.generate(CHATS, sampling)
    for completion in (completion for group in groups for completion in group):
        (states,) = layer_states(model, 2, [completion.prompt_ids + completion.token_ids])
        assert torch.allclose(completion.states, states[len(completion.prompt_ids) : -1], atol=2e-3)
    assert len({completion.text for completion in groups[0]}) == 3
    assert [c.text for c in engine.generate(CHATS, sampling)[0]] == [c.text for c in groups[0]]


def test_samples_follow_the_models_distribution():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    (group,) = HFEngine(model, tokenizer).generate(CHATS[1:2], Sampling(max_tokens=1, temperature=0.7, samples=4000))
    shares = torch.tensor([c.token_ids[0] for c in group]).bincount(minlength=len(tiny.VOCABULARY)) / 4000
    expected = (model(torch.tensor([group[0].prompt_ids])).logits[0, -1] / 0.7).softmax(-1)
    assert (shares - expected).abs().max() < 0.025


@pytest.mark.skipif(not has_fast_bf16(), reason="the CPU has no bf16 instructions")
def test_cpu_tuning_keeps_the_models_states():
    model, stock = (tiny.model(initializer_range=0.05).bfloat16() for _ in range(2))
    tune_for_cpu(model)
    for (completion,) in HFEngine(model, tiny.tokenizer(), recording=Recording(3)).generate(
        CHATS, Sampling(max_tokens=40)
    ):
        (states,) = layer_states(stock, 3, [completion.prompt_ids + completion.token_ids])
        expected = states[len(completion.prompt_ids) : -1].float()
        assert (completion.states - expected).norm() <= 0.03 * expected.norm()


def test_a_base_model_gets_a_plain_prompt():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    ids = PromptStyle("Be brief.", "Box it.").chat("1+1?").token_ids(tokenizer)
    assert tokenizer.decode(ids) == "Be brief.\n\nQuestion: 1+1?\n\nBox it.\n\nAnswer:"


def test_requests_that_cannot_be_met_are_refused():
    engine = HFEngine(tiny.model(), tiny.tokenizer())
    with pytest.raises(lrs.LRSError, match="context of 512"):
        engine.generate(CHATS, Sampling(max_tokens=500))
    with pytest.raises(lrs.LRSError, match="no bundle"):
        engine.generate(CHATS, Sampling(max_tokens=2), lrs.Settings())


def test_further_attempts_reuse_the_prompts_that_were_read_and_give_the_same_answers():
    model, widths = tiny.model(), []
    bundle = tiny.gated(model, tiny.bundle(model))
    session, asks = Session(model, tiny.tokenizer()), [CHATS, CHATS[3:0:-2], CHATS[2:3], CHATS]

    def answers():
        sampling = Sampling(30, temperature=0.7, samples=2)
        made = [session.engine(bundle).generate(chats, sampling, bundle.settings) for chats in asks]
        return [completion for groups in made for group in groups for completion in group]

    apart = answers()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, output: widths.append(output.shape[1]))
    with session.keeping_prompts():
        session.engine(bundle).generate(CHATS, Sampling(3), bundle.settings)
        assert max(widths) > 1
        widths.clear()
        shared = answers()

    assert max(widths) == 1 and {completion.in_scope for completion in shared} == {True, False}
    for one, other in zip(apart, shared, strict=True):
        assert (one.token_ids, one.in_scope) == (other.token_ids, other.in_scope)
        assert one.reward == pytest.approx(other.reward, abs=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_an_answer_of_one_token_has_the_reward_that_it_would_have_in_a_longer_one(architecture):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer()
    bundle = tiny.gated(model, tiny.bundle(model)) if architecture == "llama" else tiny.bundle(model)
    engine = HFEngine(model, tokenizer, bundle)
    lone, longer = ([c for (c,) in engine.generate(CHATS, Sampling(limit), bundle.settings)] for limit in (1, 2))
    batch = tokenizer.pad({"input_ids": [c.prompt_ids for c in lone]}, return_tensors="pt")
    with lrs.steer(model, bundle) as run:
        output = model.generate(**batch, max_new_tokens=1, do_sample=False)

    assert output.shape[1] == batch.input_ids.shape[1] + 1 and any(answer.reward for answer in lone)
    assert lrs.score(model, bundle, [5, 6, tiny.EOS], 2).score is None
    for answer, whole, trace in zip(lone, longer, run.traces, strict=True):
        assert answer.reward == pytest.approx(whole.reward, abs=1e-3) == trace.reward and not any(trace.steered)
        if answer.reward:
            scored = lrs.score(model, bundle, answer.prompt_ids + answer.token_ids, len(answer.prompt_ids))
            assert scored.score == pytest.approx(trace.score, abs=1e-3) == answer.steering["score"]
