"""The offline `LLM` form, and features that each need an engine of their own."""

import shutil

import lrs
from lrs.core.prompt import PromptStyle
from tests import tiny
from tests.vllm.conftest import assert_matches
from tests.vllm.harness import run_offline

PROMPT = tiny.prompt(7)
JOBS = [(PROMPT, 10, {"lrs_trace": 1}), (tiny.prompt(30, 1), 10, {"lrs_trace": 1})]
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
EAGER = {"enforce_eager": True}


def assert_jobs_match(found, model, bundle):
    for (ids, tokens, _), output in zip(JOBS, found["outputs"], strict=True):
        assert_matches(*output, tiny.solo(model, bundle, ids, tokens, stop=False))


def test_triton_kernel_steers_a_native_model_with_a_split_residual(tmp_path):
    model = tiny.saved_model(tmp_path / "model", "qwen3")
    bundle = tiny.gated(model, tiny.signed(model, tiny.bundle(model))).with_settings(scope="all")
    lrs.save(bundle, tmp_path / "bundle")
    paths, prompts = (str(tmp_path / "model"), str(tmp_path / "bundle")), [tiny.prompt(9, seed) for seed in range(40)]
    verdicts = [tiny.solo(model, bundle, ids, 1, scope="auto")[1].in_scope for ids in prompts]
    others = [prompts[verdicts.index(verdict)] for verdict in (True, False)]

    found = run_offline(tmp_path, "entry_points", *paths, PROMPT, "Hi", others, LRS_BACKEND="triton", **ONE_PROCESS)

    assert (found["facts"]["backends"], found["facts"]["model"]) == (["triton"], "Qwen3ForCausalLM")
    chat = PromptStyle().chat("Hi").token_ids(tiny.tokenizer())
    for name, ids, tokens in (("generate", PROMPT, 10), ("chat", chat, 10), ("resumed", PROMPT, 44)):
        assert_matches(*found[name], tiny.solo(model, bundle, ids, tokens, stop=False))
    assert_matches(*found["default"], tiny.solo(model, bundle, PROMPT, 10, stop=False, mode="off"))
    for ids, output in zip(others, found["gated"], strict=True):
        assert_matches(*output, tiny.solo(model, bundle, ids, 4, stop=False, scope="auto"))
    assert {result["in_scope"] for _, result in found["gated"]} == {True, False}
    assert "lrs_steps" in found["bad_key"] and "beam search" in found["beam"]


def test_compile_cache_keeps_stock_and_each_bundle_apart_and_serves_a_second_start(world):
    def compiled(bundle, jobs):
        return run_offline(world.folder, "generate", world.path, bundle, {}, jobs, like_gpu=True, **ONE_PROCESS)

    assert compiled(None, [(PROMPT, 10, None)])["outputs"] == [[world.solo(PROMPT, 10, lrs_mode="off")[0], None]]
    moved, cache = shutil.copytree(world.folder / "a", world.folder / "moved"), world.folder / "cache"
    for name, folder, is_cached in (("a", None, False), ("b", None, False), ("a", moved, True)):
        built = set(cache.rglob("*.so"))
        found = compiled(str(folder or world.folder / name), JOBS)
        assert found["facts"]["compiled"] and (set(cache.rglob("*.so")) == built) == is_cached
        assert_jobs_match(found, world.model, world.bundles[name])


def test_unsupported_features_are_refused_with_the_flag_to_drop(world, tmp_path):
    other = tiny.bundle(tiny.model("qwen2"))
    lrs.save(other, tmp_path / "other")
    cases = {
        "--decode-context-parallel-size": {"tensor_parallel_size": 2, "decode_context_parallel_size": 2},
        "--prefill-context-parallel-size": {"prefill_context_parallel_size": 2},
        "--enable-batch-sharded-sampling": {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True},
        "--monokernel": {"monokernel": True},
        "--kv-offloading-size": {"kv_offloading_size": 1},
        "--kv-sharing-fast-prefill": {"kv_sharing_fast_prefill": True},
        "--runner pooling": {"runner": "pooling"},
        "lrs fit --model": {"additional_config": {"latent_steering": str(tmp_path / "other")}},
        "no bundle 'nowhere'": {"additional_config": {"latent_steering": "nowhere"}},
        "takes BUNDLE": {"additional_config": {"latent_steering": ""}},
        "needs a bundle": {"additional_config": {"latent_steering_defaults": "{}"}},
        **{
            f"--latent-steering-defaults: {cause}": {
                "additional_config": {"latent_steering": str(world.folder / "a"), "latent_steering_defaults": defaults}
            }
            for cause, defaults in (("Expecting", "off"), ("it takes", "[]"), ("mode must", '{"lrs_mode": "no"}'))
        },
        "not refused": {},
    }
    found = run_offline(tmp_path, "refusals", world.path, str(world.folder / "a"), list(cases.values()))
    assert {cause: text for cause, text in zip(cases, found["cases"], strict=True) if cause not in text} == {}
    for fix in ("--enable-dbo", "--enable-hc-sp", "--enable-expert-parallel", "VLLM_USE_RUST_FRONTEND=0"):
        assert fix in found["forced"]
    for fix in ("single_forward", "enable_adaptive_verification", "--api-server-count 1", "--enable-elastic-ep"):
        assert fix in found["forced"]
    unset, used = found["later"]  # a flag of a later vLLM
    assert unset == "not refused" and "drop --skip-layers" in used
    stock, steering = found["moved"]  # a hook point that has moved matters only when steering is asked for
    assert stock == "not refused" and "_new_completion_output" in steering and "vLLM 0.36" in steering


def test_start_up_fails_unless_the_op_runs_on_the_right_tensor_of_the_right_model(tmp_path):
    model = tiny.saved_model(tmp_path / "model", "qwen3")
    lrs.save(tiny.signed(model, tiny.bundle(model)), tmp_path / "bundle")
    found = run_offline(tmp_path, "broken_models", str(tmp_path / "model"), str(tmp_path / "bundle"), **ONE_PROCESS)
    causes = {
        "none": "not refused",
        "bypassed": "does not call its layer 1",
        "bypassed while serving": "without the steering op",
        "half of the tokens": "only a part of a large batch",
        "half of the state": "another tensor",
        "other weights": "another model",
        "not a number": "not all finite",
    }
    assert {fault: found[fault] for fault, cause in causes.items() if cause not in found[fault]} == {}
