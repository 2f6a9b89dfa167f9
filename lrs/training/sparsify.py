"""SAEs saved by EleutherAI's sparsify: a folder named for its hook, with `cfg.json` and `sae.safetensors`."""

import json
import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from lrs.core.sae import SAE
from lrs.errors import LRSError
from lrs.training.saelens import layer_of

WEIGHTS = "sae.safetensors"
TENSORS = ("encoder.weight", "encoder.bias", "W_dec", "b_dec")
UNSERVED = {
    "transcode": "is a transcoder, which reads a module's input and not the residual stream",
    "skip_connection": "has a skip connection, so its features do not make up the state",
    "signed": "keeps its largest latents of either sign, which a threshold cannot do",
}


def _hooks_in(folder: Path) -> list[Path]:
    return sorted(path.parent for pattern in ("*", "*/seed*") for path in folder.glob(f"{pattern}/{WEIGHTS}"))


def is_sparsify(folder: Path) -> bool:
    """One SAE's folder, or a whole run's."""
    return (folder / WEIGHTS).is_file() or bool(_hooks_in(folder))


def _layer(folder: Path) -> int | None:
    """Only the folder's name tells what the SAE read. None if it was renamed."""
    path = Path(os.path.abspath(folder))
    hook = path.parent.name if re.fullmatch(r"seed\d+", path.name) else path.name
    is_hook = re.match(r"(\w+\.)*((layers|h|blocks)\.\d+(\.|$)|(embed_tokens|embed_in|wte|norm|ln_f)$)", hook)
    return layer_of(hook) if is_hook else None


def read_sparsify(folder: Path) -> tuple[SAE, int | None]:
    """The SAE and its layer."""
    if not (folder / WEIGHTS).is_file():
        first, *others = _hooks_in(folder)
        if others:
            raise LRSError(f"{folder} holds {len(others) + 1} SAEs: give the folder of one, such as {first}")
        folder = first
    try:
        config, saved = dict(json.loads((folder / "cfg.json").read_bytes())), load_file(folder / WEIGHTS)
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise LRSError(f"cannot read the sparsify SAE in {folder}: {error}") from None
    for key, reason in UNSERVED.items():
        if config.get(key):
            raise LRSError(f"the SAE in {folder} {reason}")
    if (activation := config.get("activation", "topk")) != "topk":
        raise LRSError(f"the SAE's activation is {activation!r:.60}; of sparsify's, lrs serves topk")
    if missing := [name for name in TENSORS if name not in saved]:
        raise LRSError(f"{folder / WEIGHTS} lacks {', '.join(missing)}")
    encoder, bias, decoder, centre = tensors = [saved[name].float() for name in TENSORS]
    shape, top_k = (bias.numel(), centre.numel()), config.get("k")
    fits = [tensor.shape for tensor in tensors] == [shape, shape[:1], shape, shape[1:]]
    if not fits or type(top_k) is not int or not 0 < top_k <= len(bias):
        raise LRSError(f"the SAE in {folder} is damaged: its tensors' shapes and its k do not fit together")
    if not all(tensor.isfinite().all() for tensor in tensors) or not decoder.any():
        raise LRSError(f"the SAE in {folder} is damaged: its weights are not finite, or its decoder is all zeros")
    sae = SAE(
        mean=torch.zeros_like(centre),
        encoder=encoder,
        encoder_bias=bias,
        threshold=torch.zeros_like(bias),
        decoder=decoder / decoder.norm(dim=1).mean(),  # steps need directions that are about one long
        decoder_bias=centre,
        feature_ids=torch.arange(len(bias)),
        activation="topk",
        top_k=top_k,
    )
    return sae, _layer(folder)
