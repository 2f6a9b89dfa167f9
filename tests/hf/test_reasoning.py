"""Reasoning marks, on small templates of the forms that real models have."""

from types import SimpleNamespace

import pytest
import torch

import lrs
from lrs.core.prompt import Chat, PromptStyle
from lrs.engines.hf.engine import HFEngine
from lrs.engines.protocol import Sampling
from lrs.engines.replies import read_reply, read_text, reply_ids
from lrs.engines.vllm.engine import _completion
from tests import tiny

TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
WRITES = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.thinking %}<|muse|>{{ m.thinking }}<|next|>{% endif %}"
    "{% if m.role == 'assistant' %}<|say|>{% endif %}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
FINAL_CHANNEL = "<|channel|>final<|message|>"
# A template, its special tokens, and what the model writes before and after its reasoning.
MODELS = {
    "switch": (TURNS + "a:" + OFF, [], "<think>", "</think>"),
    "opens": (TURNS + "a:<think>{{ '\n' }}", [], "", "</think>"),
    "opens with words": (TURNS + "a:<think>Well,", ["<think>", "</think>"], "", "</think>"),
    "special": (TURNS + "a:", ["<think>", "</think>"], "<think>", "</think>"),
    "magistral": (TURNS + "a:", ["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]"),
    "gemma 4": (TURNS + "a:", ["<|channel>", "<channel|>"], "<|channel>thought\n", "<channel|>"),
    "gpt-oss": (
        TURNS + "<|start|>assistant{# <|channel|> #}",
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant" + FINAL_CHANNEL,
    ),
    "only in its template": (WRITES, ["<|muse|>", "<|next|>", "<|say|>"], "<|muse|>", "<|next|><|say|>"),
    "only in its response template": (TURNS + "a:", ["<|hm|>", "<|ok|>"], "<|hm|>", "<|ok|>"),
}


def tokenizer_of(name):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, special, _, _ = MODELS[name]
    tokenizer.add_tokens(special, special_tokens=True)
    if name == "only in its response template":
        reasoning = {"open": "<|hm|>", "close_pattern": r"<\|ok\|>\s*"}
        tokenizer.response_template = {"start_anchor": "a:", "fields": {"thinking": reasoning, "content": {}}}
    return tokenizer


def prompt_of(tokenizer, **style):
    return PromptStyle(**style).chat("Does <think> open it?").token_ids(tokenizer)


@pytest.mark.parametrize("name", MODELS)
def test_every_models_marks_are_read_as_think_and_written_back(name):
    tokenizer, (_, _, opening, closing) = tokenizer_of(name), MODELS[name]
    prompt = prompt_of(tokenizer)
    whole, unclosed = tokenizer.encode(f"{opening}3? No.\n{closing}\nIt is 4."), tokenizer.encode(f"{opening}3?")

    assert read_reply(tokenizer, prompt, [*whole, tiny.EOS], True) == ("<think>3? No.\n</think>\nIt is 4.", False)
    assert read_reply(tokenizer, prompt, whole, False).truncated
    assert read_reply(tokenizer, prompt, [*unclosed, tiny.EOS], True) == ("<think>3?", True)
    for text in ("<think>3? No.\n</think>\nIt is 4.", "3? No.\n</think>\nIt is 4.", tokenizer.decode(whole)):
        assert reply_ids(tokenizer, prompt, text) == whole
    assert reply_ids(tokenizer, prompt, "<think>3?", truncated=True) == unclosed


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_with_no_reasoning_is_written_as_a_final_one(name):
    tokenizer = tokenizer_of(name)
    prompt = prompt_of(tokenizer)
    text, truncated = read_reply(tokenizer, prompt, [*reply_ids(tokenizer, prompt, "It is 4."), tiny.EOS], True)
    assert (text.removeprefix("<think></think>"), truncated) == ("It is 4.", False)


def test_a_worked_solution_has_one_opening_mark_with_its_prompt():
    for name, thinking in (("opens", None), ("switch", True), ("switch", False)):
        tokenizer = tokenizer_of(name)
        prompt = PromptStyle(thinking=thinking).chat("2+2?").token_ids(tokenizer)
        text = tokenizer.decode(prompt + reply_ids(tokenizer, prompt, "<think>\nAdd.\n</think>\n\n4"))
        assert text == f"u:2+2?\na:<think>\n{'' if thinking is False else 'Add.'}\n</think>\n\n4"


def test_a_servers_text_continues_the_reasoning_that_the_prompt_opened():
    tokenizer = tokenizer_of("opens")
    prompt = prompt_of(tokenizer)
    assert read_text(tokenizer, prompt, "So 3", stopped=True) == ("<think>So 3", True)
    assert read_text(tokenizer, prompt, "So 3</think>4", stopped=True) == ("<think>So 3</think>4", False)
    assert tokenizer.decode(reply_ids(tokenizer, prompt, "So 3", truncated=True)) == "So 3"


def test_only_the_final_channel_is_final():
    tokenizer = tokenizer_of("gpt-oss")
    aside = "<|channel|>analysis<|message|>1<|end|><|start|>assistant<|channel|>commentary<|message|>2<|end|>"
    for written, final in (
        (f"{aside}<|start|>assistant<|channel|>final <|constrain|>json<|message|>3", "3"),
        (aside, None),
        ("<|channel|>commentary<|message|>2", None),
    ):
        text, truncated = read_reply(tokenizer, prompt_of(tokenizer), [*tokenizer.encode(written), tiny.EOS], True)
        assert (None if truncated else text.partition("</think>")[2]) == final


def test_an_engine_calls_an_unclosed_reasoning_truncated_but_not_dropped():
    model = tiny.model()
    bundle = tiny.bundle(model)
    script = iter([*tiny.tokenizer().encode("So 3"), tiny.EOS])
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 99))
    engine = HFEngine(model, tokenizer_of("opens"), bundle)
    ((answer,),) = engine.generate([PromptStyle().chat("2+2?")], Sampling(20), bundle.settings)
    assert (answer.text, answer.truncated, answer.steering.get("dropped")) == ("<think>So 3", True, None)


