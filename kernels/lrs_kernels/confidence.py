"""The top softmax probability of each row, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192


@triton.jit
def top_probability_kernel(
    logits: tl.tensor, output: tl.tensor, stride: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """1 / sum exp(x - max x), with a running maximum and a rescaled running sum."""
    row = logits + tl.program_id(0).to(tl.int64) * stride
    # Finite, so that a block of masked logits gives exp(-inf) and not exp(inf - inf).
    largest = tl.full((1,), -3.0e38, tl.float32)
    total = tl.zeros((1,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, mask=columns < VOCABULARY, other=float("-inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised))
        largest = raised
    tl.store(output + tl.program_id(0) + tl.arange(0, 1), 1.0 / total)


def top_probability(logits: Tensor) -> Tensor:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    output = logits.new_empty(len(logits), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        top_probability_kernel[(len(logits),)](logits, output, logits.stride(0), logits.shape[1], BLOCK, num_warps=16)
    return output
