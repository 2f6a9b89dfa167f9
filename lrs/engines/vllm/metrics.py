"""Prometheus metrics, counted as each sequence ends. They exist only once a bundle is served."""

import functools
from typing import Any


@functools.cache
def _instruments() -> dict[str, Any]:
    from prometheus_client import Counter, Histogram

    labels = ("bundle", "mode")
    return {
        "sequences": Counter("lrs_sequences", "Sequences that ended or were aborted", labels),
        "out_of_scope": Counter("lrs_out_of_scope", "Sequences that the scope gate left alone", labels),
        "scored_tokens": Counter("lrs_scored_tokens", "Tokens that the reward model scored", labels),
        "steered_tokens": Counter("lrs_steered_tokens", "Tokens whose state was corrected", labels),
        "score": Histogram("lrs_score", "Scores of sequences", labels, buckets=[tenth / 10 for tenth in range(1, 11)]),
    }


def observe(bundle: str, result: dict[str, Any]) -> None:
    meters = {name: instrument.labels(bundle, result["mode"]) for name, instrument in _instruments().items()}
    meters["sequences"].inc()
    meters["out_of_scope"].inc(result["in_scope"] is False)
    for name in ("scored_tokens", "steered_tokens"):
        meters[name].inc(result[name])
    if result["score"] is not None:
        meters["score"].observe(result["score"])
