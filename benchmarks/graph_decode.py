"""One decode step of a random model of Qwen2.5-7B's shape in a CUDA graph, plain, steered and with a LoRA adapter.

The layers are Transformers' own, which are slower than vLLM's. Without a GPU, a small model runs uncaptured,
which shows only that the script works.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.step import STEP_SIZE
from benchmarks.timing import captured, in_turns, microseconds, ratio, show, show_machine
from lrs.core.settings import Settings
from lrs.core.site import Site, top_probability
from tests.synthetic import default_network

SHAPE = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28}
SHAPE |= {"intermediate_size": 18944, "vocab_size": 152_064}
SMALL = {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 1000}
CONTEXT = 512
LORA_RANK = 16
LORA_TARGETS = ("q_proj", "v_proj")  # PEFT's default for this model, and the cheapest in common use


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


class Adapter(nn.Module):
    """An unmerged LoRA in its cheapest form: two products, the second of which adds in place."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.down = base.weight.new_empty(base.in_features, LORA_RANK).normal_(std=0.01)
        self.up = base.weight.new_empty(LORA_RANK, base.out_features).normal_(std=0.01)

    def forward(self, base: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        output[:, 0].addmm_(inputs[0][:, 0] @ self.down, self.up)


@contextlib.contextmanager
def adapted(adapters: dict[nn.Module, Adapter]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for base, adapter in adapters.items():
            hooks.enter_context(base.register_forward_hook(adapter))
        yield


def decode_step(
    model: Any,
    cache: FixedCache,
    ids: Tensor,
    site: Site | None = None,
    with_confidence: bool = False,
    adapters: dict[nn.Module, Adapter] | None = None,
) -> Callable[[], object]:
    stack, steered_layer = model.model, len(model.model.layers) * 5 // 8
    rotation = stack.rotary_emb(stack.embed_tokens(ids), torch.full_like(ids, CONTEXT - 1))

    @adapted(adapters or {})
    def step() -> Tensor:
        hidden = stack.embed_tokens(ids)
        for index, layer in enumerate(stack.layers):
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=cache)
            if site and index == steered_layer:
                torch.ops.lrs.step(hidden, None, site.key)
        logits = model.lm_head(stack.norm(hidden[:, 0]))
        if site and with_confidence:
            site.confidence.copy_(top_probability(logits))
        return logits.argmax(-1)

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
    adapters = {base: Adapter(base) for name, base in model.eval().named_modules() if name.endswith(LORA_TARGETS)}
    for batch in batches:
        on, off = (Site(network, device, batch, dtype=model.dtype) for _ in range(2))
        on.settings[:] = torch.tensor(Settings(step_size=STEP_SIZE).row())
        inputs = model, FixedCache(model, batch), torch.arange(batch, device=device)[:, None]
        rivals = {
            "plain": decode_step(*inputs),
            "off": decode_step(*inputs, off),
            "steer": decode_step(*inputs, on),
            "steer_and_confidence": decode_step(*inputs, on, with_confidence=True),
            "lora": decode_step(*inputs, adapters=adapters),
        }
        times = in_turns(rivals, rounds=40 if has_gpu else 2, calls=2)
        ratios = {name: ratio(times, name, "plain") for name in rivals if name != "plain"}
        show(batch=batch, plain_us=microseconds(times)["plain_us"], **ratios)


if __name__ == "__main__":
    main()
