"""`lrs import`: a bundle from a vector, or from an SAE and a reward checkpoint, that were made elsewhere."""

from dataclasses import replace
from pathlib import Path

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.network import Network
from lrs.core.trace import NO_SCORER
from lrs.engines.hf.loading import load_info
from lrs.errors import LRSError
from lrs.jobs.fit import train
from lrs.tasks.grading import BUILT_IN, Grader
from lrs.training import ranks
from lrs.training.corpus import moments
from lrs.training.destination import check_same_network, saved
from lrs.training.foreign import ForeignSAE, read_paper_reward, read_sae
from lrs.training.store import TraceStore
from lrs.training.train import PAPER_SETTINGS
from lrs.training.vectors import read_vector, unscored_network, vector_settings


def import_vector(path: Path, out: Path, model: str, layer: int | None = None, strength: float = 1.0) -> Bundle:
    (vector, layer), info = read_vector(path, layer), load_info(model)
    if len(vector) != info.hidden_size:
        raise LRSError(f"the vector in {path} has {len(vector)} numbers, but the model is {info}")
    settings = vector_settings(strength)
    record = {"recipe": "vector", "file": path.name, "settings": settings.to_dict()}
    bundle = Bundle(info, layer, unscored_network(vector), replace(settings, mode="score"), NO_SCORER, training=record)
    with ranks.locked(out):
        check_same_network(out, bundle)
        return saved(bundle, out)


def import_sae(
    sae: str,
    out: Path,
    reward: Path | None = None,
    traces: Path | None = None,
    model: str | None = None,
    layer: int | None = None,
    grader: str | None = None,
) -> Bundle:
    """Without a `reward` checkpoint, one is trained on the traces."""
    store = TraceStore(traces) if traces else None
    if reward:
        with ranks.locked(out):
            bundle = _assembled(read_sae(sae), reward, model, layer, store)
            bundle = replace(bundle, training=bundle.training | ({"grader": Grader(grader).identity} if grader else {}))
            check_same_network(out, bundle)
            return saved(bundle, out)
    if store is None:
        raise LRSError("a bundle needs a reward model: pass `reward`, or `traces` to train one")
    if layer not in (None, store.layer):
        raise LRSError(f"{store.folder} holds states of layer {store.layer}, not {layer}")
    if not (can_grade := grader is not None or store.grader in BUILT_IN):
        progress.say("these traces have their own grader: without it, the reward model learns no steered text")
    return train(store.folder, out, model, grader, can_grade, sae=sae)


def _assembled(
    foreign: ForeignSAE, reward: Path, name: str | None, layer: int | None, store: TraceStore | None
) -> Bundle:
    """Served as the paper serves it. The `store` supplies the mean activation where the SAE's file lacks it."""
    name = name or (store.model.id if store else foreign.model)
    layer = layer if layer is not None else store.layer if store else foreign.layer
    if name is None or layer is None:
        raise LRSError("the SAE's file does not say where it was trained: pass `model` and `layer`")
    model = load_info(name)
    if store:
        store.require_complete()
        if store.layer != layer or not store.model.has_shape_of(model):
            raise LRSError(
                f"{store.folder} holds states of layer {store.layer} of {store.model}, not layer {layer} of {model}"
            )
    foreign.check(model, layer)
    sae, transformer = foreign.sae, read_paper_reward(reward)
    if transformer.embedding.in_features != sae.latents:
        raise LRSError(
            f"the reward model reads {transformer.embedding.in_features} latents, but the SAE has {sae.latents}"
        )
    if sae.activation == "topk":
        raise LRSError("a TopK SAE needs thresholds fitted to traces: train on it with lrs fit --sae")
    if foreign.lacks_mean:
        if store is None:
            raise LRSError(
                f"the SAE's file has no activation_mean: make traces with lrs collect --layer {layer} and pass `traces`"
            )
        sae = replace(sae, mean=moments(store.read(index).states for index in range(store.shard_count))[0])
    record = {"recipe": "imported", "reward": reward.name, "mean_estimated": foreign.lacks_mean} | foreign.provenance()
    settings = replace(PAPER_SETTINGS, mode="score")  # until tuning shows a gain
    bundle = Bundle(model, layer, Network(sae, transformer.folded(), relative=False), settings, training=record)
    if store is None:
        return bundle
    return replace(bundle, prompt=store.prompt, training=record | {"grader": store.grader}, signature=store.signature())
