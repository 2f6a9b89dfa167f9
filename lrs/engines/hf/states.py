"""Hidden states of existing text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lrs.core.bundle import ModelInfo
from lrs.core.site import split_output
from lrs.engines.layers import decoder_layers, followed_by, replaced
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
    info = ModelInfo.of(model.config)
    info.check_layer(layer)
    return decoder_layers(model.get_decoder(), info.num_layers)[layer]


@torch.no_grad()
def layer_states(model: PreTrainedModel, layer: int, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each sequence's states after `layer`, from one pass that stops there."""
    found = []

    def stop(output: Any) -> None:
        found.append(split_output(output)[0])
        raise _LayerReached

    # Padding on the right needs no mask: a causal model never looks at it.
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True).to(model.device)
    block = decoder_layer(model, layer)
    with replaced(block, "forward", followed_by(block.forward, stop)), suppress(_LayerReached):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return [states[: len(sequence)] for states, sequence in zip(found[0], sequences, strict=True)]


def each_layer_states(
    model: PreTrainedModel, layer: int, sequences: Sequence[Sequence[int]]
) -> Iterator[tuple[int, Tensor]]:
    """`layer_states` of any number of sequences, with their indices, in batches of like lengths."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    while order:
        size = max(1, PASS_TOKENS.get(model.device.type, 4096) // len(sequences[order[-1]]))
        batch = order[-size:]
        del order[-size:]
        yield from zip(batch, layer_states(model, layer, [sequences[index] for index in batch]), strict=True)
