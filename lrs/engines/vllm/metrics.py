"""Prometheus metrics, counted as each sequence ends. They exist only once a bundle is served."""

import functools
from collections.abc import Iterable
from typing import Any

from lrs.engines.vllm.catalog import Served


@functools.cache
def _instruments() -> dict[str, Any]:
    from prometheus_client import Counter, Histogram

    labels = ("bundle", "checksum", "mode")
    return {
        "sequences": Counter("lrs_sequences", "Sequences that ended or were aborted", labels),
        "out_of_scope": Counter("lrs_out_of_scope", "Sequences that the scope gate left alone", labels),
        "dropped": Counter("lrs_dropped", "Sequences that lrs_stop_below ended", labels),
        "scored_tokens": Counter("lrs_scored_tokens", "Tokens that the reward model scored", labels),
        "steered_tokens": Counter("lrs_steered_tokens", "Tokens whose state was corrected", labels),
        "score": Histogram("lrs_score", "Scores of sequences", labels, buckets=[tenth / 10 for tenth in range(1, 11)]),
    }


@functools.cache
def _loaded() -> Any:
    from prometheus_client import Gauge

    return Gauge(
        "lrs_bundle_loaded", "1 while new requests may use it", ("bundle", "checksum"), multiprocess_mode="max"
    )


def set_loaded(bundles: Iterable[Served], is_loaded: bool) -> None:
    for bundle in bundles:
        _loaded().labels(bundle.name, bundle.checksum).set(is_loaded)


def observe(result: dict[str, Any]) -> None:
    labels = result["bundle"] or "", result["checksum"] or "", result["mode"]
    meters = {name: instrument.labels(*labels) for name, instrument in _instruments().items()}
    meters["sequences"].inc()
    meters["out_of_scope"].inc(result["in_scope"] is False)
    meters["dropped"].inc("dropped" in result)
    for name in ("scored_tokens", "steered_tokens"):
        meters[name].inc(result[name])
    if result["score"] is not None:
        meters["score"].observe(result["score"])
