"""The plugin's own host work in vLLM: per decode step, and at start-up without the flag.

The step's parts run on vLLM's own record types, without a model. Confidence is left out: it is device work.
"""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
from array import array
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

from benchmarks.timing import in_turns, microseconds, ratio, show, show_machine
from lrs.core.scope import ScopeGate
from lrs.core.settings import Settings
from lrs.core.site import Site
from lrs.core.trace import Scorer
from lrs.engines.vllm.catalog import Choice, Served
from lrs.engines.vllm.frontend import Record, receive
from lrs.engines.vllm.rows import Rows
from lrs.engines.vllm.scheduler import deliver
from tests.synthetic import default_network

# What a server has imported anyway, then all that the plugin does there without the flag.
START_UP = """
import time, vllm.entrypoints.cli.serve, vllm.entrypoints.launchers.app, vllm.v1.engine.async_llm
started = time.perf_counter()
from lrs.engines.vllm import plugin
plugin.register()
plugin._create_engine_config(lambda arguments: None, type("Arguments", (), {"additional_config": {}}))
print(time.perf_counter() - started)
"""


def running(count: int, history: int, gate: ScopeGate | None = None) -> tuple[Rows, Any, Choice]:
    choice = Choice(0, Served("default", "", "", 0, Settings(), Scorer(), bool(gate)), Settings(), False)
    rows, slots = Rows([Site(default_network(64), torch.device("cpu"), count)], [gate], count), np.arange(count)
    for slot in range(count):
        rows.admit(slot, choice, 10, ())
    ids = [f"chatcmpl-{index:032x}" for index in range(count)]
    batch = SimpleNamespace(
        req_ids=ids,
        idx_mapping_np=slots,
        idx_mapping=torch.arange(count),
        logits_indices=torch.arange(count),
        query_start_loc_np=np.arange(count + 1, dtype=np.int32),
        num_computed_tokens_np=np.full(count, 10 + history, dtype=np.int32),
        num_scheduled_tokens=np.ones(count, dtype=np.int32),
        num_tokens_after_padding=count,
    )
    return rows, batch, choice


def worker_step(rows: Rows, batch: Any, confidence: torch.Tensor) -> tuple[list[str], list[int]]:
    rows.before_forward(batch)
    return batch.req_ids, rows.after_forward(confidence).tolist()


def time_step(count: int, history: int) -> None:
    rows, batch, choice = running(count, history)
    ids = batch.req_ids
    requests = {name: SimpleNamespace(lrs_history=array("q", [0] * history)) for name in ids}
    states = {name: SimpleNamespace(lrs_record=Record(choice, array("q", [0] * history))) for name in ids}
    outputs = EngineCoreOutputs(outputs=[EngineCoreOutput(name, [5]) for name in ids])
    worker = functools.partial(worker_step, rows, batch, torch.rand(count))
    entries = worker()
    deliver(entries, {0: outputs}, requests)
    carried = outputs.outputs[0].kv_transfer_params

    def front_end() -> None:
        outputs.outputs[0].kv_transfer_params = carried
        receive(outputs.outputs, states)

    parts = {"worker": worker, "scheduler": lambda: deliver(entries, {0: outputs}, requests), "front_end": front_end}
    times = microseconds(in_turns(parts, rounds=21, calls=50))
    show(requests=count, history=history, **times, total_us=round(sum(times.values()), 1))


def time_gate(count: int) -> None:
    """The worker's step: with no scope gate, once the gate's verdicts are in, and while all of them are awaited."""
    gate, steps = ScopeGate(torch.ones(64), torch.tensor(0.0)), {}
    for name in ("no_gate", "decided", "awaited"):
        rows, batch, _ = running(count, 16, None if name == "no_gate" else gate)
        for slot in range(count if name == "decided" else 0):
            rows.settle(slot, True)
        steps[name] = functools.partial(worker_step, rows, batch, torch.rand(count))
    times = in_turns(steps, rounds=41, calls=50)
    show(requests=count, **microseconds(times), decided_over_no_gate=ratio(times, "decided", "no_gate"))


def main() -> None:
    show_machine()
    time_gate(256)
    for count, history in ((16, 16), (256, 16), (256, 32_000), (1024, 16)):
        time_step(count, history)
    runs = [subprocess.check_output([sys.executable, "-c", START_UP]).split()[-1] for _ in range(3)]
    show(start_up_without_flag_ms=round(1000 * statistics.median(map(float, runs)), 1))


if __name__ == "__main__":
    main()
