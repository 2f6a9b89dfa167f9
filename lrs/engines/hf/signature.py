"""Taking a Transformers model's signature, and holding it against a bundle's."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.prompt import PromptStyle
from lrs.core.signature import MOST_TOKENS, Signature
from lrs.engines.hf.states import decoder_layer, layer_states
from lrs.engines.layers import replaced

QUESTION = "Is 91 a prime? Say why."
ANSWER = "No, it is not: 7 * 13 = 91, so it has a divisor."

_last_passed: weakref.WeakKeyDictionary[nn.Module, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def _own_states(model: PreTrainedModel, layer: int, ids: list[int]) -> Tensor:
    """With no dropout and no adapter: a bundle belongs to the model under them."""
    with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            if module.training:
                undo.enter_context(replaced(module, "training", False))
            if hasattr(module, "_disable_adapters") and not getattr(module, "merged", False):
                undo.enter_context(replaced(module, "_disable_adapters", True))
        return layer_states(model, layer, [ids])[0].to("cpu", torch.float32)


def signature_of(model: PreTrainedModel, tokenizer: Any, layer: int) -> Signature:
    """The input is a chat, which is where a fine-tune differs most from its relatives."""
    ids = PromptStyle().chat(QUESTION).token_ids(tokenizer) + tokenizer.encode(ANSWER, add_special_tokens=False)
    ids = [ids[0], *ids[1:][1 - MOST_TOKENS :]]
    layers = [index for index in (layer, layer - 1, layer + 1) if 0 <= index < ModelInfo.of(model.config).num_layers]
    return Signature(torch.tensor(ids), torch.stack([_own_states(model, index, ids) for index in layers]).bfloat16())


def _is_quantised(model: PreTrainedModel, layer: int) -> bool:
    """Some loaders, such as GGUF's, unpack the weights and leave no trace but their few distinct values."""
    if getattr(model.config, "quantization_config", None):
        return True
    matrices = [weight for weight in decoder_layer(model, layer).parameters() if weight.dim() > 1]
    if not matrices or any(type(weight) is not nn.Parameter or weight.itemsize == 1 for weight in matrices):
        return bool(matrices)
    largest = max(matrices, key=Tensor.numel)
    return not largest.is_meta and all(len(run.unique()) <= 16 for run in largest.flatten()[:256].split(32))


def check_bundle(model: PreTrainedModel, bundle: Bundle) -> None:
    """Refuse a model that the bundle was not trained on. One that passed is not run again until its weights change."""
    info = ModelInfo.of(model.config)
    bundle.check_model(info)
    if bundle.signature is None:
        return
    weights = [(id(weight), weight.is_inference() or weight._version) for weight in model.parameters()]
    state = weights, bundle.layer, bundle.signature.states.float().sum().item()
    if _last_passed.get(model) != state:
        states = _own_states(model, bundle.layer, bundle.signature.ids.tolist())
        bundle.check_states(info.id, states, _is_quantised(model, bundle.layer))
        _last_passed[model] = state
