"""Fit a bundle on a list of problems, see whether it helps, and steer with it. Minutes on a CPU."""

import random

from transformers import AutoModelForCausalLM, AutoTokenizer

import lrs

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
pairs = random.Random(0).sample([(a, b) for a in range(2, 40) for b in range(2, 40)], 500)
rows = [{"problem": f"Add {a} to {b}.", "answer": a + b, "solution": f"{a} + {b} = {a + b}"} for a, b in pairs]

bundle = lrs.fit(model, rows[:400], solutions=rows[:400], out="sums", max_tokens=48, voting="none")
report = lrs.evaluate(bundle, rows[400:], model=model, arms=["steered"], max_tokens=48)
print(report, f"\ngain: {report.arms['steered'].gain:+.0%}")

chat = [{"role": "user", "content": "Add 17 to 25."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
with lrs.steer(model, bundle, mode="steer") as run:
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48)[0]), run.traces[0].score)
