"""The bundles that an engine serves, and what a request asks of them. Needs no weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any

from lrs.core.settings import Settings
from lrs.core.trace import Scorer
from lrs.engines.vllm.plan import Choice, Plan
from lrs.errors import LRSError

PREFIX = "lrs_"
CATALOG_KEY = "latent_steering_catalog"


@dataclass(frozen=True)
class Served:
    name: str
    source: str
    checksum: str
    slot: int
    layer: int
    settings: Settings
    scorer: Scorer
    has_gate: bool
    feature_ids: list[int]

    def choice(self, given: Mapping[str, Any]) -> Choice:
        settings = self.settings.resolved(given, self.has_gate, PREFIX)
        settings.check_against(self.feature_ids, self.scorer, PREFIX)
        return Choice(self.slot, settings)


def _switch(given: dict[str, Any], name: str, default: int) -> bool:
    if (value := given.pop(PREFIX + name, default)) not in (0, 1):
        raise LRSError(f"{PREFIX}{name} must be 0 or 1; got {value!r:.60}")
    return bool(value)


class Catalog:
    """Starts from `additional_config`, which reaches every process. Only the front end's copy changes after that."""

    def __init__(self, additional_config: Any = None) -> None:
        stored = (additional_config.get(CATALOG_KEY) if isinstance(additional_config, dict) else None) or {}
        self.bundles = [
            Served(**entry | {"settings": Settings(**entry["settings"]), "scorer": Scorer(**entry["scorer"])})
            for entry in stored.get("bundles", ())
        ]
        self.is_live = "spare_slots" in stored
        self.slots = list(islice(cycle(self.bundles), len(self.bundles) + stored.get("spare_slots", 0)))
        """for each slot, the start-up bundle whose layer and shape it has"""

    def plan(self, extra_args: Mapping[str, Any] | None) -> Plan:
        given = {key: (extra_args or {})[key] for key in steering_keys(extra_args)}
        if given and not self.slots:
            key = next(iter(given))
            raise LRSError(f"{key!r:.60} was sent, but this engine has no bundle: start it with --latent-steering")
        per_token, is_routed = _switch(given, "trace", 0), _switch(given, "route", 1)
        bundles = self.bundles if is_routed else self.bundles[:1]
        if f"{PREFIX}bundle" in given:
            name = given.pop(f"{PREFIX}bundle")
            if not (bundles := [bundle for bundle in self.bundles if bundle.name == name]):
                names = ", ".join(bundle.name for bundle in self.bundles) or "none"
                raise LRSError(f"{PREFIX}bundle must be a loaded bundle ({names}); got {name!r:.60}")
        if not bundles:
            if Settings("off").updated(given, PREFIX).mode != "off":
                raise LRSError(f"{PREFIX}mode needs a bundle, and all were unloaded")
            return Plan(per_token=per_token)
        if len(bundles) > 1 and given.get(f"{PREFIX}features"):
            raise LRSError(f"{PREFIX}features needs {PREFIX}bundle here, since each bundle has features of its own")
        first = bundles[0].choice(given)
        choices = [bundle.choice(given) for bundle in bundles if bundle.has_gate]
        gated = tuple(choice for choice in choices if choice.settings.asks_gate)
        # A bundle that asks no gate would take every request, which only the first may do unnamed.
        is_fallback = not gated or (first not in gated and first.settings.mode != "off")
        return Plan(gated, first if is_fallback else None, per_token)


def request_arguments(settings: Settings) -> dict[str, Any]:
    """The keys that ask the first bundle for `settings` and for per-token results."""
    return {PREFIX + name: value for name, value in (asdict(settings) | {"trace": 1, "route": 0}).items()}


def steering_keys(arguments: Mapping[str, Any] | None) -> list[str]:
    """Keys meant for us. Near misses count, so that they are refused and not ignored."""
    return [key for key in arguments or () if isinstance(key, str) and key[:4].lower() in (PREFIX, "lrs-", "lrs")]
