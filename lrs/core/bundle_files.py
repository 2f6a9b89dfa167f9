"""The bundle format: finding, reading and writing a bundle's folder."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.card import card
from lrs.core.layout import BUNDLE, check_layout
from lrs.core.network import Network
from lrs.core.prompt import PromptStyle
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import SAE
from lrs.core.scope import ScopeGate
from lrs.core.settings import Settings
from lrs.core.signature import Signature
from lrs.core.trace import Scorer
from lrs.errors import LRSError
from lrs.files import read_folder, settle, write_folder
from lrs.locks import locked

FORMAT_VERSION = 3
CONFIG, WEIGHTS, CARD = "config.json", "weights.safetensors", "README.md"
FEATURES = "features.json"
"""examples of each feature, in a bundle whose owner asked to keep them"""
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the shipped bundles inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "sae_weights" if (_PACKAGE / "sae_weights").is_dir() else _PACKAGE.parent / "sae_weights"


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder of a bundle named by a path, a shipped name or a Hub id, in that order."""
    path = Path(name).expanduser()
    shipped = sorted(config.parent.name for config in SHIPPED.glob(f"*/{CONFIG}"))
    if str(name) in shipped and not (path / WEIGHTS).exists():
        return SHIPPED / name
    if path.is_dir():
        return path.resolve()
    choices = f"Give a bundle's folder, a Hub id, or a shipped name ({', '.join(shipped)})"
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.exists():
        raise LRSError(f"no bundle {str(name)!r}: no such folder. {choices}")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        return Path(snapshot_download(str(name), allow_patterns=[CONFIG, WEIGHTS, FEATURES]))
    except Exception as error:  # the Hub's client also lets through those of its HTTP library
        is_absent = isinstance(error, RepositoryNotFoundError)
        doubt = "" if is_absent else f", or the Hub could not be reached ({type(error).__name__})"
        raise LRSError(f"no bundle {str(name)!r}: no such folder, and not on the Hub{doubt}. {choices}") from error


def load(name: str | os.PathLike[str] | Bundle) -> Bundle:
    """Open a bundle by shipped name, folder or Hub id."""
    if isinstance(name, Bundle):
        return name
    folder = locate(name)
    try:
        bundle = replace(_read(folder), name=str(name), folder=folder)
    except LRSError as error:
        raise LRSError(f"cannot open bundle {str(name)!r}: {error}") from None
    bundle.announce()
    return bundle


def checksum(name: str) -> str:
    return json.loads(read_folder(locate(name), CONFIG))["weights_sha256"]


class _NewerFormat(LRSError):
    pass


def _read(folder: Path) -> Bundle:
    try:
        text = read_folder(folder, CONFIG)
        config = json.loads(text)
        check_layout(config, {"format_version": int})
        if config["format_version"] > FORMAT_VERSION:
            raise _NewerFormat(
                f"its format is version {config['format_version']}, and this lrs reads up to "
                f"{FORMAT_VERSION}. Upgrade latent-reward-steering"
            )
        check_layout(config, BUNDLE)
        weights = read_folder(folder, WEIGHTS)
        if hashlib.sha256(weights).hexdigest() != config["weights_sha256"]:
            if read_folder(folder, CONFIG) != text:  # it was saved again between the two reads
                return _read(folder)
            raise LRSError(f"{WEIGHTS} does not match its checksum: copy or download it again")
        bundle = _assemble(config, safetensors.torch.load(weights))
        _contents(bundle, config)  # what cannot be saved again must not fail only after hours of tuning
        return bundle
    except _NewerFormat:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise LRSError(f"it is damaged or is not a bundle ({cause})") from None


def _contents(bundle: Bundle, config: dict[str, Any], old_card: str = "") -> dict[str, bytes]:
    text = json.dumps(config, indent=2, allow_nan=False) + "\n"
    return {CONFIG: text.encode(), CARD: card(bundle, old_card).encode(errors="replace")}


