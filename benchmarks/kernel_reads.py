"""Run the step's launches in Triton's interpreter, and count the distinct bytes that each program loads at batch 1.

TRITON_INTERPRET=1 python -m benchmarks.kernel_reads
"""

from __future__ import annotations

import argparse
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder

from benchmarks.timing import show
from lrs.core.network import Network
from lrs.core.settings import Settings
from lrs.core.site import Site, build_step
from tests.synthetic import RECIPES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def launches(network: Network, dtype: str, has_residual: bool) -> list[Any]:
    """Those of one row that fires and takes one step."""
    site, hidden = Site(network, torch.device("cpu"), 1), torch.ones(1, len(network.sae.mean), dtype=DTYPES[dtype])
    site.settings[:] = torch.tensor(Settings().row())
    step: Any = build_step(network, hidden.device, "triton", 1)
    residual = hidden.clone() if has_residual else None
    return list(step.launches(hidden, residual, site.settings, site.confidence, site.results, site.kept, site.pushes))


def most_bytes(launch: Any) -> int:
    loads: dict[tuple[int, ...], dict[int, list[np.ndarray]]] = {}
    plain_load = interpreter_builder.create_masked_load

    def counted_load(pointers: Any, mask: Any, *others: Any) -> Any:
        by_size = loads.setdefault(interpreter_builder.grid_idx, {})
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        by_size.setdefault(pointers.get_element_ty().primitive_bitwidth // 8, []).append(addresses)
        return plain_load(pointers, mask, *others)

    def distinct(addresses: list[np.ndarray]) -> int:
        return int(np.count_nonzero(np.diff(np.sort(np.concatenate(addresses)), prepend=0)))

    with patch.object(interpreter_builder, "create_masked_load", counted_load):
        launch.kernel[launch.grid](*launch.arguments, **launch.options)
    return max(sum(size * distinct(found) for size, found in program.items()) for program in loads.values())


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--hidden", type=int, default=3584)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--plain", action="store_true", help="a state with no separate residual")
    return parser


def main() -> None:
    options = case_parser(__doc__).parse_args()
    for recipe, make in RECIPES.items():
        for dtype in options.dtypes:
            counts = [most_bytes(launch) for launch in launches(make(options.hidden), dtype, not options.plain)]
            show(recipe=recipe, dtype=dtype, launches=len(counts), most_bytes_per_program=max(counts))


if __name__ == "__main__":
    main()
