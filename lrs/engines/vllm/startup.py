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
from lrs.engines.vllm.catalog import CATALOG_KEY, PREFIX, Served
from lrs.errors import LRSError

NAME = r"[\w.-]+"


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


def unsupported(config: Any) -> list[str]:
    """Each feature in `config` that would give wrong or unsteered text, with its fix."""
    from vllm import envs

    model, parallel = config.model_config, config.parallel_config
    features = {
        "speculative decoding (drop --speculative-config)": config.speculative_config is not None,
        "pipeline parallelism (drop --pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        "dual-batch overlap (drop --enable-dbo and --ubatch-size)": parallel.use_ubatching,
        "context parallelism (drop --decode-context-parallel-size)": parallel.decode_context_parallel_size > 1,
        "context parallelism (drop --prefill-context-parallel-size)": parallel.prefill_context_parallel_size > 1,
        "sequence-parallel MoE (drop --enable-expert-parallel)": parallel.use_sequence_parallel_moe,
        "sequence parallelism (drop --enable-hc-sp)": parallel.enable_hc_sp,
        "batch-sharded sampling (drop --enable-batch-sharded-sampling)": parallel.enable_batch_sharded_sampling,
        "the monokernel (drop --monokernel)": config.kernel_config.monokernel,
        "KV connectors (drop --kv-transfer-config and --kv-offloading-size)": config.kv_transfer_config is not None,
        "fast prefill (drop --kv-sharing-fast-prefill)": config.cache_config.kv_sharing_fast_prefill,
        "the Rust front end (set VLLM_USE_RUST_FRONTEND=0)": envs.VLLM_USE_RUST_FRONTEND,
        "models that do not generate (drop --runner pooling)": model.runner_type != "generate",
        "encoder-decoder and diffusion models (drop --latent-steering)": model.is_encoder_decoder or model.is_diffusion,
    }
    return [feature for feature, is_on in features.items() if is_on]


def hub_name(model: str) -> str:
    """In offline mode vLLM swaps a model's Hub id for its folder in the cache."""
    cached = re.search(r"models--(.+?)--(.+?)/snapshots/", model)
    return "/".join(cached.groups()) if cached else model


def create_steering_config(engine_args: Any, create: Callable[[], Any]) -> Any:
    sources = parse_bundles(engine_args.additional_config[KEY])
    bundles = {name: load(source) for name, source in sources.items()}
    defaults = engine_args.additional_config.get(DEFAULTS_KEY)
    served = [
        Served(
            name,
            os.path.abspath(sources[name]) if os.path.isdir(sources[name]) else sources[name],
            checksum(sources[name]),
            bundle.layer,
            served_settings(bundle, {} if defaults is None else defaults),
            bundle.scorer,
            bool(bundle.scope_gate),
        )
        for name, bundle in bundles.items()
    ]
    catalog = {"version": __version__, "bundles": [asdict(bundle) for bundle in served]}
    engine_args.additional_config = {**engine_args.additional_config, KEY: sources, CATALOG_KEY: catalog}
    config = create()
    if features := unsupported(config):
        raise LRSError(f"latent steering cannot be combined with {'; '.join(features)}")
    model = ModelInfo.of(config.model_config.hf_config, hub_name(config.model_config.model))
    for bundle in bundles.values():
        bundle.check_model(model)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    parallel.worker_cls = hooks.extended_name("lrs.engines.vllm.worker", parallel.worker_cls)
    scheduler.scheduler_cls = hooks.extended_name("lrs.engines.vllm.scheduler", scheduler.get_scheduler_cls())
    return config
