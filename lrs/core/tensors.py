"""A checksum of tensors."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lrs.core.sae import SAE


def checksum(tensors: Mapping[str, Tensor], context: Any = None) -> str:
    """`context` is JSON, and counts as well."""
    hasher = hashlib.sha256(json.dumps(context).encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def sae_checksum(sae: SAE) -> str:
    tensors = {name: value for name, value in vars(sae).items() if isinstance(value, Tensor)}
    limit = [] if sae.most_active is None else [sae.most_active]  # so that stored checksums still match
    return checksum(tensors, [sae.unit_norm, sae.input_scale, sae.activation, sae.top_k, *limit])
