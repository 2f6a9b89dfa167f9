"""What the step, and the confidence, add to a CUDA graph, beside the same maths under `torch.compile`.

States are bf16 and have a residual, as in vLLM. The rival has bf16 weights, and no gate to read.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.step import HIDDEN, STEP_SIZE, masked_step
from benchmarks.timing import added_in_graph, in_turns, microseconds, ratio, show, show_machine
from lrs.core.network import moved
from lrs.core.settings import Settings
from lrs.core.site import Site, top_probability
from tests.synthetic import RECIPES

DEVICE = torch.device("cuda", 0)
VOCABULARY = 152_064
CASES = {"default": (1, 16, 64, 256), "sparse": (1, 16, 64, 256), "widest": (1, 256), "paper": (1, 256)}
MOSTLY_OFF = ((1, 0), (256, 0), (8192, 0), (8192, 64), (8192, 8192))


@functools.cache
def other_weights() -> Tensor:
    """Reading these leaves nothing of ours in the L2 cache, as a model's layers do."""
    return torch.randn(torch.cuda.get_device_properties(DEVICE).L2_cache_size, device=DEVICE)


class Case:
    def __init__(self, recipe: str, rows: int, steered: int, steps: int) -> None:
        self.site = Site(RECIPES[recipe](HIDDEN), DEVICE, rows, dtype=torch.bfloat16)
        self.site.settings[:steered] = torch.tensor(Settings(step_size=STEP_SIZE, steps=steps).row())
        self.source = torch.randn(2, rows, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
        self.states = self.source.clone()
        self.hidden, self.residual = self.states.unbind()

    def step(self) -> None:
        torch.ops.lrs.step(self.hidden, self.residual, self.site.key)

    def warm(self) -> None:
        torch.neg(self.source, out=self.states)

    def cold(self) -> None:
        other_weights().sum()
        self.warm()


def compiled(call: Callable[[], object], mode: str) -> Callable[[], object]:
    call()  # fills the network's cached properties, which would else be compiled in
    torch.compiler.reset()
    return torch.compile(call, dynamic=False, mode=mode)


def time_step(recipe: str, batch: int, mode: str) -> None:
    steps = 2 if recipe == "paper" else 1
    case = Case(recipe, batch, batch, steps)
    network, hidden, residual = moved(case.site.network, DEVICE, torch.bfloat16), case.hidden.clone(), case.residual
    rivals = {"lrs": case.step, "compiled": compiled(lambda: masked_step(network, hidden, steps, residual), mode)}

    def fresh(before: Callable[[], None]) -> Callable[[], object]:
        return lambda: (before(), torch.neg(case.source[0], out=hidden))

    figures: dict[str, float] = {}
    for cache, before in (("cold", case.cold), ("warm", case.warm)):
        times = added_in_graph(rivals, fresh(before))
        figures |= {f"{cache}_{name}": value for name, value in microseconds(times).items()}
        figures[f"{cache}_speedup"] = round(ratio(times, "compiled", "lrs"), 2)
    eager = microseconds(in_turns({"uncaptured_lrs": case.step}, rounds=5, calls=50))
    show(recipe=recipe, steps=steps, batch=batch, **figures, **eager)


def time_rows(rows: int, steered: int, steps: int = 1) -> None:
    case = Case("default", rows, steered, steps)
    show(rows=rows, steered=steered, steps=steps, **microseconds(added_in_graph({"cold_lrs": case.step}, case.cold)))


def time_confidence(batch: int) -> None:
    logits = torch.randn(batch, VOCABULARY, device=DEVICE, dtype=torch.bfloat16)
    rivals = {
        "confidence": lambda: top_probability(logits),
        "softmax": lambda: logits.softmax(-1, dtype=torch.float32).amax(-1),
    }
    show(batch=batch, **microseconds(added_in_graph(rivals, logits.neg_)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="default", help="of torch.compile, such as max-autotune-no-cudagraphs")
    parser.add_argument("--recipes", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    show_machine()
    for recipe in options.recipes:
        for batch in CASES[recipe]:
            time_step(recipe, batch, options.mode)
    for rows, steered in MOSTLY_OFF:
        time_rows(rows, steered)
    time_rows(1, 1, steps=2)
    for batch in (1, 64, 256):
        time_confidence(batch)


if __name__ == "__main__":
    main()
