"""Fit a bundle on a list of problems, see whether it helps, and steer with it. Minutes on a CPU."""

import random

from transformers import AutoModelForCausalLM, AutoTokenizer

import lrs

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
pairs = random.Random(0).sample([(a, b) for a in range(20, 60) for b in range(2, 20)], 400)
ask, solve = "Mia had {} shells, lost {}. Left?".format, "Mia has {} - {} = {} shells.".format
rows = [{"problem": ask(a, b), "answer": a - b, "solution": solve(a, b, a - b)} for a, b in pairs]

bundle = lrs.fit(model, rows[:300], solutions=rows[:300], guide_passes=2, out="shells", max_tokens=48, voting="none")
report = lrs.evaluate(bundle, rows[300:], model=model, arms=["steered"], max_tokens=48)
print(report, f"\ngain: {report.arms['steered'].gain:+.0%}")

chat = [{"role": "user", "content": ask(61, 19)}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
with lrs.steer(model, bundle, mode="steer") as run:
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48)[0]), run.traces[0].score)
