"""MaR with TRL. Serve the judge first: it also writes each problem's knowledge units.

accelerate launch examples/train_mar.py --model MODEL --problems FILE --judge JUDGE --engine URL --out DIR
python examples/train_mar.py --smoke --out DIR
"""

import argparse
from pathlib import Path

import smoke
from accelerate import PartialState
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from lrs.engines.options import EngineOptions
from lrs.engines.resumable import ResumableEngine
from lrs.engines.session import Session
from lrs.rl import mar
from lrs.rl.completions import with_reasoning_marks
from lrs.tasks.problems import read_problems

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=smoke.MODEL)
parser.add_argument("--judge", default=smoke.MODEL, help="the frozen model")
parser.add_argument("--engine", default="hf", help="hf, or the URL of the judge's server")
parser.add_argument("--out", required=True, type=Path)
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("--problems")
source.add_argument("--smoke", action="store_true", help="a few steps on a CPU, on made-up problems")
options = parser.parse_args()

config = GRPOConfig(
    str(options.out), **mar.DAPO | (smoke.SETTINGS if options.smoke else {"max_completion_length": 2048})
)
engine = EngineOptions(options.engine, device=str(config.device))
problems = smoke.problems() if options.smoke else read_problems(options.problems)
with PartialState().main_process_first():  # the other processes then find the units on disk
    writer = ResumableEngine(Session(options.judge, engine=options.engine), options.out / "units")
    rows = mar.scaffold_rows(writer, problems, 64 if options.smoke else 400)
    writer.close()

tokenizer = AutoTokenizer.from_pretrained(options.model)
terms = mar.MaR(engine.open(options.judge)).rewards
rewards = [with_reasoning_marks(term, tokenizer, config.chat_template_kwargs) for term in terms]
trainer = GRPOTrainer(options.model, rewards, config, train_dataset=Dataset.from_list(rows))
trainer.train()
trainer.save_model()
