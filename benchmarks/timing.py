"""Timing rivals in turns within one run, so that a busy machine slows them all alike."""

from __future__ import annotations

import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch

REPEATS = 20


def in_turns(rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, list[float]]:
    """Seconds a call, for each round after one to warm up. The order flips each round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds + 1):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            for _ in range(calls):
                rivals[name]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - started) / calls)
    return {name: seconds[1:] for name, seconds in times.items()}


def captured(*calls: Callable[[], object], repeats: int = 1) -> Callable[[], None]:
    for call in calls * 2:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls * repeats:
            call()
    return graph.replay


def added_in_graph(rivals: Mapping[str, Callable[[], object]], before: Callable[[], object]) -> dict[str, list[float]]:
    """The seconds that each rival adds to a CUDA graph that runs `before` ahead of it."""
    graphs = {name: captured(before, call, repeats=REPEATS) for name, call in rivals.items()}
    times = in_turns(graphs | {"": captured(before, repeats=REPEATS)}, rounds=9, calls=3)
    return {name: [(a - b) / REPEATS for a, b in zip(times[name], times[""], strict=True)] for name in rivals}


def ratio(times: Mapping[str, list[float]], top: str, bottom: str) -> float:
    return round(statistics.median(a / b for a, b in zip(times[top], times[bottom], strict=True)), 3)


def microseconds(times: Mapping[str, list[float]]) -> dict[str, float]:
    return {f"{name}_us": round(1e6 * statistics.median(seconds), 1) for name, seconds in times.items()}


def show(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def show_machine() -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    show(device=device, threads=torch.get_num_threads(), torch=torch.__version__)
