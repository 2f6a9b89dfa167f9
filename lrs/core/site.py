"""The op that every engine calls, and the fixed buffers behind it."""

from __future__ import annotations

import importlib.util
import os
import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

from lrs.core.network import Network, Step, moved
from lrs.core.self_check import CHECKED_ROWS, check_kernel, probes
from lrs.errors import LRSError
from lrs_kernels.layout import MAX_LATENTS, RESULT_COLUMNS, SETTING_COLUMNS

NOT_RUN = -1
"""no result has this value, so an engine can write it to learn whether the op runs"""
CACHED_ROWS = 4
"""of logits, whose softmax stays in a CPU's cache"""

_sites: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()
_checked_builds: set[tuple[str, int, torch.device, torch.dtype]] = set()


def choose_backend(device: torch.device) -> str:
    """`triton` on a GPU that has it, else `torch`. `LRS_BACKEND` overrides the choice."""
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    backend = os.environ.get("LRS_BACKEND") or ("triton" if has_triton else "torch")
    if backend not in ("triton", "torch"):
        raise LRSError(f"LRS_BACKEND must be triton or torch; got {backend!r}")
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise LRSError(f"LRS_BACKEND=triton needs a GPU or TRITON_INTERPRET=1; the model is on {device}")
    return backend


def build_step(network: Network, device: torch.device, backend: str, rows: int) -> Step:
    """The step for up to `rows` rows a call."""
    network = moved(network, device)
    if backend == "torch":
        return network.step
    from lrs_kernels.layout import pack
    from lrs_kernels.step import FusedStep

    sae, reward = network.sae, network.reward
    packed = pack(
        mean=sae.mean,
        encoder=sae.encoder * sae.input_scale,
        encoder_bias=sae.folded_bias,
        threshold=sae.threshold,
        most_active=sae.most_active,
        decoder=network.decoder,
        input_norm=reward.input_norm,
        layers=reward.layers,
        value=reward.value,
        value_bias=reward.value_bias,
        guide=reward.guide,
        least_gradient=network.least_gradient,
    )
    return FusedStep(packed, rows, sae.unit_norm, network.relative, network.gradient_floor)


def top_probability(logits: Tensor) -> Tensor:
    """Confidence: the top softmax probability of each row of raw logits, in fp32."""
    if choose_backend(logits.device) == "triton":
        from lrs_kernels.confidence import top_probability as fused

        return fused(logits)
    parts = logits.split(CACHED_ROWS) if logits.is_cpu else [logits]
    return torch.cat([part.softmax(-1, dtype=torch.float32).amax(-1) for part in parts])


class Site:
    """One network at one layer, with a row of settings, confidence and results for each token.

    The buffers never move and compiled graphs hold only `key`, so a captured graph sees
    whatever the engine last wrote here. Rows in the mode `KEEP` leave their state in `kept`.
    A row that pushes features names its row of `pushes`, whose first stays zero.

    On a GPU, the kernel is first checked on states of type `dtype`, or of every type if none is given.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        rows: int,
        key: str | None = None,
        kept_rows: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.network = network
        self.backend = choose_backend(device)
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.step = build_step(network, device, self.backend, rows)
            self.settings = torch.zeros(rows, SETTING_COLUMNS, dtype=torch.float32, device=device)
            self.confidence = torch.ones(rows, dtype=torch.float32, device=device)
            self.results = torch.zeros(rows, RESULT_COLUMNS, dtype=torch.float32, device=device)
            self.kept = torch.zeros(max(kept_rows, 1), len(network.sae.mean), dtype=torch.float32, device=device)
            self.pushes = self.kept.new_zeros(1 + len(self.kept), MAX_LATENTS)
        if self.backend == "triton" and device.type == "cuda":
            for state_type in [dtype] if dtype else [torch.bfloat16, torch.float16, torch.float32]:
                build = repr(network.description()), len(network.sae.mean), device, state_type
                if build not in _checked_builds:
                    for probe in probes(network):
                        check_kernel(build_step(probe, device, self.backend, CHECKED_ROWS), probe, device, state_type)
                    _checked_builds.add(build)
        self.key = key or uuid.uuid4().hex
        _sites[self.key] = self

    def serves(self, network: Network, device: torch.device, rows: int) -> bool:
        same_place = self.settings.device == device and self.backend == choose_backend(device)
        return same_place and self.network is network and rows <= len(self.settings)


def split_output(output: Any, has_residual: bool = False) -> tuple[Tensor, Tensor | None]:
    """`(hidden, residual)` of a decoder layer's output, whose state is their sum."""
    if isinstance(output, Tensor):
        return output, None
    return output[0], output[1] if has_residual and len(output) > 1 else None


def _step(hidden: Tensor, residual: Tensor | None, key: str) -> None:
    site = _sites[key]
    # Flattened in here: outside the op, Inductor would copy the state to make the view.
    width = site.network.sae.mean.numel()
    if hidden.shape[-1] != width or (residual is not None and residual.shape != hidden.shape):
        raise LRSError(f"the steered layer's output has shape {tuple(hidden.shape)}, which is not one state a token")
    flat = hidden.reshape(-1, width)
    rows = len(flat)
    if rows > len(site.settings):
        raise LRSError(f"the steered layer got {rows} rows, but at most {len(site.settings)} were expected")
    if residual is not None:
        residual = residual.reshape(-1, width)
    site.step(flat, residual, site.settings[:rows], site.confidence[:rows], site.results[:rows], site.kept, site.pushes)
    if flat.data_ptr() != hidden.data_ptr():
        hidden.copy_(flat.view_as(hidden))


_library = torch.library.Library("lrs", "DEF")
_library.define("step(Tensor(a!) hidden, Tensor? residual, str key) -> ()")
_library.impl("step", _step, "CompositeExplicitAutograd")
torch.library.register_fake("lrs::step", lambda hidden, residual, key: None, lib=_library)
