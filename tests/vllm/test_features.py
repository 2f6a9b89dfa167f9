"""vLLM's other features, each as far as a CPU allows."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForImageTextToText,
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaProcessor,
)

import lrs
from examples.smoke import MODEL
from lrs.metacognition.battery.files import MAP, read_results
from tests import tiny
from tests.vllm.conftest import assert_same_traces
from tests.vllm.harness import ENGINE, run_offline
from tests.vllm.test_offline import EAGER, JOBS, ONE_PROCESS, assert_jobs_match


@pytest.mark.slow
def test_lora_adapter(world, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["o_proj", "down_proj"])
    adapted = peft.get_peft_model(tiny.saved_model(tmp_path / "model", "qwen3"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    merged = adapted.merge_and_unload()
    bundle = tiny.bundle(merged)
    lrs.save(bundle, tmp_path / "bundle")
    model, folder, adapter = (str(tmp_path / name) for name in ("model", "bundle", "adapter"))
    found = run_offline(
        tmp_path, "generate", model, folder, EAGER | {"enable_lora": True}, JOBS, adapter, **ONE_PROCESS
    )
    assert_jobs_match(found, merged, bundle)


@pytest.mark.slow
def test_text_stack_of_a_multimodal_model(tmp_path):
    """The vision tower has as many layers as the text stack, and must not be taken for it."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    vision = CLIPVisionConfig(**shape, hidden_act="gelu", num_hidden_layers=tiny.LAYERS)
    text = tiny.config(vocab_size=len(tokenizer), architectures=["LlamaForCausalLM"])
    torch.manual_seed(0)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=len(tokenizer) - 1)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"  # vLLM expects the names that published checkpoints have
    save_file(
        {name.replace("_tower.", "_tower.vision_model."): w.clone() for name, w in load_file(weights).items()}, weights
    )
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    LlavaProcessor(images, tokenizer, patch_size=4).save_pretrained(tmp_path / "model")
    model = AutoModelForImageTextToText.from_pretrained(str(tmp_path / "model"))
    bundle = tiny.bundle(model)
    lrs.save(bundle, tmp_path / "bundle")
    options = EAGER | {"skip_mm_profiling": True}
    found = run_offline(
        tmp_path, "generate", str(tmp_path / "model"), str(tmp_path / "bundle"), options, JOBS, **ONE_PROCESS
    )
    assert_jobs_match(found, model, bundle)


@pytest.mark.slow
def test_quantised_weights(world, tmp_path):
    """Rounding moves the text, so this asks only that the first rewards stay close."""
    options = EAGER | {"quantization": "fp8", "dtype": "bfloat16"}
    found = run_offline(tmp_path, "generate", world.path, str(world.folder / "a"), options, JOBS, **ONE_PROCESS)
    assert found["outputs"][0][1]["reward"][0] == pytest.approx(world.solo(*JOBS[0][:2])[1].reward[0], abs=0.1)


@pytest.mark.slow
def test_eval_with_vllm_in_process_equals_transformers(world, cli, tmp_path):
    (tmp_path / "problems.csv").write_text("problem,answer\n" + "".join(f"{'why ' * n}?,1\n" for n in range(8)))
    (tmp_path / "grader.py").write_text("def is_even(text, answer):\n    return sum(map(ord, text)) % 2 == 0\n")
    flags = ["eval", "--bundle", str(world.folder / "b"), "--scope", "auto", "--arms", "steered", "--max-tokens", "60"]
    flags += ["--problems", str(tmp_path / "problems.csv"), "--grader", f"{tmp_path / 'grader.py'}:is_even"]
    engine = ["--engine", "vllm", "--vllm-args", json.dumps(ENGINE | EAGER)]
    run_offline(tmp_path, "command", *flags, *engine, "--out", str(tmp_path / "vllm"), **ONE_PROCESS)
    served, local = json.loads((tmp_path / "vllm/report.json").read_text())["arms"], cli(*flags)["arms"]
    for name in ("accuracy", "tokens", "truncated", "steered_share", "in_scope_share"):
        assert [arm.get(name) for arm in served.values()] == [arm.get(name) for arm in local.values()]
    assert local["steered"]["steered_share"] > 0


def test_collect_with_vllm_in_process_equals_transformers(world, cli, tmp_path):
    (tmp_path / "problems.csv").write_text("problem,answer\nOne?,1\nTwo and two?,4\n")
    flags = ["collect", "--model", world.path, "--problems", str(tmp_path / "problems.csv"), "--max-tokens", "12"]
    cli(*flags, "--out", tmp_path / "local")
    engine = ["--engine", "vllm", "--vllm-args", json.dumps(ENGINE | EAGER)]
    run_offline(tmp_path, "command", *flags, *engine, "--out", str(tmp_path / "vllm"), **ONE_PROCESS)
    assert_same_traces(tmp_path / "vllm", tmp_path / "local")


@pytest.mark.slow
def test_vllm_in_process_holds_a_real_model_to_a_schema(tmp_path):
    (tmp_path / "items.csv").write_text("track,question,choices,answer\nT2,What is 2 + 2?,4 | 5,A\n")
    room = {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 1}
    engine = ["--engine", "vllm", "--vllm-args", json.dumps(ENGINE | EAGER | room), "--model", MODEL]
    files = ["--items", str(tmp_path / "items.csv"), "--out", str(tmp_path)]
    run_offline(tmp_path, "command", "battery", "run", *engine, *files, "--max-tokens", "40", **ONE_PROCESS)
    (result,) = read_results(str(tmp_path / MAP))[MODEL]["T2"]
    assert None not in result[:3]
