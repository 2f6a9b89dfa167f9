"""What a model's config says about how it may be run."""

import math
from typing import Any

from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from lrs.core.bundle import ModelInfo
from lrs.errors import LRSError

CPU_ATTENTION = "lrs_grouped"
# Named one by one, as a config does not show whether a model minds padding in the midst of a row, as ALiBi does.
PLAIN_FAMILIES = frozenset(
    {"gemma", "glm4", "glm4_moe", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo", "olmo2"}
    | {"olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3"}
)


def info_of(config: Any, name: str | None = None) -> ModelInfo:
    try:
        return ModelInfo.of(config, name)
    except AttributeError as error:
        raise LRSError(f"a {config.model_type} model is not one stack of decoder layers: {error}") from None


def rope_limit(model: PreTrainedModel) -> float:
    """The length at which LongRoPE changes its frequencies, for every row and token of a pass at once."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict) and kind.get("rope_type") == "longrope"]
    return min((kind["original_max_position_embeddings"] for kind in kinds), default=math.inf)


def end_ids(source: Any) -> list[int]:
    """Of a generation config or a tokenizer, which may give one id, a list or None."""
    configured = getattr(source, "eos_token_id", None)
    return [token for token in (configured if isinstance(configured, list) else [configured]) if token is not None]


def has_plain_attention(model: PreTrainedModel, length: int = 0) -> bool:
    """Whether our own cache and loop can run sequences of up to `length` tokens."""
    config = model.config
    return (
        config.model_type in PLAIN_FAMILIES
        and config._attn_implementation in ("sdpa", "eager", CPU_ATTENTION)
        and length <= rope_limit(model)
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
    )
