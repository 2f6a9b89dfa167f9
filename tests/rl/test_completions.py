import pytest

from lrs.rl.completions import with_reasoning_marks
from lrs.rl.rewards import answer_reward
from tests import tiny

CHAT = [{"role": "user", "content": "Q"}]


def as_trl_calls(reward, tokenizer, replies):
    ids = [tokenizer.encode(reply) for reply in replies]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    return reward(prompts=[CHAT] * len(ids), completions=completions, completion_ids=ids, answer=[7] * len(ids))


@pytest.mark.parametrize(("thinking", "unclosed"), [(True, 0), (False, 1)])
def test_reasoning_that_the_template_opened_earns_nothing_until_it_closes(thinking, unclosed):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}{% if enable_thinking %}<think>\n{% endif %}"
    reward = with_reasoning_marks(answer_reward, tokenizer, {"enable_thinking": thinking})
    assert as_trl_calls(reward, tokenizer, ["so 7", "so 8</think>7<eos>"]) == [unclosed, 1]
    assert reward.__name__ == "answer_reward"


def test_marks_that_are_special_tokens_still_hide_the_reasoning():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["[THINK]", "[/THINK]"]})
    replies = ["[THINK]so 7", "[THINK]so 7[/THINK] no idea<eos>", "[THINK]so 1[/THINK]7<eos>"]
    assert as_trl_calls(answer_reward, tokenizer, replies) == [1, 1, 0]
    assert as_trl_calls(with_reasoning_marks(answer_reward, tokenizer), tokenizer, replies) == [0, 0, 1]


def test_text_prompts_and_parsed_messages_need_no_tokenizer():
    prompts = ["Q <think>\n", "Reason in <think> tags. Q", CHAT]
    completions = ["so 7", "so 7", [{"role": "assistant", "reasoning_content": "so 7"}]]
    assert answer_reward(completions, [7] * 3, prompts=prompts) == [0, 1, 0]