def test_the_vllm_engine_reads_tokens_and_not_vllms_stripped_text():
    tokenizer = tokenizer_of("magistral")
    for written, expected in (("[THINK]3[/THINK]4", ("<think>3</think>4", False)), ("[THINK]3", ("<think>3", True))):
        output = SimpleNamespace(text="34", token_ids=(*tokenizer.encode(written), tiny.EOS), finish_reason="stop")
        answer = _completion(tokenizer, prompt_of(tokenizer), output)
        assert (answer.text, answer.truncated) == expected


def test_a_reply_that_a_schema_binds_comes_after_the_reasoning():
    chat = Chat(({"role": "user", "content": "2+2?"},), schema={"type": "object"})
    for name, ending in (("opens", "<think>\n</think>"), ("gpt-oss", FINAL_CHANNEL), ("switch", "a:")):
        tokenizer = tokenizer_of(name)
        prompt = chat.token_ids(tokenizer)
        assert tokenizer.decode(prompt).endswith(ending)
        assert read_reply(tokenizer, prompt, [*tokenizer.encode("{}"), tiny.EOS], True) == ("{}", False)


@pytest.mark.parametrize(
    ("template", "allowed"),
    [
        (MODELS["switch"][0], {True, False}),
        (MODELS["opens"][0], {True}),
        (MODELS["gpt-oss"][0], {True}),
        (TURNS + "a:</think>", {False}),
        (TURNS + "a:", {False}),
        (None, {False}),
        (TURNS + "{% if thinking %}Use <think>.{% endif %}a:", set()),
    ],
)
def test_a_thinking_switch_that_would_be_ignored_is_refused(template, allowed):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    for thinking in allowed:
        prompt_of(tokenizer, thinking=thinking)
    for thinking in {True, False} - allowed:
        with pytest.raises(lrs.LRSError, match="`thinking` would" if thinking else "`thinking=False` would"):
            prompt_of(tokenizer, thinking=thinking)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No such role') }}{% endif %}" + TURNS,
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
    ],
)
def test_a_system_prompt_that_the_template_refuses_or_drops_gets_a_message(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    assert prompt_of(tokenizer)
    with pytest.raises(lrs.LRSError, match="takes no system prompt"):
        prompt_of(tokenizer, system="Be brief.")


def test_a_template_that_reads_only_lists_of_parts_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(lrs.LRSError, match="leaves out a question"):
        prompt_of(tokenizer)
