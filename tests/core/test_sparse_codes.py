"""A limit on the active codes, in both implementations of the step."""

from dataclasses import replace

import pytest
import torch

from lrs.core.reference import reference_step
from lrs.core.self_check import CHECKED_ROWS, check_kernel
from lrs.core.settings import Settings
from lrs.core.site import build_step
from lrs.errors import LRSError
from tests.core.test_step import BACKENDS, DEVICE, run, states, worst_error
from tests.synthetic import paper_network, sparse_network


def with_sae(network, **changes):
    return replace(network, sae=replace(network.sae, **changes))


def assert_matches_autograd(backend, network, hidden, steps=1):
    reward, correction = reference_step(network, hidden, 0.3, steps)
    corrected, got, _ = run(backend, network, hidden, Settings(step_size=0.3, steps=steps))
    assert worst_error(hidden, corrected, correction) < 1e-4
    assert torch.allclose(got.double(), reward, atol=1e-5)


@BACKENDS
@pytest.mark.parametrize(
    ("latents", "most_active", "threshold", "steps"),
    [(256, 32, None, 1), (70, 60, None, 2), (70, 8, 0.8, 3), (300, 1, 0.0, 1), (9, 40, None, 1)],
)
def test_sparse_codes_match_autograd(backend, latents, most_active, threshold, steps):
    network = sparse_network(150, latents, 200, most_active)
    if threshold is not None:
        network = with_sae(network, activation="jumprelu", threshold=torch.full((latents,), threshold))
    assert_matches_autograd(backend, network, states(19, 150), steps)


@BACKENDS
def test_sparse_codes_reach_a_deep_reward_model(backend):
    assert_matches_autograd(backend, with_sae(paper_network(50)[0], most_active=3), states(3, 50), steps=2)


@BACKENDS
@pytest.mark.parametrize(
    ("codes", "kept"),
    [
        ([1, 2, 1, 3, 1, 1], [1, 2, 0, 3, 0, 0]),
        ([5, 5, 5, 5, 5, 5], [5, 5, 5, 0, 0, 0]),
        ([0, -2, -1, 0, -2, -2], [0, -2, -1, 0, -2, 0]),
        ([0, 0, 0, 0, -1, 0], [0, 0, 0, 0, -1, 0]),
    ],
)
def test_a_tie_goes_to_the_first_and_a_zero_takes_no_place(backend, codes, kept):
    network, hidden = sparse_network(20, 6, 16, most_active=3), states(1, 20)
    network = with_sae(network, encoder=torch.zeros(6, 20), encoder_bias=torch.tensor(codes).float())
    assert network.sae.encode(hidden)[0].tolist() == [kept]
    assert_matches_autograd(backend, network, hidden)


def test_training_gets_a_gradient_through_the_codes_that_stay_and_no_others():
    bias = torch.zeros(9, requires_grad=True)
    codes, _ = with_sae(sparse_network(20, 9, 16, most_active=3), encoder_bias=bias).sae.encode(states(1, 20))
    codes.sum().backward()
    assert bias.grad.sum() == 3 and torch.equal(bias.grad.bool(), codes[0] != 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_self_check_refuses_a_kernel_that_ignores_the_limit(dtype):
    network = sparse_network(40, 24, 16, most_active=4)
    check_kernel(build_step(network, DEVICE, "triton", CHECKED_ROWS), network, DEVICE, dtype)
    with pytest.raises(LRSError, match="disagrees"):
        check_kernel(with_sae(network, most_active=None).step, network, torch.device("cpu"), dtype)
