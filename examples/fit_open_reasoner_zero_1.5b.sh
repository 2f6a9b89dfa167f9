#!/usr/bin/env bash
# The paper's recipe for Open-Reasoner-Zero 1.5B: layer 8, 5 latents, whole traces. NOT YET RUN: it needs a GPU.
# Usage: fit_open_reasoner_zero_1.5b.sh PROBLEMS. Train on problems that you will not test on.
set -euo pipefail

lrs fit --model Open-Reasoner-Zero/Open-Reasoner-Zero-1.5B --problems "$1" --out orz-1.5b \
  --recipe paper --layer 8 --latents 5 --states-per-trace 0 --max-tokens 4000 --engine vllm

lrs eval --bundle orz-1.5b --problems math500 --max-tokens 4000 --engine vllm --out orz-1.5b.eval
