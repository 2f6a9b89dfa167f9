"""Loading a model, its config and its tokenizer by name, with errors that name the cause."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from lrs.core.bundle import ModelInfo
from lrs.engines.hf.cpu import has_fast_bf16, tune_for_cpu
from lrs.errors import LRSError


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise LRSError(f"cannot load model {name!r}: {str(error).splitlines()[0]}") from None


def choose_device(name: str | None = None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise LRSError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def load_info(name: str) -> ModelInfo:
    return ModelInfo.of(_load(AutoConfig, name), name)


def load_tokenizer(name: str) -> Any:
    return _load(AutoTokenizer, name)


def load_model(name: str, device: str | None = None, dtype: str = "auto") -> PreTrainedModel:
    """`device` may be `auto`, which spreads the layers over all GPUs."""
    place = choose_device(device)
    if place.type == "cpu" and dtype == "auto" and not has_fast_bf16():
        dtype = "float32"
    if device == "auto":
        model = _load(AutoModelForCausalLM, name, dtype=dtype, device_map=device)
    else:
        model = _load(AutoModelForCausalLM, name, dtype=dtype).to(place)
    tune_for_cpu(model.requires_grad_(False))
    return model
