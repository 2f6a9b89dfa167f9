"""The scope gate in `generate()`, in our own loop, and in the bookkeeping of a vLLM worker."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lrs
from lrs.core.site import Site
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.states import layer_states
from lrs.engines.protocol import Sampling
from lrs.engines.vllm import entries
from lrs.engines.vllm.plan import Choice, Plan
from lrs.engines.vllm.rows import Rows
from lrs.engines.vllm.slots import Slot
from tests import tiny

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# They share an opening, which our own loop reads apart.
PROMPTS = [[5, 6, 7, *tiny.prompt(1 + seed, seed)] for seed in range(10)]


@pytest.fixture(scope="module")
def world():
    model = tiny.model()
    bundle = tiny.gated(model, tiny.bundle(model)).with_settings(reward_threshold=1)
    ends = torch.stack([states[-1] for states in layer_states(model, bundle.layer, PROMPTS)])
    verdicts = bundle.scope_gate.admits(ends).tolist()
    assert 2 <= sum(verdicts) <= 8
    stock, steered = (
        [tiny.solo(model, bundle, ids, 20, **settings) for ids in PROMPTS]
        for settings in ({"mode": "off"}, {"scope": "all"})
    )
    assert all(one[0] != other[0] for one, other in zip(stock, steered, strict=True))
    expected = [pair[verdict] for verdict, *pair in zip(verdicts, stock, steered, strict=True)]
    return SimpleNamespace(model=model, bundle=bundle, ends=ends, verdicts=verdicts, expected=expected)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}])
def test_generate_steers_only_the_rows_in_scope_and_the_rest_keep_their_logits(world, options):
    model = tiny.model().to(DEVICE)
    batch = tiny.tokenizer().pad({"input_ids": PROMPTS}, return_tensors="pt").to(DEVICE)
    options = options | {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    with lrs.steer(model, world.bundle) as run:
        output = model.generate(**batch, **options)
    logits, stock = (torch.stack(found.logits, 1) for found in (output, model.generate(**batch, **options)))

    assert [trace.in_scope for trace in run.traces] == world.verdicts
    for row, (trace, (tokens, expected)) in enumerate(zip(run.traces, world.expected, strict=True)):
        assert output.sequences[row, 13:][: len(tokens)].tolist() == tokens
        assert trace.reward == pytest.approx(expected.reward, abs=1e-4)
        assert torch.equal(logits[row], stock[row]) == (trace.score is None) == (not trace.in_scope)


def test_our_own_loop_decides_alike(world):
    engine = HFEngine(world.model, tiny.tokenizer(), world.bundle, batch_size=6)
    groups = engine.complete(PROMPTS, Sampling(20), world.bundle.settings)
    assert [answer.steering["in_scope"] for (answer,) in groups] == world.verdicts
    for (answer,), (tokens, trace) in zip(groups, world.expected, strict=True):
        assert (answer.token_ids, answer.steering["steered"]) == (tokens, trace.steered)


def test_samples_share_a_verdict_and_unscored_ones_are_never_dropped(world):
    settings, model = world.bundle.settings.updated({"stop_below": 1}), world.model
    groups = HFEngine(model, tiny.tokenizer(), world.bundle).complete(PROMPTS, Sampling(24, 1, samples=2), settings)
    with lrs.steer(model, world.bundle, stop_below=1) as run:
        batch = tiny.tokenizer().pad({"input_ids": PROMPTS}, return_tensors="pt")
        model.generate(**batch, max_new_tokens=24, do_sample=True, num_return_sequences=2)
    for results in ([answer.steering for group in groups for answer in group], [t.summary() for t in run.traces]):
        assert [result["in_scope"] for result in results] == np.repeat(world.verdicts, 2).tolist()
        assert {result["in_scope"] for result in results if result.get("dropped")} == {True}


def test_score_reads_text_that_is_out_of_scope(world):
    prompt = PROMPTS[world.verdicts.index(False)]
    assert 0 < lrs.score(world.model, world.bundle, [*prompt, 8, 9, 10], len(prompt)).score < 1


def test_a_worker_keeps_rows_out_before_the_host_has_the_verdict(world):
    """On a GPU the op is replayed from a graph, and any wait for the device is an error."""
    bundle, count = world.bundle, len(PROMPTS)
    site = Site(bundle.network, DEVICE, count, kept_rows=count)
    rows, slots = Rows([Slot(site, bundle)], count, DEVICE), np.arange(count)[::-1].copy()
    for slot in slots:
        rows.admit(slot, Plan((Choice(0, bundle.settings),)), 1)
    batch = SimpleNamespace(
        idx_mapping_np=slots,
        expanded_idx_mapping=torch.tensor(slots, device=DEVICE),
        logits_indices=torch.arange(count, device=DEVICE),
        query_start_loc_np=np.arange(count + 1),
        num_scheduled_tokens=np.ones(count, dtype=np.int32),
        num_tokens_after_padding=count,
        cu_num_logits_np=np.arange(count + 1),
        num_draft_tokens=0,
    )
    states = world.ends.to(DEVICE)
    hidden, steps = states.clone(), []

    def forward():
        torch.ops.lrs.step(hidden, None, site.key)

    with ExitStack() as undo:
        if DEVICE.type == "cuda":
            forward()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                forward()
            forward = graph.replay
            torch.cuda.set_sync_debug_mode("error")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        for position in range(3):
            for slot, verdict in zip(slots, world.verdicts, strict=True) if position == 2 else ():
                rows.settle(slot, verdict)
            batch.num_computed_tokens_np = np.full(count, position)
            hidden.copy_(states)
            rows.before_forward(batch)
            forward()
            steps.append((rows.after_forward(), (hidden != states).any(1)))

    assert [changed.tolist() for _, changed in steps] == [[False] * count, world.verdicts, world.verdicts]
    assert steps[0][0][:, entries.REWARD].tolist() == world.verdicts
