"""Pipeline parallelism: results travel to the last stage beside the hidden states.

Nothing travels back this way. Verdicts and confidence reach the earlier stages through the scheduler.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from lrs.engines.vllm import KEY, entries, hooks


class Relay:
    """Made before the model is loaded, when the stages agree on what they send."""

    def __init__(self, worker: Any) -> None:
        self.worker, runner = worker, worker.model_runner
        self.outgoing = torch.zeros(runner.max_num_tokens, entries.COLUMNS, dtype=torch.float32, device=runner.device)
        self.incoming: Tensor | None = None
        if runner.pp_handler is not None:
            hooks.wrap(runner.pp_handler, "allocate_intermediate_tensors", self._allocate)
            hooks.wrap(runner.pp_handler, "send_positions", self._send)

    def results(self) -> Tensor:
        """Of this stage and those before it."""
        rows = self.worker.lrs_rows
        if self.incoming is None:
            return rows.after_forward()
        return rows.after_forward(self.incoming[: len(rows.batch.logits_indices)].clone())

    def _allocate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(*args, **kwargs)
        tensors[KEY] = self.incoming = torch.zeros_like(self.outgoing)
        return tensors

    def _send(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.worker.lrs_rows.batch is not None:
            table = self.results()
            self.outgoing[: len(table)] = table
        return IntermediateTensors(original(*args, **kwargs).tensors | {KEY: self.outgoing})
