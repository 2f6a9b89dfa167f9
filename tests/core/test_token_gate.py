"""Tokens whose gradient is weak are left alone, in both implementations of the step."""

from dataclasses import replace

import pytest
import torch

from lrs.core.reference import reference_step
from lrs.core.self_check import CHECKED_ROWS, check_kernel, probes
from lrs.core.settings import Settings
from lrs.core.site import build_step
from lrs.errors import LRSError
from tests.core.test_step import BACKENDS, DEVICE, run, states, worst_error
from tests.synthetic import default_network, paper_network


@BACKENDS
@pytest.mark.parametrize(
    ("recipe", "rows", "steps"), [("default", 8, 1), ("default", 8, 3), ("default", 20, 1), ("paper", 8, 2)]
)
def test_the_first_gradient_decides_and_a_weak_row_keeps_its_bits(backend, recipe, rows, steps):
    network, hidden = paper_network(90)[0] if recipe == "paper" else default_network(90, 40, 300), states(rows, 90)
    lengths = network.reward.gradient(network.reward.forward(network.sae.encode(hidden)[0])[1]).norm(dim=1)
    network = replace(network, least_gradient=lengths.quantile(0.5).item())
    strong = lengths > network.least_gradient
    reward, correction = reference_step(network, hidden, 0.3, steps)

    corrected, got, steered = run(backend, network, hidden, Settings(step_size=0.3, steps=steps))

    assert steered == strong.tolist() == correction.any(1).tolist()
    assert torch.equal(corrected[~strong], hidden[~strong])
    assert worst_error(hidden[strong], corrected[strong], correction[strong]) < 1e-4
    assert torch.allclose(got.double(), reward, atol=1e-5)


def test_self_check_sees_corrections_behind_a_shut_gate_and_a_gate_that_is_ignored():
    network, cpu = default_network(40, 8, 16), torch.device("cpu")
    opened, shut = probes(replace(network, least_gradient=1e3))
    for probe in (opened, shut):
        check_kernel(build_step(probe, DEVICE, "triton", CHECKED_ROWS), probe, DEVICE, torch.float32)
    with pytest.raises(LRSError, match="in its corrections"):
        check_kernel(replace(network, directions=network.decoder * 1.3).step, opened, cpu, torch.float32)
    with pytest.raises(LRSError, match="in its gates"):
        check_kernel(network.step, shut, cpu, torch.float32)
