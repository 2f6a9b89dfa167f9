"""What steering cannot be combined with, each with its fix."""

import dataclasses
from pathlib import Path
from typing import Any

KNOWN_FLAGS = Path(__file__).with_name("known_flags.txt")
"""the engine arguments of the vLLM that we test. A later one's new flags are refused until they are added here"""
DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp", "dflash", "dfly", "dspark")
"""these only propose tokens. Others run the steered model in their own way"""


def unknown_flags(engine_args: Any) -> list[str]:
    known, found = KNOWN_FLAGS.read_text().split(), []
    for field in dataclasses.fields(engine_args):
        if field.name not in known:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if getattr(engine_args, field.name) not in (None, default):
                found.append(f"a feature that is newer than this plugin (drop --{field.name.replace('_', '-')})")
    return found


def _unsupported_drafts(drafts: Any) -> dict[str, bool]:
    method = drafts.custom_method or drafts.method
    return {
        f"the speculative method {method} (drop --speculative-config)": method not in DRAFT_METHODS,
        "adaptive verification (drop enable_adaptive_verification from --speculative-config)": (
            drafts.enable_adaptive_verification
        ),
    }


def unsupported(config: Any, is_live: bool = False) -> list[str]:
    """Each feature in `config` that would give wrong or unsteered text."""
    from vllm import envs

    model, parallel = config.model_config, config.parallel_config
    features = {
        **(_unsupported_drafts(config.speculative_config) if config.speculative_config else {}),
        "dual-batch overlap (drop --enable-dbo and --ubatch-size)": parallel.use_ubatching,
        "context parallelism (drop --decode-context-parallel-size)": parallel.decode_context_parallel_size > 1,
        "context parallelism (drop --prefill-context-parallel-size)": parallel.prefill_context_parallel_size > 1,
        "sequence-parallel MoE (drop --enable-expert-parallel)": parallel.use_sequence_parallel_moe,
        "sequence parallelism (drop --enable-hc-sp)": parallel.enable_hc_sp,
        "batch-sharded sampling (drop --enable-batch-sharded-sampling)": parallel.enable_batch_sharded_sampling,
        "the monokernel (drop --monokernel)": config.kernel_config.monokernel,
        "KV connectors (drop --kv-transfer-config and --kv-offloading-size)": config.kv_transfer_config is not None,
        "fast prefill (drop --kv-sharing-fast-prefill)": config.cache_config.kv_sharing_fast_prefill,
        "the Rust front end (set VLLM_USE_RUST_FRONTEND=0)": envs.VLLM_USE_RUST_FRONTEND,
        "models that do not generate (drop --runner pooling)": model.runner_type != "generate",
        "encoder-decoder and diffusion models (drop --latent-steering)": model.is_encoder_decoder or model.is_diffusion,
        # Each API server has a catalog of its own, and a rank that joins later has only the start-up bundles.
        "live updates on several API servers (set --api-server-count 1, or unset LRS_ALLOW_RUNTIME_UPDATING)": (
            is_live and parallel._api_process_count > 1
        ),
        "live updates on ranks that come and go (drop --enable-elastic-ep, or unset LRS_ALLOW_RUNTIME_UPDATING)": (
            is_live and parallel.enable_elastic_ep
        ),
    }
    return [feature for feature, is_on in features.items() if is_on]
