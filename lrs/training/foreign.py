"""Other people's SAEs and reward models: Venhoff et al.'s and the paper's checkpoints, SAELens and sparsify."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrs.core.bundle import ModelInfo
from lrs.core.paper import PaperRewardModel
from lrs.core.sae import KEEP_ALL, SAE
from lrs.errors import LRSError
from lrs.training.saelens import read_saelens
from lrs.training.sparsify import is_sparsify, read_sparsify


@dataclass(frozen=True)
class ForeignSAE:
    sae: SAE
    """at its full width"""
    layer: int | None
    model: str | None = None
    neuronpedia_id: str | None = None
    lacks_mean: bool = False
    """its codes need the mean activation, which its file does not hold"""

    def provenance(self) -> dict[str, str]:
        return {"neuronpedia_id": self.neuronpedia_id} if self.neuronpedia_id else {}

    def description(self) -> dict[str, Any]:
        shape = {"hidden_size": len(self.sae.mean), "latents": self.sae.latents, "activation": self.sae.activation}
        return {"model": self.model, "layer": self.layer, **shape, "lacks_mean": self.lacks_mean}

    def check(self, model: ModelInfo, layer: int) -> None:
        if len(self.sae.mean) != model.hidden_size:
            raise LRSError(f"the SAE reads states of size {len(self.sae.mean)}, but the model is {model}")
        if self.layer not in (None, layer):
            raise LRSError(f"the SAE reads the output of layer {self.layer}, not {layer}: pass `layer` {self.layer}")
        model.check_layer(layer)


def _checkpoint(path: Path) -> dict[str, Any]:
    """Tensors, plain values and NumPy arrays of numbers. Nothing in the file is run."""
    number_types = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    builders = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    from_numpy_1 = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    allowed: list[Any] = [np.ndarray, np.dtype, *number_types, *builders, *from_numpy_1]
    try:
        with torch.serialization.safe_globals(allowed):
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LRSError(f"{path} is not a checkpoint of plain tensors, so it cannot be opened safely") from None
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise LRSError(f"cannot read {path}: {str(error).partition('. ')[0] or 'it is empty'}") from None
    if not isinstance(loaded, dict):
        raise LRSError(f"{path} does not hold named tensors")
    return loaded


def read_venhoff(path: Path) -> ForeignSAE:
    saved = _checkpoint(path)
    names = ("encoder_weight", "encoder_bias", "decoder_weight", "b_dec")
    if missing := [name for name in names if name not in saved]:
        raise LRSError(f"{path} is not an SAE in the format of Venhoff et al.: it lacks {', '.join(missing)}")
    encoder, encoder_bias, decoder, decoder_bias = (torch.as_tensor(saved[name]).detach().float() for name in names)
    mean = saved.get("activation_mean")
    sae = SAE(
        mean=torch.zeros_like(decoder_bias) if mean is None else torch.as_tensor(mean).float().flatten(),
        encoder=encoder,
        encoder_bias=encoder_bias,
        threshold=torch.full_like(encoder_bias, KEEP_ALL),
        decoder=decoder,
        decoder_bias=decoder_bias,
        feature_ids=torch.arange(len(encoder)),
        unit_norm=True,
        top_k=int(saved["topk"]) if "topk" in saved else None,
    )
    named_layer = re.search(r"_layer(\d+)_", path.name)
    return ForeignSAE(sae, int(named_layer[1]) if named_layer else None, lacks_mean=mean is None)


def read_paper_reward(path: Path) -> PaperRewardModel:
    saved = _checkpoint(path)
    weights = saved.get("model_state_dict") or saved.get("state_dict") or saved
    try:
        weights = {name: tensor for name, tensor in weights.items() if name != "pos_encoder.pe"}
        width, latents = weights["embedding.weight"].shape
        depth = sum(name.endswith("linear1.bias") for name in weights)
        feed_forward = len(weights["transformer_encoder.layers.0.linear1.bias"])
        # On one token, the number of heads makes no difference.
        model = PaperRewardModel(latents, width, depth, feed_forward, len(weights["head.0.bias"]), heads=1)
        model.load_state_dict(weights)
    except (KeyError, RuntimeError, AttributeError) as error:
        raise LRSError(f"{path} is not a reward checkpoint of the paper's design: {error!r:.200}") from None
    return model.eval()


def read_sae(source: str) -> ForeignSAE:
    path = Path(source).expanduser()
    if path.is_file():
        return read_venhoff(path)
    if not path.is_dir() and ":" not in source:
        raise LRSError(f"no SAE {source!r}: give a SAELens or sparsify folder, a SAELens RELEASE:ID, or a .pt file")
    return ForeignSAE(*read_sparsify(path)) if is_sparsify(path) else ForeignSAE(*read_saelens(source))
