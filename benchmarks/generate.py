"""Steered `generate()` beside plain `generate()`, with every row firing and confidence computed.

`gated` is the same behind a scope gate that lets every prompt in.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import lrs
from benchmarks.timing import in_turns, microseconds, ratio, show, show_machine
from lrs.core.scope import ScopeGate
from lrs.engines.hf.steer import _Call

STEER = {"mode": "steer", "reward_threshold": 1, "confidence_threshold": 0.72}
SETTINGS = {"steer": STEER | {"scope": "all"}, "gated": STEER | {"scope": "auto"}, "off": {"mode": "off"}}


def time_our_hooks(seconds: list[float]) -> None:
    """Whole runs vary by more than steering costs, so also time all that we add to each token."""

    def timed(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    for name in ("after_layer", "see_raw_logits", "after_token", "traces"):
        setattr(_Call, name, timed(getattr(_Call, name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="smollm2-360m")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    bundle = lrs.load(options.bundle)
    bundle = replace(bundle, scope_gate=ScopeGate(torch.ones(bundle.model.hidden_size), torch.tensor(-1e30)))
    model = AutoModelForCausalLM.from_pretrained(bundle.model.id).to("cuda" if torch.cuda.is_available() else "cpu")
    show_machine()

    def run(batch: int, name: str) -> Callable[[], object]:
        # A one-token prompt, so that nearly all of the time is decoding.
        ids = torch.arange(100, 100 + batch, device=model.device)[:, None]
        arguments = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens, "do_sample": False}

        def steered() -> None:
            with lrs.steer(model, bundle, **SETTINGS[name]):
                model.generate(ids, **arguments)

        return steered if name in SETTINGS else lambda: model.generate(ids, **arguments)

    time_our_hooks(in_hooks := [])
    for batch in options.batches:
        times = in_turns({name: run(batch, name) for name in ("steer", "gated", "plain", "off")}, options.rounds)
        ratios = {f"{name}_over_plain": ratio(times, name, "plain") for name in SETTINGS}
        ratios["gated_over_steer"] = ratio(times, "gated", "steer")
        for name in SETTINGS if model.device.type == "cpu" else ():  # a GPU's work outlasts the calls
            in_hooks.clear()
            spent = in_turns({name: run(batch, name)}, rounds=1)[name][0]
            ratios[f"{name}_share_in_hooks"] = round(sum(in_hooks) / 2 / spent, 4)  # one more round warms up
        show(batch=batch, tokens=options.tokens, **microseconds(times), **ratios)


if __name__ == "__main__":
    main()
