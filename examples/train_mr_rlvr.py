"""MR-RLVR's two stages with TRL: process tasks first, then final answers.

accelerate launch examples/train_mr_rlvr.py --model MODEL --problems FILE --out DIR
python examples/train_mr_rlvr.py --smoke --out DIR
"""

import argparse

import smoke
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from lrs.rl import mr_rlvr
from lrs.rl.completions import with_reasoning_marks
from lrs.tasks.problems import read_problems

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=smoke.MODEL)
parser.add_argument("--out", required=True)
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("--problems", help="with worked solutions")
source.add_argument("--smoke", action="store_true", help="a few steps on a CPU, on made-up problems")
options = parser.parse_args()

problems = smoke.problems() if options.smoke else read_problems(options.problems)
tasks, skipped = mr_rlvr.process_rows(problems)
print(f"{len(tasks)} process tasks; skipped: {dict(skipped)}")
stages = {
    "process": (tasks, mr_rlvr.process_reward),
    "answer": (mr_rlvr.answer_rows(problems), mr_rlvr.answer_reward),
}

model, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
for name, (rows, reward) in stages.items():
    settings = mr_rlvr.GRPO | (smoke.SETTINGS if options.smoke else {"max_completion_length": 1024})
    config = GRPOConfig(f"{options.out}/{name}", **settings)
    marked = with_reasoning_marks(reward, tokenizer, config.chat_template_kwargs)
    trainer = GRPOTrainer(model, marked, config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    model = config.output_dir
