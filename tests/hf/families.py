"""A tiny model of any family that Transformers lists, made by shrinking its default config."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny

LISTED = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_WEIGHTS = 30_000_000
SIZES = {
    tiny.HIDDEN: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    len(tiny.VOCABULARY): "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner dim_ff "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "shared_intermediate_size expert_ffn_hidden_size global_head_dim mamba_d_head mamba_head_dim o_lora_rank",
    16: "head_dim d_head dim_head kv_channels kv_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim index_head_dim hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size chunk_size "
    "mamba_chunk_size laurel_rank",
    6: "sliding_window attention_chunk_size attention_window_size window_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads num_decoder_attention_heads zero_expert_num "
    "linear_num_heads swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
COMMON = {name: size for size, names in SIZES.items() for name in names.split()} | {
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": tiny.EOS,
    "tie_word_embeddings": False,
    "is_decoder": True,
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "bailing_hybrid": HYBRID,
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"global_head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "kimi_linear": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "zamba": {"attention_hidden_size": 128, "attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zaya": {"num_experts_per_tok": 1},
}


def _arguments(kind):
    """What to pass to a config class."""
    fields = {field.name for field in dataclasses.fields(kind)}
    arguments = {name: value for name, value in COMMON.items() if name in fields}
    if kind.sub_configs:
        default = kind()
        parts = {name: getattr(default, name, None) for name in kind.sub_configs}
        arguments |= {name: type(part)(**_arguments(type(part))) for name, part in parts.items() if part is not None}
    return arguments | SPECIAL.get(kind.model_type, {})


def model(family, **changes):
    kind = CONFIG_MAPPING[family]
    loader = AutoModelForCausalLM if family in LISTED else AutoModelForImageTextToText
    with torch.device("meta"):
        weights = loader.from_config(kind(**_arguments(kind) | changes)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    built = loader.from_config(kind(**_arguments(kind) | changes), dtype=torch.float32).eval().requires_grad_(False)
    for name, weight in built.named_parameters():
        if name.endswith("bias"):  # at zero, they would hide padding that leaks into a row
            weight.add_(0.1 * torch.randn_like(weight))
    return built
