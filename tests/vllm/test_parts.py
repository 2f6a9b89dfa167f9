"""Parts of the plugin that can be tested without an engine."""

import copy
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.settings import Settings
from lrs.core.site import Site
from lrs.core.trace import Scorer
from lrs.engines.vllm import drafts
from lrs.engines.vllm.catalog import CATALOG_KEY, Catalog, Served, request_arguments
from lrs.engines.vllm.plan import Plan
from lrs.engines.vllm.slots import Slot
from lrs.errors import LRSError
from tests.synthetic import default_network

CPU = torch.device("cpu")
KINDS = {
    "gated": (Settings(), True),
    "all": (Settings(scope="all"), True),
    "no_gate": (Settings(), False),
    "off": (Settings("off"), True),
}


def catalog(kinds):
    served = [
        Served(str(slot), "", "", slot, 0, KINDS[kind][0], Scorer(), KINDS[kind][1], [0])
        for slot, kind in enumerate(kinds.split())
    ]
    return Catalog({CATALOG_KEY: {"bundles": list(map(asdict, served))}})


@pytest.mark.parametrize(
    ("kinds", "keys", "gated", "otherwise"),
    [
        ("gated gated", {}, [0, 1], None),
        ("gated gated", {"lrs_bundle": "1"}, [1], None),
        ("gated gated", {"lrs_scope": "all"}, [], (0, "steer")),
        ("gated gated", {"lrs_mode": "off"}, [], (0, "off")),
        ("gated gated", request_arguments(Settings()), [0], None),
        ("gated all no_gate", {}, [0], None),
        ("all gated", {}, [1], (0, "steer")),
        ("no_gate gated", {}, [1], (0, "score")),
        ("off gated", {}, [1], None),
        ("off off", {"lrs_mode": "steer"}, [0, 1], None),
    ],
)
def test_who_may_take_a_request(kinds, keys, gated, otherwise):
    plan, parameters = catalog(kinds).plan(keys), SimpleNamespace(extra_args=keys | {"latent_steering": "forged"})
    assert [slot for slot, _ in plan.gated] == gated
    assert (plan.otherwise and (plan.otherwise.slot, plan.otherwise.settings.mode)) == otherwise
    plan.attach(parameters)
    assert Plan.of(parameters) == plan


def test_drafts_are_cut_at_the_first_one_that_should_have_been_steered():
    # Threshold, whether each row was steered, its confidence, and the tokens that the sampler kept.
    requests = [
        (0.5, [0, 0, 0, 0], [0.9, 0.2, 0.2, 0.8], 4),
        (0.5, [0, 1, 0], [0.1, 0.7, 0.3], 3),  # its reward had the unsure draft steered anyway
        (0.5, [0], [0.4], 0),  # a chunk of a prompt
        (0.0, [0, 0], [0.1, 0.15], 2),
        (0.5, [0, 0, 0], [0.6, 0.1, 0.9], 1),  # the wrong guess comes after a rejection
    ]
    table = torch.tensor([[0, fired, threshold] for threshold, gates, *_ in requests for fired in gates])
    confidence = torch.tensor([value for *_, values, _ in requests for value in values])
    widths, sampled = torch.tensor([(len(gates), kept) for _, gates, _, kept in requests], dtype=torch.int32).T.clone()
    depth = torch.cat([torch.arange(width, dtype=torch.int32) for width in widths])
    batch = SimpleNamespace(expanded_local_pos=depth, cu_num_logits=nn.functional.pad(widths.cumsum(0).int(), (1, 0)))
    rejected = torch.tensor([0, 0, 0, 0, 2], dtype=torch.int32)

    newest = drafts.cut(batch, table, confidence, sampled, rejected)

    assert (sampled.tolist(), rejected.tolist()) == ([2, 3, 0, 2, 1], [2, 0, 0, 0, 2])
    assert newest.tolist() == pytest.approx([0.2, 0.3, 0.4, 0.15, 0.6])


def steered(step, states):
    hidden, rows = states.clone(), len(states)
    step(
        hidden,
        None,
        torch.tensor([Settings().row()] * rows),
        torch.ones(rows),
        torch.zeros(rows, 2),
        *[states[:1] * 0] * 2,
    )
    return hidden - states


def test_refilled_slot_keeps_the_kernels_buffers_and_refuses_another_shape(monkeypatch):
    """A captured graph goes on launching what it launched before."""
    monkeypatch.setenv("LRS_BACKEND", "triton")
    old, new, wider = (
        Bundle(ModelInfo("", "", 64, 1), 0, default_network(64, 24, width, seed))
        for seed, width in enumerate((32, 32, 48))
    )
    new = replace(new, network=replace(new.network, sae=replace(new.network.sae, input_scale=0.3), gradient_floor=0.7))
    old = replace(old, network=replace(old.network, gradient_floor=2.0))
    slot, states = Slot(Site(old.network, CPU, 4), old), torch.randn(4, 64)
    captured = copy.copy(slot.site.step)

    slot.refill(new)
    with pytest.raises(LRSError, match="another shape"):
        slot.refill(wider)

    expected = steered(new.network.step, states)
    assert slot.bundle is new and (steered(captured, states) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_op_outlives_an_offloader_that_replaces_forward(compiled):
    from vllm.model_executor.offloader.prefetch import PrefetchOffloader

    from lrs.engines.vllm.taps import Tap

    model, site = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), Site(default_network(64, 24, 32), CPU, 4)
    inputs = torch.randn(4, 64)
    stock = model(inputs)
    PrefetchOffloader._hook_module_forward(SimpleNamespace(prefetch_step=1, module_offloaders=[None]), 0, model[0])
    Tap(model[0], [site.key], has_ranks=False)
    site.settings[:] = torch.tensor(Settings().row())
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    for _ in range(3):
        assert torch.allclose(run(inputs) - stock, steered(site.step, stock), atol=1e-5)
