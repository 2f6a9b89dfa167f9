"""A step's entries on their way from the worker to the scheduler."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from lrs.engines.vllm import entries
from lrs.engines.vllm.rows import BYPASSED
from lrs.errors import LRSError

_OUTPUT_FIELDS = [field.name for field in dataclasses.fields(ModelRunnerOutput)]


def bypassed(what: str) -> LRSError:
    return LRSError(
        f"vLLM ran a batch without {what}, so its text would be unsteered. Drop the flags that change how vLLM "
        "runs the model, or drop --latent-steering"
    )


@dataclasses.dataclass
class SteeredOutput(ModelRunnerOutput):
    """vLLM's class has slots, so the entries travel in a subclass."""

    lrs_entries: list[bytes] | None = None
    """in the order of `req_ids`"""
    lrs_judged: Sequence[int] = ()
    """which of the entries hold a verdict of the scope gates"""


class PendingOutput(AsyncModelRunnerOutput):
    inner: Any

    def __init__(self, table: Tensor, batch: Any, judged: list[int]) -> None:
        # To be read only after vLLM's own copy, which is queued later, is done.
        self.table = table.to("cpu", non_blocking=True).numpy()
        self.starts, self.judged = batch.cu_num_logits_np, judged

    def check(self) -> None:
        """Whatever a later vLLM adds, no token leaves the worker unless the op saw its row."""
        if np.count_nonzero(self.table == BYPASSED):
            raise bypassed("the steering op on every token")

    def entries(self, sampled: Sequence[Sequence[int]]) -> list[bytes]:
        self.check()
        return entries.by_request(self.table, self.starts, sampled)

    def get_output(self) -> SteeredOutput:
        output = self.inner.get_output()
        fields = {name: getattr(output, name) for name in _OUTPUT_FIELDS}
        return SteeredOutput(**fields, lrs_entries=self.entries(output.sampled_token_ids), lrs_judged=self.judged)

    def get_kv_connector_output(self) -> Any:
        return self.inner.get_kv_connector_output()
