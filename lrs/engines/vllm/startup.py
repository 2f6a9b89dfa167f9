"""Start-up: open the bundles, refuse what cannot be steered, and put our classes in vLLM's config."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from lrs.about import __version__
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.bundle_files import checksum, load
from lrs.core.settings import Settings
from lrs.engines.vllm import DEFAULTS_KEY, KEY, hooks
from lrs.engines.vllm.catalog import CATALOG_KEY, PREFIX, Catalog, Served
from lrs.engines.vllm.support import unknown_flags, unsupported
from lrs.errors import LRSError

NAME = r"[\w.-]+"
LIVE_VARIABLE, SPARE_VARIABLE = "LRS_ALLOW_RUNTIME_UPDATING", "LRS_SPARE_SLOTS"
SPARE_SLOTS, MOST_SPARE_SLOTS = 4, 64


def parse_bundles(value: Any) -> dict[str, str]:
    """Names and sources from `BUNDLE`, `a=BUNDLE,b=BUNDLE` or a dict."""
    if isinstance(value, str) and re.match(f"{NAME}=", value) and not os.path.isdir(value):
        pairs = [part.partition("=")[::2] for part in re.split(rf",\s*(?={NAME}=)", value)]
    else:
        pairs = list(value.items()) if isinstance(value, dict) else [("default", value)]
    if not pairs or not all(source and isinstance(source, str | os.PathLike) for _, source in pairs):
        raise LRSError(f"--latent-steering takes BUNDLE or a=BUNDLE,b=BUNDLE; got {value!r:.80}")
    if len(dict(pairs)) < len(pairs):
        raise LRSError(f"--latent-steering gives one name to two bundles: {value}")
    return {str(name): os.fspath(source) for name, source in pairs}


def served_settings(bundle: Bundle, defaults: Any) -> Settings:
    """The bundle's settings under the server's defaults: a dict or its JSON, with or without the keys' prefix."""
    try:
        given = json.loads(defaults) if isinstance(defaults, str) else defaults
        if not isinstance(given, dict):
            raise LRSError(f"""it takes a JSON object such as {{"mode": "off"}}; got {defaults!r:.60}""")
        changes = {str(name).removeprefix(PREFIX): value for name, value in given.items()}
        bundle.settings_for(changes)
        # Not yet resolved: a request may still set the scope.
        return bundle.settings.updated(changes)
    except ValueError as error:
        raise LRSError(f"--latent-steering-defaults: {error}") from None


def hub_name(model: str) -> str:
    """In offline mode vLLM swaps a model's Hub id for its folder in the cache."""
    cached = re.search(r"models--(.+?)--(.+?)/snapshots/", model)
    return "/".join(cached.groups()) if cached else model


def model_of(config: Any) -> ModelInfo:
    return ModelInfo.of(config.model_config.hf_config, hub_name(config.model_config.model))


def open_bundle(name: str, source: str, slot: int, additional_config: dict[str, Any]) -> tuple[Bundle, Served]:
    bundle, defaults = load(source), additional_config.get(DEFAULTS_KEY)
    settings = served_settings(bundle, {} if defaults is None else defaults)
    found = os.path.abspath(source) if os.path.isdir(source) else source
    facts = bundle.layer, settings, bundle.scorer, bool(bundle.scope_gate), bundle.network.sae.feature_ids.tolist()
    return bundle, Served(name, found, checksum(source), slot, *facts)


def _spare_slots(bundles: int) -> int:
    given = os.environ.get(SPARE_VARIABLE) or str(max(SPARE_SLOTS, bundles))
    if not given.isdecimal() or int(given) > MOST_SPARE_SLOTS:
        raise LRSError(f"{SPARE_VARIABLE} must be a whole number from 0 to {MOST_SPARE_SLOTS}; got {given!r:.60}")
    return int(given)


class SteeringConfig(dict[str, Any]):
    """vLLM's `additional_config`, with only what a graph holds in the compile cache's key: no path, name or setting."""

    def compile_factors(self) -> dict[str, Any]:
        others = {key: value for key, value in self.items() if key not in (KEY, DEFAULTS_KEY, CATALOG_KEY)}
        return others | {KEY: [__version__, *([served.layer, served.checksum] for served in Catalog(self).slots)]}


def create_steering_config(engine_args: Any, create: Callable[[], Any]) -> Any:
    additional = engine_args.additional_config
    sources = parse_bundles(additional[KEY])
    opened = [open_bundle(name, source, slot, additional) for slot, (name, source) in enumerate(sources.items())]
    catalog: dict[str, Any] = {"bundles": [asdict(served) for _, served in opened]}
    if is_live := os.environ.get(LIVE_VARIABLE, "").strip().lower() in ("1", "true"):
        catalog["spare_slots"] = _spare_slots(len(opened))
    engine_args.additional_config = {**additional, KEY: sources, CATALOG_KEY: catalog}
    unknown = unknown_flags(engine_args)  # first, as vLLM goes on to fill in its own values
    config = create()
    if features := unknown + unsupported(config, is_live):
        raise LRSError(f"latent steering cannot be combined with {'; '.join(features)}")
    for bundle, _ in opened:
        bundle.check_model(model_of(config))
    config.additional_config = SteeringConfig(config.additional_config)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    parallel.worker_cls = hooks.extended_name("lrs.engines.vllm.worker", parallel.worker_cls)
    scheduler.scheduler_cls = hooks.extended_name("lrs.engines.vllm.scheduler", scheduler.get_scheduler_cls())
    return config
