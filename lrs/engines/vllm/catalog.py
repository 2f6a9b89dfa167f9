"""The bundles that an engine serves, and what a request asks of them. Needs no weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from lrs.core.settings import Settings
from lrs.core.trace import Scorer
from lrs.errors import LRSError

PREFIX = "lrs_"
CATALOG_KEY = "latent_steering_catalog"


@dataclass(frozen=True)
class Served:
    name: str
    source: str
    checksum: str
    layer: int
    settings: Settings
    scorer: Scorer
    has_gate: bool


class Choice(NamedTuple):
    """A request's effective steering."""

    position: int
    bundle: Served
    settings: Settings
    per_token: bool

    @property
    def is_gated(self) -> bool:
        return self.bundle.has_gate and self.settings.asks_gate


class Catalog:
    """Read from `additional_config`, which reaches every process and is part of the compile cache's key."""

    def __init__(self, additional_config: Any = None) -> None:
        stored = additional_config.get(CATALOG_KEY) if isinstance(additional_config, dict) else None
        self.bundles = [
            Served(**entry | {"settings": Settings(**entry["settings"]), "scorer": Scorer(**entry["scorer"])})
            for entry in (stored["bundles"] if stored else ())
        ]

    def check(self, extra_args: Mapping[str, Any] | None) -> None:
        if self.bundles:
            self.choose(extra_args)
        elif keys := steering_keys(extra_args):
            raise LRSError(f"{keys[0]!r:.60} was sent, but this engine has no bundle: start it with --latent-steering")

    def choose(self, extra_args: Mapping[str, Any] | None) -> Choice:
        given = {key: (extra_args or {})[key] for key in steering_keys(extra_args)}
        names = [bundle.name for bundle in self.bundles]
        name, per_token = given.pop(f"{PREFIX}bundle", names[0]), given.pop(f"{PREFIX}trace", 0)
        if name not in names:
            raise LRSError(f"{PREFIX}bundle must be one of {', '.join(names)}; got {name!r:.60}")
        if per_token not in (0, 1):
            raise LRSError(f"{PREFIX}trace must be 0 or 1; got {per_token!r:.60}")
        position = names.index(name)
        bundle = self.bundles[position]
        settings = bundle.settings.resolved(given, bundle.has_gate, PREFIX)
        return Choice(position, bundle, settings, bool(per_token))


def request_arguments(settings: Settings) -> dict[str, Any]:
    """The keys that ask for `settings` and for per-token results."""
    return {PREFIX + name: value for name, value in (asdict(settings) | {"trace": 1}).items()}


def steering_keys(arguments: Mapping[str, Any] | None) -> list[str]:
    """Keys meant for us. Near misses count, so that they are refused and not ignored."""
    return [key for key in arguments or () if isinstance(key, str) and key[:4].lower() in (PREFIX, "lrs-", "lrs")]
