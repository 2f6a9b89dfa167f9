import importlib.util
from types import SimpleNamespace

import pytest

import lrs
from lrs.core.bundle_files import checksum
from lrs.training.store import TraceStore
from tests import tiny

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]


def make_world(folder, model):
    """The model is saved in `folder / "model"`. Bundles `a` and `b` steer all requests, at layers 1 and 3, though `b`
    has a scope gate to ask for. `early` and `late`, at the same layers, each steer what their gate admits.
    """
    early, late = (tiny.gated(model, tiny.bundle(model, layer, seed)) for layer, seed in ((1, 2), (3, 1)))
    bundles = {"a": tiny.bundle(model), "b": late.with_settings(scope="all"), "early": early, "late": late}
    bundles = {name: tiny.signed(model, bundle) for name, bundle in bundles.items()}
    for name, bundle in bundles.items():
        lrs.save(bundle, folder / name)

    def solo(ids, tokens, stop=False, lrs_bundle="a", **keys):
        """Transformers' run of the same request, alone."""
        settings = {key.removeprefix("lrs_"): value for key, value in keys.items()}
        return tiny.solo(model, bundles[lrs_bundle], ids, tokens, stop, **settings)

    def admitting(ids):
        return tuple(name for name in ("early", "late") if solo(ids, 1, lrs_bundle=name)[1].in_scope)

    checksums = {name: checksum(str(folder / name)) for name in bundles}
    parts = {"model": model, "bundles": bundles, "checksums": checksums, "solo": solo, "admitting": admitting}
    return SimpleNamespace(folder=folder, path=str(folder / "model"), **parts)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tiny Llama, which vLLM serves through its Transformers backend."""
    folder = tmp_path_factory.mktemp("vllm")
    return make_world(folder, tiny.saved_model(folder / "model"))


@pytest.fixture(scope="session")
def native_world(tmp_path_factory):
    """A tiny Qwen3, whose class is vLLM's own and keeps the residual apart."""
    folder = tmp_path_factory.mktemp("native")
    return make_world(folder, tiny.saved_model(folder / "model", "qwen3", num_key_value_heads=2))


def assert_matches(tokens, result, expected):
    """The same tokens, gates, rewards and score."""
    expected_tokens, trace = expected
    assert tokens == expected_tokens
    assert (result["mode"], result["in_scope"], result["steered"]) == (trace.mode, trace.in_scope, trace.steered)
    assert result["reward"] == pytest.approx(trace.reward, abs=2e-3)
    assert result["score"] == pytest.approx(trace.score, abs=2e-3)
    assert (result["scored_tokens"], result["steered_tokens"]) == (len(trace.reward), sum(trace.steered))


def assert_same_traces(folder, expected_folder):
    found, expected = (TraceStore(path).read(0) for path in (folder, expected_folder))
    assert found.traces == expected.traces
    assert (found.states - expected.states).float().norm() < 0.005 * expected.states.float().norm()
