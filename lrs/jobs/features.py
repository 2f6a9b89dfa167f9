"""`lrs.features`: what a bundle has learned, from the states in a trace store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from lrs import progress
from lrs.about import SHIPPED_BUNDLE
from lrs.core.bundle import Bundle
from lrs.core.bundle_files import load
from lrs.engines.protocol import Recording
from lrs.engines.replies import pieces_of, reply_ids
from lrs.engines.session import Model, Session
from lrs.errors import LRSError
from lrs.evaluation import catalogue
from lrs.evaluation.features import Passage, describe, promoted_tokens
from lrs.jobs.inputs import BundleLike, Folder, path_of
from lrs.training.store import TraceStore


def _states(store: TraceStore) -> Iterator[Tensor]:
    for index in progress.bar("reading traces", unit="shard", items=range(store.shard_count)):
        shard = store.read(index)
        yield from shard.states.split([trace.states for trace in shard.traces])


def _measured(bundle: Bundle, store: TraceStore, session: Session) -> list[catalogue.Feature]:
    store.require_complete()
    if store.layer != bundle.layer or not store.model.has_shape_of(bundle.model):
        raise LRSError(
            f"{store.folder} holds states of layer {store.layer} of {store.model}, which this bundle does not read"
        )
    engine, traces = session.local(bundle), list(store.traces())
    if (signature := store.signature()) and bundle.signature:
        bundle.check_states(store.model.id, signature.states[0], is_quantised=True)
    if not any(trace.states for trace in traces):
        raise LRSError(f"{store.folder} holds no states: its answers are one token long")
    recording, tokenizer = Recording(store.layer, store.settings["states_per_trace"]), engine.tokenizer

    def passage_of(index: int) -> Passage:
        trace = traces[index]
        prompt, was_cut = store.prompt.chat(trace.problem).token_ids(tokenizer), trace.outcome == "truncated"
        ids = reply_ids(tokenizer, prompt, trace.response, was_cut)
        # A model may spell its text with other tokens than the tokenizer would.
        return (
            (pieces_of(tokenizer, ids), recording.positions(trace.tokens - 1))
            if len(ids) + (not was_cut) == trace.tokens
            else None
        )

    return describe(
        bundle, _states(store), passage_of, promoted_tokens(engine.model, tokenizer, bundle.network.decoder)
    )


def features(
    bundle: BundleLike = SHIPPED_BUNDLE,
    traces: Folder | None = None,
    *,
    out: Folder | None = None,
    keep: bool = False,
    model: Model | None = None,
    **options: Any,
) -> list[catalogue.Feature]:
    """Every feature, those that steering moves most first. `out` is for a page.

    Without `traces`, they are those that the bundle keeps, or else measured on the store that `fit` left beside it.
    `keep` writes them, with the examples' text, into the bundle's folder.
    """
    bundle = load(bundle)
    if keep and bundle.folder != Path(bundle.name).expanduser().resolve():
        raise LRSError("`keep` needs the path of a bundle's folder; copy a shipped or Hub bundle there first")
    if traces or not (found := catalogue.kept_features(bundle)):
        beside = Path(f"{bundle.folder}.traces")
        if not traces and not (bundle.folder and beside.is_dir()):
            raise LRSError(f"bundle {bundle.name!r} keeps no examples: pass a store from lrs collect as `traces`")
        store = TraceStore(
            path_of(traces) or (layered if (layered := beside / f"layer-{bundle.layer}").is_dir() else beside)
        )
        with Session(model or bundle.model.id, **options) as session:
            found = _measured(bundle, store, session)
    if keep:
        catalogue.keep(bundle, found)
    if out:
        catalogue.features_page(bundle, found).save(out)
    return found
