"""Faster bf16 decoding on CPUs, for models that we load ourselves."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lrs.engines.hf.architecture import CPU_ATTENTION, has_plain_attention


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """For one new token, two batched products beat the CPU's fused attention by about 2x."""
    batch, heads, length, width = query.shape
    if length > 1 or mask is None or mask.dtype != torch.bool or mask.shape[1] > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width) * (options.get("scaling") or width**-0.5)
    weights = (grouped @ key.mT).add_(mask.to(key.dtype).log_()).softmax(-1)
    return (weights @ value).view(batch, 1, heads, -1), None


def _packed_linear(layer: nn.Linear, packed: Tensor, inputs: Tensor) -> Tensor:
    if inputs.requires_grad:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, layer.bias, "none", [], "")


def has_fast_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def tune_for_cpu(model: PreTrainedModel) -> None:
    """Pack the weights for oneDNN once, where stock torch repacks them in every call."""
    if model.device.type != "cpu" or model.dtype != torch.bfloat16 or not has_fast_bf16():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.bfloat16:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)
            layer.forward = functools.partial(_packed_linear, layer, packed)  # type: ignore[method-assign]
    if model.config._attn_implementation == "sdpa" and has_plain_attention(model):
        AttentionInterface.register(CPU_ATTENTION, _attend)
        AttentionMaskInterface.register(CPU_ATTENTION, sdpa_mask)
        model.set_attn_implementation(CPU_ATTENTION)
