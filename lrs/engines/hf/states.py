"""Hidden states of existing text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lrs.core.site import split_output
from lrs.engines.hf.architecture import info_of, rope_limit
from lrs.engines.layers import decoder_layers, tapped
from lrs.errors import LRSError

PASS_TOKENS = {"cpu": 1024, "cuda": 16384}


class _LayerReached(Exception):
    pass


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The Transformers model inside PEFT, `torch.compile` and like wrappers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            if module.config.is_encoder_decoder:
                raise LRSError("only decoder-only models can be steered, and this one is an encoder-decoder")
            return module
    raise LRSError(f"expected a Transformers model, got {type(model).__name__}")


def decoder_layer(model: PreTrainedModel, layer: int) -> nn.Module:
    info = info_of(model.config)
    info.check_layer(layer)
    return decoder_layers(model.get_decoder(), info.num_layers)[layer]


def residual_stream(output: Any, width: int) -> Tensor:
    """The state in a decoder layer's output, as [rows, tokens, width]."""
    hidden, _ = split_output(output)
    if hidden.dim() != 3 or hidden.shape[-1] != width:
        raise LRSError(
            f"this model's layers pass on several residual streams, of shape {tuple(hidden.shape)}, "
            f"and lrs can read and steer only a single one of width {width}"
        )
    return hidden


def token_states(output: Any, width: int, ids: Tensor) -> Tensor:
    """`residual_stream`, of a pass that read `ids`."""
    hidden = residual_stream(output, width)
    if hidden.shape[:2] != ids.shape:
        raise LRSError(
            f"this model's layers do not keep one state a token: ids of shape {tuple(ids.shape)} "
            f"gave states of shape {tuple(hidden.shape)}"
        )
    return hidden


def right_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, Any]:
    """A model's inputs for one pass. Padding on the right needs no mask: a causal model never looks at it."""
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True).to(device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


@torch.no_grad()
def layer_states(model: PreTrainedModel, layer: int, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each sequence's states after `layer`, from one pass that stops there."""
    found, inputs = [], right_padded(sequences, model.device)

    def stop(output: Any) -> None:
        found.append(output)
        raise _LayerReached

    with tapped(decoder_layer(model, layer), stop), suppress(_LayerReached):
        model(**inputs)
    if not found:
        raise LRSError(f"{type(model).__name__} does not run its layer {layer} on text: choose another layer")
    hidden = token_states(found[0], info_of(model.config).hidden_size, inputs["input_ids"])
    return [states[: len(sequence)] for states, sequence in zip(hidden, sequences, strict=True)]


def each_layer_states(
    model: PreTrainedModel, layer: int, sequences: Sequence[Sequence[int]]
) -> Iterator[tuple[int, Tensor]]:
    """`layer_states` of any number of sequences, with their indices, in batches of like lengths."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    limit = rope_limit(model)
    while order:
        size = max(1, PASS_TOKENS.get(model.device.type, 4096) // len(sequences[order[-1]]))
        is_long = len(sequences[order[-1]]) > limit
        batch = [index for index in order[-size:] if (len(sequences[index]) > limit) == is_long]
        del order[-len(batch) :]
        yield from zip(batch, layer_states(model, layer, [sequences[index] for index in batch]), strict=True)
