"""What can go wrong when programs share a sum, and the check that a GPU passes before its first use."""

from dataclasses import replace

import pytest
import torch

from lrs.core.reference import reference_step
from lrs.core.self_check import CHECKED_ROWS, check_kernel
from lrs.core.settings import Settings
from lrs.core.site import Site, build_step
from lrs.errors import LRSError
from tests.core.test_step import DEVICE, run, states, worst_error
from tests.synthetic import RECIPES, default_network, paper_network, sparse_network

OFF = Settings(mode="off")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", ["default", "sparse", "paper"])
def test_a_row_has_the_same_bits_whatever_its_neighbours_and_the_size_of_the_batch(recipe, dtype, monkeypatch):
    make = sparse_network if recipe == "sparse" else default_network
    network = paper_network(1100)[0] if recipe == "paper" else make(1100, 70, 300)
    hidden, residual, own = states(35, 1100, dtype) / 4096, states(35, 1100, dtype, seed=1), Settings(step_size=0.5)
    residual[32] = torch.nan
    alone = run("triton", network, hidden[34:], own, residual[34:])
    # As in a batch of thousands: one program takes all the parts of a sum, and several tiles of rows.
    monkeypatch.setattr("lrs_kernels.step.SPREAD_ROWS", 16)
    monkeypatch.setattr("lrs_kernels.step.MAX_CLIMBING_TILES", 2)

    among = run("triton", network, hidden, [own, *[OFF] * 31, own, Settings(steps=2), own], residual)

    assert not torch.equal(alone[0], hidden[34:])
    assert torch.equal(among[0][34:], alone[0]) and among[1][34] == alone[1][0]


@pytest.mark.parametrize("make", [default_network, sparse_network])
def test_a_call_inherits_no_counter_and_no_part_from_the_last(make, monkeypatch):
    monkeypatch.setattr("lrs_kernels.step.SPREAD_ROWS", 32)
    network = make(600, 70, 300)
    step = build_step(network, DEVICE, "triton", 20)
    for seed, (rows, steps) in enumerate([(20, 2), (3, 1), (3, 1)]):
        source, results = states(rows, 600, seed=seed), torch.ones(rows, 2, device=DEVICE)
        hidden, settings = source.to(DEVICE, copy=True), results.new_tensor([Settings(steps=steps).row()] * rows)
        step(hidden, None, settings, results.new_ones(rows), results, results.new_zeros(1, 600), results)
        assert worst_error(source, hidden.cpu(), reference_step(network, source, 0.05, steps)[1]) < 1e-4


def test_the_shallow_products_of_a_gpu_in_fp32_match_autograd(monkeypatch):
    monkeypatch.setattr("lrs_kernels.tiles.INTERPRETED", False)
    network, hidden = default_network(300, 40, 150), states(2, 300)
    corrected, _, _ = run("triton", network, hidden, Settings(step_size=0.1, steps=2))
    assert worst_error(hidden, corrected, reference_step(network, hidden, 0.1, 2)[1]) < 1e-4


def test_scratch_for_a_long_prefill_is_smaller_than_its_states():
    step = build_step(default_network(3584), DEVICE, "triton", 8192)
    assert sum(buffer.nbytes for buffer in step.scratch.values()) < 8192 * 3584 * 2


FAULTS = {
    "corrections": lambda network: replace(network, directions=network.decoder * 1.3),
    "rewards": lambda network: replace(network, reward=replace(network.reward, value_bias=torch.tensor(0.5))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_self_check_passes_the_kernel_and_names_what_a_wrong_step_gets_wrong(dtype):
    network = default_network(40, 8, 16)
    check_kernel(build_step(network, DEVICE, "triton", CHECKED_ROWS), network, DEVICE, dtype)
    for name, spoil in FAULTS.items():
        with pytest.raises(LRSError, match=f"in its {name}\\."):
            check_kernel(spoil(network).step, network, torch.device("cpu"), dtype)
    with pytest.raises(LRSError, match="rewards, gates, corrections, kept states"):
        check_kernel(lambda *buffers: None, network, torch.device("cpu"), dtype)


@pytest.mark.gpu
def test_a_site_refuses_a_kernel_that_does_nothing(monkeypatch):
    monkeypatch.setattr("lrs_kernels.step.run", lambda launches, hidden: hidden.add_(0))
    with pytest.raises(LRSError, match="disagrees with the torch path"):
        Site(default_network(41, 8, 16), DEVICE, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_full_sized_replays_repeat_to_the_bit_in_any_batch(recipe, dtype):
    """A race shows as a change between replays. The states alternate, so that a stale part is a wrong one."""
    site = Site(RECIPES[recipe](3584), DEVICE, 2100, dtype=dtype)
    site.settings[:] = site.settings.new_tensor(
        [Settings(step_size=0.5, steps=1 + (row % 50 == 9)).row() for row in range(2100)]
    )
    sources = [states(2100, 3584, dtype, seed).to(DEVICE) for seed in range(2)]
    expected = [source.clone() for source in sources]
    for hidden in expected:
        torch.ops.lrs.step(hidden, None, site.key)
    assert not torch.equal(expected[0][-1], sources[0][-1])
    for rows in (1, 40, 256, 512):
        hidden, graph = sources[0][:rows].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.ops.lrs.step(hidden, None, site.key)
        wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)
        for turn in range(100):
            hidden.copy_(sources[turn % 2][:rows])
            graph.replay()
            wrong += (hidden != expected[turn % 2][:rows]).sum()
        assert wrong == 0, rows
