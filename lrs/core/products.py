"""The torch path's matrix product."""

import torch
from torch import Tensor

MANY_ROWS = 24
HAS_ONEDNN = torch.backends.mkldnn.is_available()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For many rows on a CPU, oneDNN is up to twice as fast as torch's default, but has no backward pass."""
    is_large = HAS_ONEDNN and inputs.shape[0] >= MANY_ROWS and inputs.dim() == 2 and not torch.compiler.is_compiling()
    if is_large and inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)
