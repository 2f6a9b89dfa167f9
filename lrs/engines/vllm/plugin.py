"""The entry point. vLLM runs it in every process of every user, so it only adds the flag."""

import contextlib
import functools
import importlib
import os
import sys
from typing import Any

from lrs.engines.vllm import DEFAULTS_KEY, KEY, hooks
from lrs.errors import LRSError

NEUTRAL_PLUGINS = "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"


@functools.cache
def register() -> None:
    for method, wrapper in (
        ("add_cli_args", _add_cli_args),
        ("from_cli_args", _from_cli_args),
        ("create_engine_config", _create_engine_config),
    ):
        # A vLLM without one of these must still start when nobody asks for steering.
        with contextlib.suppress(ImportError, AttributeError):
            hooks.patch("plugin", method, wrapper)
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() == "auto" and not hooks.moved("rust"):
        hooks.patch("rust", "outside_rollout_scope", _outside_rollout_scope)


def _outside_rollout_scope(original: Any, args: Any, *rest: Any) -> Any:
    """vLLM avoids its Rust front end if any plugin is installed. Ours is a reason only when steering is asked for."""
    if getattr(args, KEY, None) is None and KEY not in (getattr(args, "additional_config", None) or ()):
        known = original.__globals__
        known[NEUTRAL_PLUGINS] = {*known.get(NEUTRAL_PLUGINS, ()), ("latent-reward-steering", KEY)}
    return original(args, *rest)


def _add_cli_args(original: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    group = parser.add_argument_group("LatentSteering")
    group.add_argument(
        "--latent-steering",
        metavar="BUNDLE",
        help="Steer with a bundle: a shipped name, a folder or a Hub id. "
        "Give several as a=BUNDLE,b=BUNDLE; their scope gates then choose one for each request, or none.",
    )
    group.add_argument(
        "--latent-steering-defaults",
        metavar="JSON",
        help='Settings for requests that do not give their own. With {"mode": "off"}, a request must opt in.',
    )
    return parser


def _from_cli_args(original: Any, cls: type, args: Any, *rest: Any, **kwargs: Any) -> Any:
    engine_args = original(cls, args, *rest, **kwargs)
    for key in (KEY, DEFAULTS_KEY):
        if getattr(args, key, None) is not None:
            engine_args.additional_config = {**engine_args.additional_config, key: getattr(args, key)}
    return engine_args


def _create_engine_config(original: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    groups = ["frontend", "server"] if "vllm.entrypoints.launchers.app" in sys.modules else ["frontend"]
    additional = engine_args.additional_config
    if isinstance(additional, dict) and additional.get(KEY) is not None:
        hooks.require("plugin", *groups)
        from lrs.engines.vllm.startup import create_steering_config

        config = create_steering_config(engine_args, lambda: original(engine_args, *args, **kwargs))
    elif isinstance(additional, dict) and additional.get(DEFAULTS_KEY) is not None:
        raise LRSError("--latent-steering-defaults needs a bundle: add --latent-steering BUNDLE")
    else:
        config = original(engine_args, *args, **kwargs)
        if hooks.moved(*groups):
            return config
    # Without a bundle, these only refuse `lrs_*` keys.
    for group in groups:
        importlib.import_module(f"lrs.engines.vllm.{group}").install()
    return config