def _assemble(config: dict[str, Any], tensors: dict[str, Tensor]) -> Bundle:
    def under(prefix: str) -> dict[str, Any]:
        parts = ((name.rpartition("."), tensor) for name, tensor in tensors.items())
        return {leaf: tensor for (parent, _, leaf), tensor in parts if parent == prefix}

    layers = tuple(
        Dense(**under(f"reward.{index}"), activation=layer["activation"])
        for index, layer in enumerate(config["reward"]["layers"])
    )
    sae_options = {name: value for name, value in dict(config["sae"]).items() if name != "latents"}
    network = Network(
        SAE(**under("sae"), **sae_options),
        RewardModel(layers, **under("reward"), input_norm=config["reward"]["input_norm"]),
        **config["step"],
        **under("step"),
    )
    return Bundle(
        model=ModelInfo(**config["model"]),
        layer=config["layer"],
        network=network,
        settings=Settings(**config["settings"]),
        scorer=Scorer(**config["score"]),
        prompt=PromptStyle(**config["prompt"]),
        training=config["training"],
        validation=config["validation"],
        seen_problems=frozenset(tensors["seen_problems"].tolist()),
        voting=dict(config["voting"]),
        scope_gate=ScopeGate(**gate) if (gate := under("scope")) else None,
        signature=Signature(**signature) if (signature := under("signature")) else None,
    )


def check_destination(folder: Path) -> Bundle | None:
    """The sound bundle that saving there would replace. Refuses another's files, such as a model's config.json."""
    if folder.exists() and not folder.is_dir():
        raise LRSError(f"{folder} is a file; a bundle needs a folder")
    try:
        return _read(folder)
    except _NewerFormat as error:
        raise LRSError(f"cannot write over the bundle in {folder}: {error}") from None
    except LRSError:
        pass
    is_ours = (folder / WEIGHTS).exists()
    with suppress(OSError, ValueError, TypeError, RecursionError):
        is_ours = "weights_sha256" in json.loads(read_folder(folder, CONFIG))
    if not is_ours and any((folder / name).exists() for name in (CONFIG, CARD)):
        raise LRSError(f"{folder} holds a {CONFIG} or {CARD} that is not a bundle's; choose another folder")
    return None


def _oldest_format(bundle: Bundle) -> int:
    """A bundle that uses nothing new stays readable by older releases."""
    return 3 if bundle.network.sae.most_active or bundle.network.least_gradient or bundle.scorer.focus else 2


def save(bundle: Bundle, folder: str | os.PathLike[str]) -> None:
    """Write a bundle's three files, all or none."""
    folder, network = Path(folder), bundle.network
    tensors = network.tensors() | {"seen_problems": torch.tensor(sorted(bundle.seen_problems), dtype=torch.int64)}
    for prefix, part in (("scope", bundle.scope_gate), ("signature", bundle.signature)):
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in vars(part).items()} if part else {}
    weights = safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    )
    config = {
        "format_version": _oldest_format(bundle),
        "model": asdict(bundle.model),
        "layer": bundle.layer,
        **network.description(),
        "settings": bundle.settings.to_dict(),
        "score": bundle.scorer.to_dict(),
        "prompt": asdict(bundle.prompt),
        "training": bundle.training,
        "validation": bundle.validation,
        "voting": bundle.voting,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    with locked(folder):
        check_destination(folder)
        settle(folder)
        old_card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).exists() else ""
        write_folder(folder, {WEIGHTS: weights} | _contents(bundle, config, old_card))


def push(name: str | os.PathLike[str], repository: str, private: bool = True) -> str:
    """Upload a bundle's files, and nothing else in its folder, to the Hub. Returns its address."""
    from huggingface_hub import HfApi

    load(name)
    settle(folder := locate(name))
    hub = HfApi()
    address = hub.create_repo(repository, private=private, exist_ok=True)
    hub.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=[CONFIG, WEIGHTS, CARD, FEATURES])
    return str(address)
