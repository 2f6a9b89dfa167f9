"""Torch stand-ins for the CPU kernels that the official vLLM wheel lacks. Only test processes load this."""

import functools
import os

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

# vLLM's compiler passes look these up, but never call them here.
UNUSED_OPS = (
    "rotary_embedding",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm",
    "rms_norm_static_fp8_quant",
    "silu_and_mul_quant",
    "fused_qk_norm_rope",
)


def write_cache(key, value, key_cache, value_cache, slots, *args, **kwargs):
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["sliding_window"] == -1 and not options["softcap"]
    starts = query_start_loc.tolist()
    for index, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[index], starts[index + 1])
        if count := rows.stop - rows.start:
            blocks = block_table[index, : -(-length // key_cache.shape[2])].long()
            past = [cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)]
            mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
            heads = query[rows].transpose(0, 1)[None]
            output[rows] = scaled_dot_product_attention(heads, *past, mask, scale=scale, enable_gqa=True)[0].transpose(
                0, 1
            )


def silu_and_mul(output, inputs):
    gate, up = inputs.chunk(2, -1)
    output.copy_(silu(gate) * up)


def quantise_fp8(output, inputs, scale, *group_shape):
    output.copy_((inputs.float() / scale).clamp(-448, 448))


def behave_like_a_gpu():
    """Restore async scheduling and piecewise compilation, and pad batches as CUDA graphs do."""
    from dataclasses import replace

    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu import model_runner

    update, dispatch = CpuPlatform.check_and_update_config, model_runner.dispatch_cg_and_sync_dp

    def update_like_a_gpu(cls, config):
        mode = config.compilation_config.mode
        update(config)
        config.scheduler_config.async_scheduling = True
        config.compilation_config.mode, config.compilation_config.compile_sizes = mode, []

    def dispatch_padded(*args, **kwargs):
        batch, state = dispatch(*args, **kwargs)
        return replace(batch, num_tokens=-(-batch.num_tokens // 8) * 8), state

    CpuPlatform.check_and_update_config = classmethod(update_like_a_gpu)
    model_runner.dispatch_cg_and_sync_dp = dispatch_padded


def defer_all_reduces():
    """Qwen3 as vLLM writes Qwen3.5 and DeepSeek-V3.2 for GPUs: a layer returns its rank's term, and the next norm adds
    the terms up.
    """
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    class ReducingNorm(RMSNorm):
        def forward(self, hidden, residual):
            return self.forward_native(tensor_model_parallel_all_reduce(hidden), residual)

    build = Qwen3ForCausalLM.__init__

    @functools.wraps(build)
    def build_deferred(self, **arguments):
        build(self, **arguments)
        layers = self.model.layers
        for layer, norm in zip(
            layers, [*(later.input_layernorm for later in layers[1:]), self.model.norm], strict=True
        ):
            layer.mlp.down_proj.reduce_results, norm.__class__ = False, ReducingNorm

    Qwen3ForCausalLM.__init__ = build_deferred


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
    from vllm.v1.sample.ops import topk_topp_sampler

    utils.check_cpu_sgl_kernel = lambda *shape: False  # on a CPU with AMX, it would pick a compiled op
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attend
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.library.define("_C::silu_and_mul", "(Tensor(a!) out, Tensor x) -> ()")
    torch.library.impl("_C::silu_and_mul", "cpu", silu_and_mul)
    torch.ops._C.static_scaled_fp8_quant = quantise_fp8
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    for name in UNUSED_OPS:
        torch.library.define(f"_C::{name}", "(Tensor x) -> ()")

    forward = CPUAttentionBackendImpl.forward

    def forward_with_zeros(self, layer, query, key, value, cache, metadata, output, **kwargs):
        # Warm-up and padding rows are left unwritten, and Triton's interpreter raises on NaN logits.
        output.zero_()
        return (
            output if metadata is None else forward(self, layer, query, key, value, cache, metadata, output, **kwargs)
        )

    CPUAttentionBackendImpl.forward = forward_with_zeros
    if os.environ.get("SHIM_LIKE_GPU"):
        behave_like_a_gpu()
    if os.environ.get("SHIM_PARTIAL_SUMS"):
        defer_all_reduces()
