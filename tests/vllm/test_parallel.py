"""Several workers, compiled: the tokens, gates and rewards are those of Transformers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests import tiny
from tests.vllm.client import API_KEY, assert_equals_transformers, routed_server, steering_server
from tests.vllm.conftest import assert_matches, make_world
from tests.vllm.test_speculation import NGRAM, assert_some_drafts_were_accepted_and_some_not, drafting

pytestmark = pytest.mark.slow


def assert_loads_on_every_rank_or_none(server, world):
    before = server.loaded()
    server.probe("lose_next_load")
    reply = server.update("load", name="late", path=str(world.folder / "b"))
    server.probe("find_loads_again")
    assert reply.status_code == 400 and "no such folder" in reply.text and server.loaded() == before


def test_two_pipeline_stages(world, tmp_path):
    with routed_server(world, tmp_path, "--pipeline-parallel-size", "2") as server:
        assert [facts["layers"] for facts in server.probe()["facts"]] == [[1], [3]]
        assert_loads_on_every_rank_or_none(server, world)
        assert_equals_transformers(server, world)


def test_two_pipeline_stages_with_drafts(native_world, tmp_path):
    with routed_server(native_world, tmp_path, "--pipeline-parallel-size", "2", *drafting(NGRAM)) as server:
        assert_equals_transformers(server, native_world)
        assert_some_drafts_were_accepted_and_some_not(server)


def test_two_tensor_ranks(world, tmp_path):
    with routed_server(
        world, tmp_path, "--tensor-parallel-size", "2", compiled=False, LRS_ALLOW_RUNTIME_UPDATING="1"
    ) as server:
        assert [facts["partial"] for facts in server.probe()["facts"]] == [[False, False]] * 2
        assert_equals_transformers(server, world)


def test_two_tensor_ranks_with_partial_sums_even_beside_a_far_larger_residual(tmp_path):
    model = tiny.saved_model(tmp_path / "model", "qwen3", num_key_value_heads=2).requires_grad_(False)
    model.model.layers[1].mlp.down_proj.weight *= 0.03
    model.save_pretrained(tmp_path / "model")
    world = make_world(tmp_path, model)
    with routed_server(world, tmp_path, "--tensor-parallel-size", "2", SHIM_PARTIAL_SUMS="1") as server:
        assert [facts["partial"] for facts in server.probe()["facts"]] == [[True, True]] * 2
        assert_loads_on_every_rank_or_none(server, world)
        assert_equals_transformers(server, world)


def test_data_parallel_ranks_each_steer_and_each_get_a_replacement(world, tmp_path):
    flags = ["--data-parallel-size", "2", "--api-server-count", "1"]
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    env |= {"LRS_ALLOW_RUNTIME_UPDATING": "1", "LRS_BACKEND": "triton"}
    with steering_server(world, tmp_path, {"a": world.folder / "a"}, *flags, compiled=False, **env) as server:

        def ask(rank):
            body = {"prompt": tiny.prompt(5, rank), "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            body |= {"return_token_ids": True, "vllm_xargs": {"lrs_trace": 1, "lrs_scope": "all"}}
            headers = {"X-data-parallel-rank": str(rank), "authorization": f"Bearer {API_KEY}"}
            return httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=120).json()

        for name in ("a", "early"):
            with ThreadPoolExecutor() as pool:
                for rank, reply in enumerate(pool.map(ask, (0, 1))):
                    (choice,), expected = (
                        reply["choices"],
                        world.solo(tiny.prompt(5, rank), 8, False, name, lrs_scope="all"),
                    )
                    assert_matches(choice["token_ids"], choice["latent_steering"], expected)
            server.load("a", world.folder / "early")
