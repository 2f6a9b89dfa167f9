"""The kernel against the torch path, before first use: it is built anew for each GPU, driver and network."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lrs.core.network import Network, Step, moved
from lrs.core.settings import Settings
from lrs.errors import LRSError
from lrs_kernels.layout import KEEP, RESULT_COLUMNS

CONFIDENCE = 0.5
KINDS = [
    Settings(step_size=0.2, reward_threshold=0, confidence_threshold=0.6).row(),
    Settings(step_size=0.1, steps=2, features="0:1").row(),
    Settings(reward_threshold=0, confidence_threshold=0.4).row(),
    Settings(mode="score").row(),
    Settings(mode="off").row(),
    (KEEP, 0, 0, 0, 0, 0),
]
COPIES = 7
CHECKED_ROWS = COPIES * len(KINDS)
REWARD_TOLERANCE, CORRECTION_TOLERANCE = 0.01, 0.1


def probes(network: Network) -> list[Network]:
    """Networks of the same build, whose `least_gradient` no row is near: rounding could rightly tip such a row."""
    return [replace(network, least_gradient=least) for least in ((1e-30, 1e30) if network.least_gradient else (0.0,))]


def _captured(call: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if device.type != "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        return call
    call()  # compiles, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which empties the allocator's cache and forbids other threads' GPU work.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            call()
        finally:
            graph.capture_end()
    return graph.replay


def _inputs(network: Network, dtype: torch.dtype) -> list[Tensor]:
    """The step's arguments, with states of the size that the SAE expects."""
    sae, limit = network.sae, torch.finfo(dtype).max
    noise = torch.randn(2, CHECKED_ROWS, len(sae.mean), generator=torch.Generator().manual_seed(0), device="cpu")
    hidden, residual = normalize(noise.float(), dim=-1) / (1 if sae.unit_norm else sae.input_scale)
    settings = hidden.new_tensor(KINDS * COPIES)
    settings[settings[:, 0] == KEEP, 1] = hidden.new_tensor(range(COPIES))
    # A small first part, so that its rounding does not hide the correction.
    states = [part.clamp(-limit, limit).to(dtype) for part in (hidden / 16, residual + sae.mean)]
    outputs = hidden.new_ones(CHECKED_ROWS, RESULT_COLUMNS), hidden.new_zeros(COPIES, len(sae.mean))
    pushes = torch.stack([sae.dense({}), sae.dense({int(sae.feature_ids[-1]): 0.1})])
    return [*states, settings, hidden.new_full((CHECKED_ROWS,), CONFIDENCE), *outputs, pushes]


def _typical(values: Tensor) -> Tensor:
    """The median of each kind of row: rounding can tip a ReLU or a threshold, and so rightly change a few rows."""
    return values.view(COPIES, len(KINDS)).median(0).values


@torch.inference_mode()
def check_kernel(step: Step, network: Network, device: torch.device, dtype: torch.dtype) -> None:
    """On a GPU, the step is captured with every row off and then replayed, as a server does."""
    network = moved(network, "cpu")
    inputs = _inputs(network, dtype)
    buffers = [torch.zeros_like(tensor, device=device) for tensor in inputs]
    replay = _captured(lambda: step(*buffers), device)
    for _ in range(2):  # the second run meets whatever the first left behind
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        replay()
    hidden, *_, results, kept, _ = (buffer.cpu().float() for buffer in buffers)

    before = inputs[0].to(torch.float32, copy=True)
    network.step(*inputs)
    expected, *_, expected_results, expected_kept, _ = (tensor.float() for tensor in inputs)
    steered, precision = expected_results[:, 1].bool(), torch.finfo(dtype)
    rounding = precision.eps * (expected.abs() + precision.tiny).norm(dim=1)
    allowed = CORRECTION_TOLERANCE * (expected - before).norm(dim=1) + rounding
    agrees = {
        "rewards": (_typical((results - expected_results)[:, 0].abs()) <= REWARD_TOLERANCE).all(),
        "gates": torch.equal(results[:, 1], expected_results[:, 1]),
        "corrections": (_typical((hidden - expected).norm(dim=1) - allowed) <= 0).all(),
        "rows that must not change": torch.equal(hidden[~steered], before[~steered]),
        "kept states": torch.equal(kept, expected_kept),
    }
    if wrong := [name for name, right in agrees.items() if not right]:
        raise LRSError(
            f"the steering kernel disagrees with the torch path on {device} in {dtype}, in its {', '.join(wrong)}. "
            "Please report this with your GPU and Triton version. LRS_BACKEND=torch avoids the kernel, "
            "but cannot run in a CUDA graph"
        )
