"""One decode step of a random model of Qwen2.5-7B's shape in a CUDA graph, with and without steering.

The layers are Transformers' own, which are slower than vLLM's. Without a GPU, a small model runs uncaptured,
which shows only that the script works.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.step import STEP_SIZE, captured
from benchmarks.timing import in_turns, microseconds, ratio, show, show_machine
from lrs.core.settings import Settings
from lrs.core.site import Site, top_probability
from lrs.core.synthetic import default_network

SHAPE = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28}
SHAPE |= {"intermediate_size": 18944, "vocab_size": 152_064}
SMALL = {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 1000}
CONTEXT = 512


class FixedCache:
    """Always writes the last position, so that a step can be replayed for ever."""

    def __init__(self, model: Any, batch: int) -> None:
        config = model.config
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, CONTEXT, 128
        self.store = torch.randn(shape, dtype=model.dtype, device=model.device)

    def update(self, key: Tensor, value: Tensor, layer: int, *others: Any, **more: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.store[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def decode_step(model: Any, cache: FixedCache, ids: Tensor, site: Site | None) -> Callable[[], object]:
    stack, steered_layer = model.model, len(model.model.layers) * 5 // 8
    rotation = stack.rotary_emb(stack.embed_tokens(ids), torch.full_like(ids, CONTEXT - 1))

    def step() -> Tensor:
        hidden = stack.embed_tokens(ids)
        for index, layer in enumerate(stack.layers):
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=cache)
            if site and index == steered_layer:
                torch.ops.lrs.step(hidden, None, site.key)
        logits = model.lm_head(stack.norm(hidden[:, 0]))
        if site and is_on:  # as in vLLM, a batch that is all off needs no confidence
            site.confidence.copy_(top_probability(logits))
        return logits.argmax(-1)

    is_on = site is not None and bool(site.settings.any())
    return captured(step) if ids.is_cuda else step


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    batches, has_gpu = parser.parse_args().batches, torch.cuda.is_available()
    with torch.device("cuda:0" if has_gpu else "cpu") as device:
        model = AutoModelForCausalLM.from_config(
            Qwen2Config(**SHAPE | ({} if has_gpu else SMALL)), dtype=torch.bfloat16
        )
    show_machine()
    network = default_network(SHAPE["hidden_size"])
    for batch in batches:
        sites = {"plain": None, "steer": Site(network, device, batch), "off": Site(network, device, batch)}
        sites["steer"].settings[:] = torch.tensor(Settings(step_size=STEP_SIZE).row())
        cache, ids = FixedCache(model, batch), torch.arange(batch, device=device)[:, None]
        times = in_turns({name: decode_step(model.eval(), cache, ids, site) for name, site in sites.items()}, 9, 5)
        ratios = {f"{name}_over_plain": ratio(times, name, "plain") for name in ("steer", "off")}
        show(batch=batch, **microseconds(times), **ratios)


if __name__ == "__main__":
    main()
