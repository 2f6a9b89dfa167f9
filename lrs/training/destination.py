"""What a job may do to a bundle that is already in its folder: finish it, but never lose it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lrs import progress
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import check_destination, save
from lrs.errors import LRSError
from lrs.training import manifest
from lrs.training.options import TrainOptions


def _refusal(folder: Path, cause: str) -> LRSError:
    return LRSError(f"{folder} holds {cause}. Choose another folder, or delete this one")


def check_same_job(folder: Path, inputs: dict[str, Any], traces: manifest.Settings, layers: Sequence[int]) -> None:
    """`inputs` are what the new bundle will record, and `traces` the settings of its store."""
    if (old := check_destination(folder)) is None:
        return
    before: dict[str, Any] = {"recipe": None, **old.training}
    before |= {"model": asdict(old.model), "prompt": asdict(old.prompt)}
    before["layers"] = sorted(old.training.get("layers_tried", [old.layer]))
    before["latents"] = old.training.get("latents") or TrainOptions.usual_latents(before["recipe"], before.get("sae"))
    before |= {"score_samples": "in another job" if "score" in before else before.get("score_samples", "not set")}
    now = inputs | {"model": traces["model"], "prompt": traces["prompt"], "layers": sorted(layers)}
    if "model_files" in old.training.get("traces", ()) and "model_files" in inputs["traces"]:
        del now["model"]
    for name in ("solutions", "sae"):  # a file that is known by its content may have a new name
        if f"{name}_sha256" in before:
            del now[name]
    if change := next(manifest.differences(before, now), None):
        raise _refusal(folder, f"a bundle made with other settings: {change}")


def check_same_score(folder: Path | None, record: dict[str, Any]) -> None:
    if folder and (old := check_destination(folder)):
        if "score" not in old.training or old.network.digest() == record["from"]:
            raise _refusal(folder, "a bundle that this job did not make")
        if change := next(manifest.differences(old.training["score"], record), None):
            raise _refusal(folder, f"a bundle made with other settings: {change}")


def check_same_network(folder: Path | None, bundle: Bundle) -> None:
    if folder and (old := check_destination(folder)) and not _is_same(old, bundle):
        raise _refusal(folder, "another bundle")


def _is_same(one: Bundle, other: Bundle) -> bool:
    return (one.layer, one.network.digest()) == (other.layer, other.network.digest())


def saved(bundle: Bundle, folder: Path | None) -> Bundle:
    """A rerun that arrives at the same network keeps what was tuned since, unless it tuned that again."""
    if not progress.is_first_process():
        return bundle
    if folder:
        if (old := check_destination(folder)) and _is_same(old, bundle):
            if old.steering and not bundle.steering:
                progress.say(f"{folder} holds the same network, already tuned, and stays as it is")
                bundle = old
            bundle = replace(bundle, voting=old.voting | bundle.voting)
        save(bundle := replace(bundle, name=str(folder), folder=folder.resolve()), folder)
    bundle.announce()
    return bundle
