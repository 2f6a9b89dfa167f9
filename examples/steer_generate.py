"""Steer your own call to `generate()`, and read each sequence's trace."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import lrs

bundle = lrs.load("smollm2-360m")
model = AutoModelForCausalLM.from_pretrained(bundle.model.id)
tokenizer = AutoTokenizer.from_pretrained(bundle.model.id, padding_side="left")
questions = ["Mia has 14 shells and finds 9 more. How many has she now?", "How many eggs fill 7 boxes of 6?"]
chats = [[{"role": "user", "content": question}] for question in questions]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

with lrs.steer(model, bundle) as run:
    output = model.generate(**inputs, max_new_tokens=64)

answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
for answer, trace in zip(answers, run.traces, strict=True):
    print(f"{answer}\nscore {trace.score:.2f}, {sum(trace.steered)} of {len(trace.steered)} tokens steered\n")
