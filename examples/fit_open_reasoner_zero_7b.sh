#!/usr/bin/env bash
# The paper's recipe for Open-Reasoner-Zero 7B: layer 20, 10 latents, whole traces. NOT YET RUN: it needs a GPU.
# Usage: fit_open_reasoner_zero_7b.sh PROBLEMS. Train on problems that you will not test on.
set -euo pipefail

lrs fit --model Open-Reasoner-Zero/Open-Reasoner-Zero-7B --problems "$1" --out orz-7b \
  --recipe paper --layer 20 --latents 10 --states-per-trace 0 --max-tokens 4000 --engine vllm

lrs eval --bundle orz-7b --problems math500 --max-tokens 4000 --engine vllm --out orz-7b.eval
