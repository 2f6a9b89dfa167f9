"""Features that a request pushes or suppresses. Settings hold them as text, `17:2,40:-1`, which any API can carry."""

import json
from collections.abc import Mapping
from typing import Any

from lrs.errors import LRSError

MAX_STRENGTH, MAX_PUSHED = 100, 512


def read_pushes(given: Any, label: str = "features") -> dict[int, float]:
    """Strengths by feature id, from a mapping, its JSON, or `ID:STRENGTH` pairs with commas or in a list."""
    try:
        value = json.loads(given) if isinstance(given, str) and given.lstrip().startswith("{") else given
        if not isinstance(value, Mapping):
            parts = value.split(",") if isinstance(value, str) else value
            value = [part.split(":") for part in parts if part.strip()]
        pairs = [
            (int(str(key)), float(str(size))) for key, size in (value.items() if isinstance(value, Mapping) else value)
        ]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise LRSError(
            f"{label} must give a strength for each feature id, as in 17:2,40:-1; got {given!r:.60}"
        ) from None
    if len(pairs) > min(len(dict(pairs)), MAX_PUSHED):
        raise LRSError(f"{label} must name each feature once, and at most {MAX_PUSHED}")
    for feature, strength in pairs:
        if not abs(strength) <= MAX_STRENGTH:
            raise LRSError(
                f"{label}: feature {feature} has strength {strength}; the limit is {MAX_STRENGTH} either way"
            )
    return dict(sorted(pairs))


def spelled(pushes: Mapping[int, float]) -> str:
    return ",".join(f"{feature}:{strength!r}" for feature, strength in pushes.items())
