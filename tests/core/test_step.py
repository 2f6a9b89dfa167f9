"""Both implementations of the step against autograd. On a GPU the kernel is compiled; elsewhere it is interpreted."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lrs.core.paper import PaperRewardModel
from lrs.core.reference import reference_step
from lrs.core.settings import Settings
from lrs.core.site import Site, build_step
from lrs_kernels.layout import KEEP
from tests.synthetic import default_network, paper_network

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def states(rows, width, dtype=torch.float32, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(backend, network, hidden, rows, residual=None, confidence=None):
    """The corrected states, rewards and gates, for a list of settings or one for all rows."""
    rows = rows if isinstance(rows, list) else [rows] * len(hidden)
    corrected = hidden.to(DEVICE, copy=True)
    results = torch.full((len(hidden), 2), 7.0, device=DEVICE)
    build_step(network, DEVICE, backend, len(hidden))(
        corrected,
        None if residual is None else residual.to(DEVICE),
        torch.tensor([row.row(place) for place, row in enumerate(rows, 1)], dtype=torch.float32, device=DEVICE),
        torch.tensor(confidence or [1.0] * len(hidden), device=DEVICE),
        results,
        torch.zeros(1, hidden.shape[1], device=DEVICE),
        torch.stack([network.sae.dense(row.pushes) for row in [Settings(), *rows]]).to(DEVICE),
    )
    return corrected.cpu(), results[:, 0].cpu(), results[:, 1].bool().tolist()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_each_row_gets_its_own_pushes_and_its_neighbours_keep_their_bits(backend, recipe):
    network = default_network(70, 40, 48) if recipe == "default" else paper_network(70)[0]
    hidden, plain = torch.randn(5, 70, generator=torch.Generator().manual_seed(0)), Settings(step_size=0.3)
    changes = [{"features": {0: 2, 9: -1}}, {}, {"features": {4: -50}, "step_size": 0}]
    changes += [{"features": {1: 1}, "reward_threshold": 0}, {"features": {1: 1}, "mode": "score"}]
    corrected, _, steered = run(backend, network, hidden, [plain.updated(change) for change in changes])

    scale = network.sae.encode(hidden)[1] if network.relative else torch.ones(5, 1)
    step, decoder = reference_step(network, hidden, 0.3, 1)[1], network.decoder
    expected = torch.stack([step[0] + scale[0] * (2 * decoder[0] - decoder[9]), step[1], -50 * scale[2] * decoder[4]])
    assert worst_error(hidden[:3], corrected[:3], expected) < 1e-4 and steered == [True] * 3 + [False] * 2
    assert torch.equal(corrected[3:], hidden[3:]) and torch.equal(
        corrected[1], run(backend, network, hidden, plain)[0][1]
    )


def worst_error(before, after, expected):
    return (((after.double() - before.double()) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@BACKENDS
@pytest.mark.parametrize(
    ("rows", "width", "latents", "steps"),
    [(1, 97, 5, 1), (3, 960, 10, 2), (17, 130, 33, 3), (5, 64, 7, 4), (2, 201, 512, 5)],
)
def test_folded_paper_model_matches_autograd_on_the_transformer(backend, rows, width, latents, steps):
    network, transformer = paper_network(width, latents)
    transformer.double()
    hidden = states(rows, width)
    reward, correction = reference_step(network, hidden, 0.3, steps, lambda z: (transformer(z[:, None])[:, 0],) * 2)

    corrected, got, steered = run(backend, network, hidden, Settings(step_size=0.3, steps=steps))

    assert worst_error(hidden, corrected, correction) < 1e-4
    assert torch.allclose(got.double(), reward, atol=1e-5)
    assert all(steered)


@BACKENDS
@settings(max_examples=12 if DEVICE.type == "cpu" else 5)  # each shape is compiled anew
@given(
    rows=st.integers(1, 35),
    width=st.integers(2, 300),
    latents=st.integers(5, 512),
    units=st.integers(8, 200),
    steps=st.integers(1, 5),
    split=st.booleans(),
    jump=st.booleans(),
    floor=st.sampled_from([1e-8, 1.0]),
)
def test_any_shape_matches_autograd(backend, rows, width, latents, units, steps, split, jump, floor):
    network = replace(default_network(width, latents, units), gradient_floor=floor)
    if jump:
        thresholds = torch.linspace(0, 0.5, latents)
        network = replace(network, sae=replace(network.sae, activation="jumprelu", threshold=thresholds))
    hidden, residual = states(rows, width), states(rows, width, seed=1) if split else None
    reward, correction = reference_step(network, hidden + residual if split else hidden, 0.1, steps)

    corrected, got, _ = run(backend, network, hidden, Settings(step_size=0.1, steps=steps), residual)

    assert worst_error(hidden, corrected, correction) < 1e-4
    assert torch.allclose(got.double(), reward, atol=1e-5)


@BACKENDS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.01)])
def test_half_precision_states_get_the_correction(backend, dtype, tolerance):
    network, hidden, residual = default_network(200, 40, 64), states(4, 200, dtype), states(4, 200, dtype, seed=1)
    _, correction = reference_step(network, hidden.double() + residual.double(), 0.2, 2)
    corrected, _, _ = run(backend, network, hidden, Settings(step_size=0.2, steps=2), residual)
    assert worst_error(hidden, corrected, correction) < tolerance


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_row_has_its_own_gate_and_unfired_rows_keep_their_bits(backend, dtype):
    network, hidden = default_network(70, 20, 32), states(8, 70, dtype)
    hidden[:, 0], hidden[0, 1] = -0.0, torch.nan
    reward, _ = reference_step(network, hidden, 0.1, 1)
    rows = [
        Settings(mode="off"),
        Settings(mode="score"),
        Settings(reward_threshold=reward[2].item() + 0.01, step_size=0.3, steps=3),
        Settings(reward_threshold=reward[3].item() - 0.01),
        Settings(reward_threshold=0, confidence_threshold=0.6, step_size=0.2),
        Settings(reward_threshold=0, confidence_threshold=0.4),
        Settings(mode="score", confidence_threshold=1),
        Settings(mode="off"),
    ]

    corrected, got, steered = run(backend, network, hidden, rows, confidence=[0.5] * 8)

    assert steered == [False, False, True, False, True, False, False, False]
    assert got[0] == got[7] == 0 and torch.allclose(got[1:7].double(), reward[1:7], atol=3e-3)
    for index, row in enumerate(rows):
        if steered[index]:
            _, correction = reference_step(network, hidden[index, None], row.step_size, row.steps)
            assert worst_error(hidden[index], corrected[index], correction) < 0.04
        else:
            assert torch.equal(corrected[index].view(torch.uint8), hidden[index].view(torch.uint8))


@BACKENDS
@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_huge_states_the_mean_and_a_zero_gradient_stay_finite_in_fp16(backend, recipe):
    network = paper_network(64)[0] if recipe == "paper" else default_network(64, 16, 32)
    network = replace(network, sae=replace(network.sae, mean=network.sae.mean.half().float()))
    hidden = torch.stack([states(1, 64)[0] * 1500, network.sae.mean, torch.full((64,), 65000.0)]).half()
    flat = replace(network, reward=replace(network.reward, guide=network.reward.guide * 0))

    corrected, reward, steered = run(backend, network, hidden, Settings(step_size=2, steps=2))

    assert corrected.isfinite().all() and reward.isfinite().all() and all(steered)
    assert torch.equal(run(backend, flat, hidden, Settings(step_size=2))[0], hidden)


@BACKENDS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01), (torch.float16, 3e-3)])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_state_in_several_parts_matches_autograd_in_every_type(backend, recipe, dtype, tolerance):
    network = paper_network(1100)[0] if recipe == "paper" else default_network(1100, 70, 300)
    # The state is in the residual, so that the rounding of `hidden` does not hide the kernel's own.
    hidden, residual = states(5, 1100, dtype) / 4096, states(5, 1100, dtype, seed=1)
    reward, correction = reference_step(network, hidden.double() + residual.double(), 0.5, 1)

    corrected, got, _ = run(backend, network, hidden, Settings(step_size=0.5), residual)

    errors = (corrected.double() - hidden.double() - correction).norm(dim=1) / correction.norm(dim=1)
    # Rounding can tip one of the paper's ReLUs, which changes that row's gradient.
    assert errors.median() < tolerance and errors.max() < (0.1 if recipe == "paper" else tolerance)
    assert torch.allclose(got.double(), reward, atol=tolerance / 3)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_states_and_weights_beyond_the_range_of_fp16_keep_their_digits(size):
    network = default_network(200, 40, 64)
    sae = replace(network.sae, mean=network.sae.mean * size, input_scale=1 / size)
    network = replace(network, sae=sae, reward=replace(network.reward, guide=network.reward.guide * size))
    hidden = (states(3, 200) * size).bfloat16()
    corrected, _, _ = run("triton", network, hidden, Settings(step_size=2, steps=2))
    assert worst_error(hidden, corrected, reference_step(network, hidden, 2, 2)[1]) < 0.01


@BACKENDS
def test_a_norm_wider_than_a_tile_matches_autograd(backend):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        reward = PaperRewardModel(10, width=300, depth=1, feed_forward=40).folded()
    network, hidden = replace(paper_network(50)[0], reward=reward), states(2, 50)
    corrected, _, _ = run(backend, network, hidden, Settings(step_size=0.3))
    assert worst_error(hidden, corrected, reference_step(network, hidden, 0.3, 1)[1]) < 1e-4


@BACKENDS
def test_op_corrects_states_that_cannot_be_viewed_flat(backend, monkeypatch):
    monkeypatch.setenv("LRS_BACKEND", backend)
    network, hidden = default_network(40, 8, 16), states(6, 40).view(2, 3, 40).transpose(0, 1)
    site = Site(network, DEVICE, 6, dtype=hidden.dtype)
    site.settings[:] = torch.tensor(Settings().row())
    corrected = hidden.to(DEVICE, copy=True)
    torch.ops.lrs.step(corrected, None, site.key)
    assert worst_error(hidden, corrected.cpu(), reference_step(network, hidden, 0.05, 1)[1]) < 1e-4


@BACKENDS
@pytest.mark.parametrize(("dtype", "split"), [(torch.float32, False), (torch.bfloat16, True)])
def test_kept_rows_are_copied_in_fp32_and_never_out_of_bounds(backend, dtype, split, monkeypatch):
    monkeypatch.setenv("LRS_BACKEND", backend)
    site, source = (
        Site(default_network(150, 8, 16), DEVICE, 20, kept_rows=3, dtype=dtype),
        states(20, 150, dtype).to(DEVICE),
    )
    hidden, residual = source.clone(), states(20, 150, dtype, seed=1).to(DEVICE) if split else None
    guarded = torch.full((5, 150), 7.0, device=DEVICE)
    site.kept, expected = guarded[1:4], guarded.clone()
    for row, index in {0: 2, 2: -1, 3: 3, 4: torch.nan, 5: 1e30, 19: 0}.items():
        site.settings[row, :2] = torch.tensor([KEEP, index])
    site.settings[1] = torch.tensor(Settings(step_size=0.3).row())
    site.results.fill_(7)

    torch.ops.lrs.step(hidden, residual, site.key)

    expected[[3, 1]] = (source.float() + residual if split else source)[[0, 19]]
    assert torch.equal(guarded, expected)
    assert (hidden != source).any(1).tolist() == site.results.any(1).tolist() == [row == 1 for row in range(20)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [7, 8193, 152_000])
def test_confidence_kernel_matches_softmax(dtype, vocabulary):
    from lrs_kernels.confidence import top_probability

    logits = (states(3, vocabulary + 5) * 5).to(DEVICE, dtype)[:, :vocabulary]
    logits[1, : vocabulary - 1] = -torch.inf
    assert torch.allclose(top_probability(logits).double(), logits.double().softmax(-1).amax(-1), rtol=1e-4)


@pytest.mark.gpu
def test_cuda_graph_captured_with_rows_off_replays_later_settings():
    network, source = default_network(3584), states(40, 3584)
    site, hidden = Site(network, DEVICE, 40, dtype=torch.float32), source.to(DEVICE)
    torch.ops.lrs.step(hidden, None, site.key)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.ops.lrs.step(hidden, None, site.key)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ops.lrs.step(hidden, None, site.key)

    site.settings[:33] = torch.tensor(Settings(step_size=0.1, steps=2).row())
    graph.replay()

    assert worst_error(source[:33], hidden[:33].cpu(), reference_step(network, source[:33], 0.1, 2)[1]) < 1e-4
    assert torch.equal(hidden[33:].cpu(), source[33:])
