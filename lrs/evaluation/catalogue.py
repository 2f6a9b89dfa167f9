"""Descriptions of features: their fields, their page, and the file in which a bundle may keep them."""

from collections.abc import Sequence

from pydantic import ValidationError

from lrs.core.bundle import Bundle
from lrs.core.bundle_files import FEATURES
from lrs.errors import LRSError
from lrs.evaluation.results import Figures
from lrs.files import write_file
from lrs.reports.page import Page, rendered, tag

LEGEND = (
    "A weight is the change in the reward's logit when the feature rises by one standard deviation. "
    "A move is the mean size of a step along the feature. The marked token is where the feature is strongest."
)


class Example(Figures, frozen=True):
    before: str
    token: str
    after: str
    activation: float


class Feature(Figures, frozen=True):
    id: int
    share_active: float
    reward_weight: float
    moved: float
    mean_shift: float
    examples: list[Example]
    promotes: list[str]
    neuronpedia_id: str | None


class _Kept(Figures, frozen=True):
    network: str
    features: list[Feature]


def keep(bundle: Bundle, features: list[Feature]) -> None:
    assert bundle.folder
    kept = _Kept(network=bundle.network.digest(), features=features)
    write_file(bundle.folder / FEATURES, kept.model_dump_json().encode())


def kept_features(bundle: Bundle) -> list[Feature]:
    """None, unless the bundle's folder holds descriptions of this very network."""
    if not bundle.folder or not (path := bundle.folder / FEATURES).exists():
        return []
    try:
        kept = _Kept.model_validate_json(path.read_bytes())
    except ValidationError:
        raise LRSError(f"{path} is damaged: delete it, or write it again with lrs features") from None
    return kept.features if kept.network == bundle.network.digest() else []


def features_page(bundle: Bundle, features: Sequence[Feature]) -> Page:
    parts = [tag("p", f"Layer {bundle.layer} of {bundle.model.id}. {LEGEND}")]
    return Page(f"Features of {bundle.name}", [*parts, rendered("features.html", features=features)])
