"""Fit a bundle on a list of problems, see whether it helps, and steer with it. Minutes on a CPU."""

import random

from transformers import AutoModelForCausalLM, AutoTokenizer

import lrs

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
people = ["Mia", "Tom", "Ana", "Ben", "Eva", "Sam", "Ida", "Max", "Zoe", "Leo"]
cases = random.Random(0).sample([(who, a, b) for who in people for a in range(20, 60) for b in range(2, 20)], 300)
ask, solve = "{} has {} shells and loses {}. How many are left?".format, "{} has {} - {} = {} shells.".format
rows = [{"problem": ask(who, a, b), "answer": a - b, "solution": solve(who, a, b, a - b)} for who, a, b in cases]

bundle = lrs.fit(model, rows[:200], solutions=rows[:200], guide_passes=3, out="shells", max_tokens=48, voting="none")
report = lrs.evaluate(bundle, rows[200:], model=model, arms=["steered"], max_tokens=48)
print(report, f"\ngain: {report.arms['steered'].gain:+.0%}")

chat = [{"role": "user", "content": ask("Mia", 61, 19)}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
with lrs.steer(model, bundle, mode="steer") as run:
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48)[0]), run.traces[0].score)
