"""The plugin's own host work in vLLM: per decode step, and at start-up without the flag.

The step's parts run on vLLM's own record types, without a model. Confidence is left out: it is device work.
"""

from __future__ import annotations

import functools
import itertools
import json
import statistics
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

from benchmarks.timing import in_turns, microseconds, ratio, show, show_machine
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.scope import ScopeGate
from lrs.core.settings import Settings
from lrs.core.site import Site
from lrs.engines.vllm import KEY, entries
from lrs.engines.vllm.plan import Choice, Plan
from lrs.engines.vllm.records import receive
from lrs.engines.vllm.rows import Rows
from lrs.engines.vllm.scheduler import deliver
from lrs.engines.vllm.slots import Slot
from lrs.engines.vllm.stages import Relay
from lrs.engines.vllm.worker import SteeringWorker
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


def running(count: int, history: int, gate: ScopeGate | None = None, per_token: bool = False) -> tuple[Any, Any]:
    """A worker, with no more of one than a decode step reads, and its batch."""
    choice, network, device = Choice(0, Settings()), default_network(64), torch.device("cpu")
    plan = Plan((choice,), None, per_token) if gate else Plan((), choice, per_token)
    bundle = Bundle(ModelInfo("", "", 64, 1), 0, network, scope_gate=gate)
    worker, seats = SteeringWorker(), np.arange(count)
    worker.model_runner = SimpleNamespace(max_num_tokens=count, device=device, pp_handler=None)
    worker.lrs_rows, worker._lrs_relay = (
        Rows([Slot(Site(network, device, count), bundle)], count, device),
        Relay(worker),
    )
    for seat in range(count):
        worker.lrs_rows.admit(seat, plan, 10)
    batch = SimpleNamespace(
        req_ids=[f"chatcmpl-{index:032x}" for index in range(count)],
        idx_mapping_np=seats,
        idx_mapping=torch.arange(count),
        expanded_idx_mapping=torch.arange(count),
        logits_indices=torch.arange(count),
        query_start_loc_np=np.arange(count + 1, dtype=np.int32),
        cu_num_logits_np=np.arange(count + 1, dtype=np.int32),
        num_computed_tokens_np=np.full(count, 10 + history, dtype=np.int32),
        num_scheduled_tokens=np.ones(count, dtype=np.int32),
        num_tokens_after_padding=count,
        num_draft_tokens=0,
    )
    return worker, batch


def worker_step(worker: Any, batch: Any, confidence: torch.Tensor | None = None) -> list[bytes]:
    worker.lrs_rows.before_forward(batch)
    worker.lrs_rows.slots[0].site.results.zero_()  # in place of the op
    worker._lrs_confidence = confidence
    worker._lrs_sample(lambda: (None, None, None))
    return worker._lrs_pending.entries(batch.req_ids)


def time_step(count: int, history: int, per_token: bool = False, changing: bool = False) -> None:
    """`changing` is for a step whose requests are not the last step's."""
    worker, batch = running(count, history, per_token=per_token)
    ids = batch.req_ids
    requests, states = (
        entries.Histories({name: SimpleNamespace(lrs_history=bytearray(history * entries.SIZE)) for name in ids})
        for _ in range(2)
    )
    outputs = EngineCoreOutputs(outputs=[EngineCoreOutput(name, [5]) for name in ids])
    confidence = torch.rand(count) if per_token else None
    values, copies = worker_step(worker, batch, confidence), itertools.cycle(json.loads(json.dumps([ids, ids])))

    def step() -> None:
        if changing:
            worker.lrs_rows.steady = None
        worker_step(worker, batch, confidence)

    def scheduler() -> None:
        if changing:
            requests.forget()
        deliver(ids, values, {0: outputs}, requests)

    def front_end() -> None:
        if changing:
            states.forget()
        # Names that came from another process are equal to the last ones, but not the same objects.
        outputs.outputs[0].kv_transfer_params = {KEY: (next(copies), values)}
        receive(outputs.outputs, states)

    times = microseconds(
        in_turns({"worker": step, "scheduler": scheduler, "front_end": front_end}, rounds=21, calls=50)
    )
    show(
        requests=count,
        history=history,
        confidence=per_token,
        changing=changing,
        **times,
        total_us=round(sum(times.values()), 1),
    )


def time_gate(count: int) -> None:
    """The worker's step: with no scope gate, once the gate's verdicts are in, and while all of them are awaited."""
    gate, steps = ScopeGate(torch.ones(64), torch.tensor(0.0)), {}
    for name in ("no_gate", "decided", "awaited"):
        worker, batch = running(count, 16, None if name == "no_gate" else gate)
        for seat in range(count if name == "decided" else 0):
            worker.lrs_rows.settle(seat, 1)
        steps[name] = functools.partial(worker_step, worker, batch)
    times = in_turns(steps, rounds=41, calls=50)
    show(requests=count, **microseconds(times), decided_over_no_gate=ratio(times, "decided", "no_gate"))


def main() -> None:
    show_machine()
    time_gate(256)
    for count, history in ((16, 16), (256, 16), (256, 32_000), (1024, 16)):
        time_step(count, history)
    time_step(256, 16, per_token=True)
    for count in (16, 256, 1024):
        time_step(count, 16, changing=True)
    runs = [subprocess.check_output([sys.executable, "-c", START_UP]).split()[-1] for _ in range(3)]
    show(start_up_without_flag_ms=round(1000 * statistics.median(map(float, runs)), 1))


if __name__ == "__main__":
    main()
