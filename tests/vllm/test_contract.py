"""What the plugin assumes of vLLM, checked without starting an engine."""

import dataclasses
import pkgutil
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrs.engines.vllm import entries, hooks, plugin, support
from lrs.engines.vllm.startup import parse_bundles
from lrs.errors import LRSError

FIELDS = {
    "vllm.v1.worker.gpu.input_batch:InputBatch": "req_ids idx_mapping idx_mapping_np num_scheduled_tokens "
    "num_computed_tokens_np num_tokens_after_padding query_start_loc_np logits_indices num_draft_tokens "
    "num_draft_tokens_per_req cu_num_logits cu_num_logits_np expanded_idx_mapping expanded_local_pos",
    "vllm.v1.outputs:ModelRunnerOutput": "req_ids sampled_token_ids",
    "vllm.v1.core.sched.output:NewRequestData": "req_id sampling_params",
}


@pytest.mark.parametrize("group", hooks.HOOKS)
def test_wrapped_methods_have_the_listed_signatures(group):
    assert hooks.moved(group) == []


@pytest.mark.parametrize("name", FIELDS)
def test_records_have_the_fields_that_are_read(name):
    assert set(FIELDS[name].split()) <= {field.name for field in dataclasses.fields(pkgutil.resolve_name(name))}


@pytest.mark.parametrize(
    ("layer", "is_split"),
    [
        ("qwen3:Qwen3DecoderLayer", True),
        ("mistral:MistralDecoderLayer", True),
        ("gemma2:Gemma2DecoderLayer", True),
        ("deepseek_v2:DeepseekV2DecoderLayer", True),
        ("commandr:CohereDecoderLayer", False),
        ("granite:GraniteDecoderLayer", False),
        ("gpt2:GPT2Block", False),
    ],
)
def test_residual_is_added_only_where_the_state_is_split(layer, is_split):
    from lrs.engines.vllm.taps import carries_residual

    assert carries_residual(pkgutil.resolve_name(f"vllm.model_executor.models.{layer}")) == is_split


def test_package_and_entry_point_import_nothing_heavy():
    code = "import sys, lrs.cli.main, lrs.engines.vllm.plugin; print({'torch', 'numpy', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_known_flags_are_those_of_this_vllm():
    from vllm import AsyncEngineArgs

    assert set(support.KNOWN_FLAGS.read_text().split()) == {field.name for field in dataclasses.fields(AsyncEngineArgs)}


@pytest.mark.parametrize("steering", [{}, {"latent_steering": "b"}, {"additional_config": {"latent_steering": "b"}}])
def test_being_installed_does_not_keep_vllm_from_its_rust_front_end(steering, monkeypatch):
    from vllm.entrypoints.launchers import frontend_selection as selection

    monkeypatch.setenv("VLLM_PLUGINS", "latent_steering")  # an extra installs another
    monkeypatch.setattr(selection, plugin.NEUTRAL_PLUGINS, getattr(selection, plugin.NEUTRAL_PLUGINS))
    arguments = Namespace(api_server_count=1, **steering), selection.ModelFacts("generate", False, False, False)
    assert "latent_steering" in selection.outside_rollout_scope(*arguments)
    assert (plugin._outside_rollout_scope(selection.outside_rollout_scope, *arguments) is None) == (not steering)


@given(st.lists(st.tuples(st.floats(0, 1, width=32), st.booleans(), st.floats(0, 1, width=32)), min_size=1))
def test_entries_lose_nothing(steps):
    table = np.array(steps, dtype=np.float32)
    reward, steered, confidence = entries.unpack(b"".join(entries.by_request(table, None, steps)))
    assert list(zip(reward, steered, confidence[1:], strict=True)) == steps[1:]


def test_bundles_are_named_in_the_flag():
    assert parse_bundles("runs/lr=0.1,k=2") == {"default": "runs/lr=0.1,k=2"}
    assert parse_bundles("a=x,y, b=owner/name") == {"a": "x,y", "b": "owner/name"}
    for bad in ("a=x,a=y", "a=", 3, {}):
        with pytest.raises(LRSError, match="latent-steering"):
            parse_bundles(bad)
