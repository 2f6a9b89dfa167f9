"""To and from SAELens, whose own classes read and write its files."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from lrs.core.bundle import Bundle
from lrs.core.sae import SAE
from lrs.errors import LRSError
from lrs.files import write_folder

ARCHITECTURES = {"standard": "relu", "gated": "gated", "jumprelu": "jumprelu", "topk": "topk"}
# TransformerLens never centres models with RMS norms, whatever its flag says.
LAYER_NORM_MODELS = re.compile(
    r"gpt2|gpt-?j|gpt-?neo|pythia|opt-|bloom|phi-[12]|solu|gelu-|tiny-?stories|stablelm", re.I
)


def _library() -> Any:
    try:
        import sae_lens
    except ImportError:
        raise LRSError("SAELens files need the saelens extra: pip install sae-lens") from None
    return sae_lens


def _load(source: str) -> Any:
    library, path = _library(), Path(source).expanduser()
    try:
        if not path.is_dir():
            return library.SAE.from_pretrained(*source.split(":", 1))
        architecture = json.loads((path / "cfg.json").read_bytes()).get("architecture", "standard")
        if architecture in ARCHITECTURES:
            return library.SAE.load_from_disk(path, dtype="float32")
    except Exception as error:  # SAELens has a loader for each release, and each fails in its own way
        raise LRSError(f"SAELens cannot load {source}: {error!r:.300}") from None
    raise _unknown(architecture)


def _unknown(architecture: str) -> LRSError:
    return LRSError(f"the SAE's architecture is {architecture!r}; lrs serves {', '.join(ARCHITECTURES)}")


def layer_of(hook_name: str | None) -> int:
    """The decoder layer whose output a hook reads."""
    after = re.fullmatch(r"blocks\.(\d+)\.hook_resid_post|(?:\w+\.)*(?:layers|h)\.(\d+)", hook_name or "")
    before = re.fullmatch(r"blocks\.([1-9]\d*)\.hook_resid_pre", hook_name or "")
    if after:
        return int(after[1] or after[2])
    if before:
        return int(before[1]) - 1
    raise LRSError(f"the SAE was trained on {hook_name}, but lrs steers the residual stream after a decoder layer")


def _was_centred(metadata: Any) -> bool:
    """Whether the SAE saw states with their own mean taken off, as TransformerLens can arrange."""
    flag = (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights", False)
    return bool(flag and LAYER_NORM_MODELS.search(metadata.model_name or ""))


def read_saelens(source: str) -> tuple[SAE, int, str | None, str | None]:
    """The SAE, its layer, its model's name and its id on Neuronpedia."""
    loaded = _load(source).requires_grad_(False)
    config, architecture = loaded.cfg, loaded.cfg.architecture()
    if architecture not in ARCHITECTURES:
        raise _unknown(architecture)
    layer, scaling = layer_of(config.metadata.hook_name), config.normalize_activations
    if scaling == "expected_average_only_in":
        raise LRSError(
            "the SAE needs an input scale that its files do not hold: fold it in with SAELens, and save again"
        )
    unit_norm, centred = scaling == "constant_norm_rescale", _was_centred(config.metadata)
    if scaling not in ("none", "constant_norm_rescale") or (unit_norm and centred):
        raise LRSError(
            f"lrs cannot rebuild this SAE's input (normalize_activations is {scaling}, centred is {centred})"
        )

    encoder, threshold = loaded.W_enc.T.float(), torch.zeros(config.d_sae)
    if architecture == "gated":
        # The gate and the magnitude share a direction, so the gate is a threshold on the magnitude.
        gain = loaded.r_mag.exp()
        encoder, bias, threshold = encoder * gain[:, None], loaded.b_mag, loaded.b_mag - loaded.b_gate * gain
    else:
        bias, threshold = loaded.b_enc, getattr(loaded, "threshold", threshold)
    decoder, norms = loaded.W_dec.float(), loaded.W_dec.norm(dim=1).float().clamp_min(1e-12)
    if getattr(config, "rescale_acts_by_decoder_norm", False):
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms[:, None]
    if config.apply_b_dec_to_input:
        bias = bias - encoder @ loaded.b_dec.float()
    sae = SAE(
        mean=torch.zeros(config.d_in),
        encoder=encoder - encoder.mean(1, keepdim=True) if centred else encoder,
        encoder_bias=bias.float(),
        threshold=threshold.float().clamp_min(0),
        # Steps are measured in units of |h - mean|, so the directions must be about one long.
        decoder=decoder / decoder.norm(dim=1).mean(),
        decoder_bias=torch.zeros(config.d_in),
        feature_ids=torch.arange(config.d_sae),
        unit_norm=unit_norm,
        input_scale=config.d_in**0.5 if unit_norm else 1.0,
        activation=ARCHITECTURES[architecture],
        top_k=getattr(config, "k", None),
    )
    return sae, layer, config.metadata.model_name, config.metadata.neuronpedia_id


def export(bundle: Bundle, folder: Path) -> None:
    """Write the bundle's own SAE as a SAELens TopK SAE with the same pre-activations."""
    sae, library = bundle.network.sae, _library()
    if sae.latents == 1:
        raise LRSError("this bundle is a plain vector, and has no SAE to export")
    if sae.activation != "linear" or sae.top_k is None:
        raise LRSError("this bundle's SAE came from SAELens: use the original, where feature_ids index its features")
    if sae.unit_norm:
        raise LRSError("SAELens cannot take off a mean and then scale to unit norm, as the paper's SAE does")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise LRSError(f"{folder} is not empty: choose a new folder")
    metadata = library.saes.sae.SAEMetadata(
        model_name=bundle.model.id,
        hook_name=f"blocks.{bundle.layer}.hook_resid_post",
        model_from_pretrained_kwargs={"center_writing_weights": False},
    )
    exported = library.TopKSAE(library.TopKSAEConfig(len(sae.mean), sae.latents, k=sae.top_k, metadata=metadata))
    scale = sae.input_scale
    weights = {
        "W_enc": sae.encoder.T * scale,
        "W_dec": sae.decoder / scale,
        "b_dec": sae.mean + sae.decoder_bias / scale,
    }
    exported.load_state_dict(weights | {"b_enc": sae.encoder_bias})
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(folder, {path.name: path.read_bytes() for path in exported.save_model(scratch)})
