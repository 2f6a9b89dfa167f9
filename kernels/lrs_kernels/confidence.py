"""The top softmax probability of each row, 1 / sum exp(x - max x), in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lrs_kernels.launch import Launch, run

BLOCK = 8192


@triton.jit
def blocks_kernel(
    logits: tl.tensor, parts: tl.tensor, stride: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The maximum of one block of one row, and the sum under that maximum."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + columns, mask=columns < VOCABULARY, other=float("-inf")).to(tl.float32)
    # Finite, so that a block of masked logits gives exp(-inf) and not exp(inf - inf).
    largest = tl.maximum(tl.max(values), -3.0e38)
    parts += 2 * (row * tl.num_programs(1) + block)
    tl.store(parts, largest)
    tl.store(parts + 1, tl.sum(tl.exp(values - largest)))


@triton.jit
def merge_kernel(parts: tl.tensor, output: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr) -> None:
    blocks = tl.arange(0, PADDED)
    parts += 2 * (tl.program_id(0) * BLOCKS + blocks)
    largest = tl.load(parts, mask=blocks < BLOCKS, other=float("-inf"))
    sums = tl.load(parts + 1, mask=blocks < BLOCKS, other=0.0)
    tl.store(output + tl.program_id(0), 1.0 / tl.sum(sums * tl.exp(largest - tl.max(largest))))


def confidence_launches(logits: Tensor, output: Tensor) -> list[Launch]:
    """Each block has its own program, so that even one row is read by many multiprocessors."""
    rows, vocabulary = logits.shape
    blocks = -(-vocabulary // BLOCK)
    parts = output.new_empty(rows, blocks, 2)
    return [
        Launch(blocks_kernel, (rows, blocks), (logits, parts, logits.stride(0), vocabulary, BLOCK), {"num_warps": 4}),
        Launch(merge_kernel, (rows,), (parts, output, blocks, triton.next_power_of_2(blocks)), {"num_warps": 1}),
    ]


def top_probability(logits: Tensor) -> Tensor:
    output = logits.new_empty(len(logits), dtype=torch.float32)
    run(confidence_launches(logits if logits.stride(1) == 1 else logits.contiguous(), output), logits)
    return output
