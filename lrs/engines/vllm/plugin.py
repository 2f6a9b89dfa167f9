"""The entry point. vLLM runs it in every process of every user, so it only adds the flag."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any

from lrs.engines.vllm import KEY, hooks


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


def _add_cli_args(original: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    parser.add_argument_group("LatentSteering").add_argument(
        "--latent-steering",
        metavar="BUNDLE",
        help="Steer with a bundle: a shipped name, a folder or a Hub id. "
        "Give several as a=BUNDLE,b=BUNDLE; the first is the default.",
    )
    return parser


def _from_cli_args(original: Any, cls: type, args: Any, *rest: Any, **kwargs: Any) -> Any:
    engine_args = original(cls, args, *rest, **kwargs)
    if getattr(args, KEY, None) is not None:
        engine_args.additional_config = {**engine_args.additional_config, KEY: getattr(args, KEY)}
    return engine_args


def _create_engine_config(original: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    groups = ["frontend", "server"] if "vllm.entrypoints.launchers.app" in sys.modules else ["frontend"]
    additional = engine_args.additional_config
    if isinstance(additional, dict) and additional.get(KEY) is not None:
        hooks.require("plugin", *groups)
        from lrs.engines.vllm.startup import create_steering_config

        config = create_steering_config(engine_args, lambda: original(engine_args, *args, **kwargs))
    else:
        config = original(engine_args, *args, **kwargs)
        if hooks.moved(*groups):
            return config
    # Without a bundle, these only refuse `lrs_*` keys.
    for group in groups:
        importlib.import_module(f"lrs.engines.vllm.{group}").install()
    return config
