import importlib.util
from types import SimpleNamespace

import pytest

import lrs
from lrs.training.store import TraceStore
from tests import tiny

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tiny Llama, which vLLM serves through its Transformers backend, and two bundles on different layers.

    Bundle `b` has a scope gate, which requests must ask for.
    """
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny.saved_model(folder / "model")
    gated = tiny.gated(model, tiny.bundle(model, layer=3, seed=1))
    bundles = {"a": tiny.bundle(model), "b": gated.with_settings(scope="all")}
    bundles = {name: tiny.signed(model, bundle) for name, bundle in bundles.items()}
    for name, bundle in bundles.items():
        lrs.save(bundle, folder / name)

    def solo(ids, tokens, stop=False, lrs_bundle="a", **keys):
        """Transformers' run of the same request, alone."""
        settings = {key.removeprefix("lrs_"): value for key, value in keys.items()}
        return tiny.solo(model, bundles[lrs_bundle], ids, tokens, stop, **settings)

    return SimpleNamespace(folder=folder, path=str(folder / "model"), model=model, bundles=bundles, solo=solo)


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
