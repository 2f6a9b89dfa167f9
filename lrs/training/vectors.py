"""Plain steering vectors, served as a bundle of one feature that is always pushed."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import normalize

from lrs import progress
from lrs.core.network import Network
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import KEEP_ALL, SAE
from lrs.core.settings import Settings
from lrs.errors import LRSError
from lrs.training.corpus import Corpus, moments


def vector_settings(strength: float = 1.0) -> Settings:
    return Settings(step_size=0.0).updated({"features": {0: strength}})


def vector_sae(vector: Tensor, mean: Tensor | None = None) -> SAE:
    """Its one code is the length of the state along the vector."""
    zero, one = torch.zeros_like(vector), torch.ones(1)
    centre = zero if mean is None else mean
    return SAE(centre, normalize(vector[None]), 0 * one, KEEP_ALL * one, vector[None], zero, torch.arange(1))


def unscored_network(vector: Tensor) -> Network:
    layer = Dense(torch.zeros(1, 1), torch.zeros(1), "relu")
    return Network(vector_sae(vector), RewardModel((layer,), torch.zeros(1), torch.zeros(()), torch.zeros(1)), False)


def difference_sae(corpus: Corpus) -> SAE:
    """The mean state of right traces less that of wrong ones. Each trace counts once, however long it is."""

    def mean_of(is_right: bool) -> Tensor:
        chosen = (each for each in corpus.examples(validation=False) if (each.trace.label >= 0.5) == is_right)
        return moments(each.states.float().mean(0, keepdim=True) for each in chosen)[0]

    right, wrong = mean_of(True), mean_of(False)
    return vector_sae(right - wrong, (right + wrong) / 2)


def _tensors(path: Path) -> dict[str, Tensor]:
    from gguf import GGUFReader, dequantize

    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        stored = GGUFReader(path).tensors
        if not all(re.fullmatch(r"direction\.\d+", tensor.name) for tensor in stored):
            raise ValueError("its tensors are not all named direction.LAYER")
        return {tensor.name: torch.tensor(dequantize(tensor.data, tensor.tensor_type)) for tensor in stored}
    except (OSError, ValueError, LookupError, OverflowError, NotImplementedError, SafetensorError) as error:
        raise LRSError(f"cannot read {path} as a control vector: {error!s:.200}") from None


def read_vector(path: Path, layer: int | None = None) -> tuple[Tensor, int]:
    """The vector and its layer. As in repeng and llama.cpp, `direction.N` is added to the output of layer N, from 0."""
    tensors, by_layer = _tensors(path), dict[int | None, Tensor]()
    for name, tensor in tensors.items():
        if tensor.squeeze().dim() != 1 or not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise LRSError(f"{path}: {name!r:.60} has shape {tuple(tensor.shape)}, and is not one finite vector")
        named = re.fullmatch(r"(?:(?:\w+\.)*(?:direction|layers?|blocks?|h)[._]?)?(\d+)", name, re.IGNORECASE)
        by_layer[int(named[1]) if named else None] = tensor.squeeze().float()
    if len(by_layer) < len(tensors) or (None in by_layer and len(tensors) > 1):
        raise LRSError(f"{path} holds several vectors, and their names do not give each a layer of its own")
    by_layer = {number: vector for number, vector in by_layer.items() if vector.any()}  # files pad with zeros
    layers = ", ".join(map(str, sorted(number for number in by_layer if number is not None)))
    if not by_layer:
        raise LRSError(f"{path} holds no vector, or only zeros")
    if layer is None and len(by_layer) > 1:
        raise LRSError(f"{path} has vectors for layers {layers}, and a bundle steers one: choose it with `layer`")
    if (layer := next(iter(by_layer)) if layer is None else layer) is None:
        raise LRSError(f"{path} does not say which layer its vector is for: pass `layer`")
    if (vector := by_layer.get(layer, by_layer.get(None))) is None:
        raise LRSError(f"{path} has no vector for layer {layer}, only for {layers}")
    if len(by_layer) > 1:
        progress.say(f"{path} has vectors for layers {layers}; all but that of layer {layer} are left out")
    return vector, layer
