"""The README's server, whole: the shipped bundle on its real model, through the Triton kernel."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import lrs
from lrs.core.bundle_files import checksum
from tests.vllm.harness import serve

PROBLEMS = {
    "A baker packs 96 rolls into bags of 8. How many bags does she fill?": "Answer: 12",
    "Mia has 14 shells and finds 9 more. How many has she now?": "Answer: 23",
}
GENERAL = [
    "What is the capital of France?",
    "Write a Python function that checks for a palindrome.",
    "Draft a short email to cancel a dentist's appointment.",
    "Translate into French: Mia has 14 shells and finds 9 more. How many has she now?",
]
TOKENS = 32


@pytest.mark.slow
def test_one_batch_steers_the_word_problems_and_leaves_the_rest_stock(tmp_path):
    name = lrs.load(lrs.SHIPPED_BUNDLE).model.id
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": text}] for text in [*PROBLEMS, *GENERAL]]
    flags = ["--latent-steering", lrs.SHIPPED_BUNDLE, "--enforce-eager", "--max-num-batched-tokens", "128"]
    with serve(name, tmp_path, *flags, "--num-gpu-blocks-override", "32", LRS_BACKEND="triton") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

        def ask(chat):
            return client.chat.completions.create(model="tiny", messages=chat, max_tokens=TOKENS, temperature=0)

        with ThreadPoolExecutor(len(chats)) as pool:
            choices = [reply.choices[0] for reply in pool.map(ask, chats)]
        metrics = httpx.get(f"{url}/metrics").text

    labels = f'bundle="default",checksum="{checksum(lrs.SHIPPED_BUNDLE)}",mode="steer"'
    assert f"lrs_out_of_scope_total{{{labels}}} {len(GENERAL)}" in metrics
    for chat, choice in zip(chats, choices, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        stock = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
        text, result, ending = choice.message.content, choice.latent_steering, PROBLEMS.get(chat[0]["content"])
        print(chat[0]["content"], repr(text), result)
        assert (text == tokenizer.decode(stock, skip_special_tokens=True)) == (ending is None)
        assert result["in_scope"] == (result["steered_tokens"] > 0) == (result["score"] is not None) == bool(ending)
        assert text.endswith(ending or "")
