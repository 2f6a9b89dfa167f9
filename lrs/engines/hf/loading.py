"""Loading a model, its config and its tokenizer by name, with errors that name the cause."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.utils import cached_file

from lrs.core.bundle import ModelInfo
from lrs.core.marks import is_mistrals_own
from lrs.engines.hf.architecture import info_of
from lrs.engines.hf.cpu import has_fast_bf16, tune_for_cpu
from lrs.errors import LRSError


def refuse_if_missing(name: str) -> None:
    """After a failure to load: a mistyped folder looks like a Hub id, and the Hub's own error hides that."""
    if Path(name).exists():
        return
    try:
        hf_hub_download(name, "config.json")
    except (GatedRepoError, RemoteEntryNotFoundError):
        return
    except (OSError, ValueError) as error:
        doubt = ", or the Hub cannot be reached" if isinstance(error, LocalEntryNotFoundError) else ""
        raise LRSError(f"cannot load model {name!r}: no such folder, and not on the Hub{doubt}") from None


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
    refuse_if_missing(name)
    raise LRSError(f"cannot load model {name!r}: {cause}")


def choose_device(name: str | None = None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise LRSError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def load_info(name: str) -> ModelInfo:
    return info_of(_load(AutoConfig, name), name)


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(AutoTokenizer, name)
    if is_mistrals_own(tokenizer):
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

        ends = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        tokenizer = _load(AutoTokenizer, name, mistral_format=False, **ends)
        if tokenizer.chat_template is None:
            tokenizer.chat_template = convert_tokenizer_to_chat_template(cached_file(name, "tekken.json") or "")
    if tokenizer.chat_template is None:  # a model that sees images may keep it for its processor alone
        with suppress(OSError, ValueError, KeyError):
            path = cached_file(name, "chat_template.json") or ""
            tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
    return tokenizer


def _model_loader(name: str) -> Any:
    """Some models that also see images have no class for their text stack alone."""
    try:
        kind = type(AutoConfig.from_pretrained(name, trust_remote_code=False))
    except (OSError, ValueError):  # an adapter has no config, and anything else fails again with its cause
        return AutoModelForCausalLM
    needs_whole = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if needs_whole else AutoModelForCausalLM


def load_model(name: str, device: str | None = None, dtype: str = "auto") -> PreTrainedModel:
    """`device` may be `auto`, which spreads the layers over all GPUs."""
    place = choose_device(device)
    if place.type == "cpu" and dtype == "auto" and not has_fast_bf16():
        dtype = "float32"
    if device == "auto":
        model = _load(_model_loader(name), name, dtype=dtype, device_map=device)
    else:
        model = _load(_model_loader(name), name, dtype=dtype).to(place)
    config = model.config
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    if is_encoder or config.is_encoder_decoder:
        raise LRSError(f"only decoder-only models can be used, and {name!r} is or has an encoder")
    tune_for_cpu(model.requires_grad_(False))
    return model
