"""The reward model of Li et al. (arXiv 2606.00726), and its exact fold into dense layers."""

from typing import Any

import torch
from torch import Tensor, nn

from lrs.core.reward import Dense, RewardModel


def sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10000.0 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class PaperRewardModel(nn.Module):
    """A Transformer over a trace's codes. Attribute names match the published checkpoints."""

    def __init__(
        self, latents: int, width: int = 128, depth: int = 2, feed_forward: int = 512, head: int = 64, heads: int = 4
    ) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(latents)
        self.embedding = nn.Linear(latents, width)
        block = nn.TransformerEncoderLayer(width, heads, feed_forward, dropout=0.1, batch_first=True)
        self.transformer_encoder = nn.TransformerEncoder(block, depth, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.Linear(width, head), nn.ReLU(), nn.Dropout(0.1), nn.Linear(head, 1))

    def forward(self, codes: Tensor) -> Tensor:
        """Logits [traces, tokens] of codes [traces, tokens, latents]."""
        embedded = self.embedding(self.input_norm(codes))
        return self.head(self.transformer_encoder(embedded + sinusoids(*embedded.shape[1:]).to(embedded)))[..., 0]

    def folded(self) -> RewardModel:
        """The same model on one token at position 0, where attention is a linear map."""
        weights: Any = {name: tensor.double().cpu() for name, tensor in self.state_dict().items()}
        width = self.embedding.out_features
        layers = []

        def add(weight: Tensor, bias: Tensor, activation: str, skip: Tensor | None = None) -> None:
            layers.append(Dense(weight.float(), bias.float(), activation, None if skip is None else skip.float()))

        def part(name: str) -> tuple[Tensor, Tensor]:
            return weights[f"{name}weight"], weights[f"{name}bias"]

        # The model's stream is `matrix @ x + offset`, where x is the last served layer's output.
        (gain, shift), (embedding, bias) = part("input_norm."), part("embedding.")
        matrix, offset = embedding * gain, embedding @ shift + bias + sinusoids(1, width)[0]
        for index in range(len(self.transformer_encoder.layers)):
            block = f"transformer_encoder.layers.{index}."
            values, values_bias = (tensor[2 * width :] for tensor in part(block + "self_attn.in_proj_"))
            out, out_bias = part(block + "self_attn.out_proj.")
            attend = torch.eye(width) + out @ values
            add(attend @ matrix, attend @ offset + out @ values_bias + out_bias, "norm")
            gain, shift = part(block + "norm1.")
            (up, up_bias), (down, down_bias) = part(block + "linear1."), part(block + "linear2.")
            add(up * gain, up @ shift + up_bias, "relu")
            add(down, down_bias + shift, "norm", skip=gain)
            gain, offset = part(block + "norm2.")
            matrix = gain.diag()
        head, head_bias = part("head.0.")
        add(head @ matrix, head @ offset + head_bias, "relu")
        value, value_bias = (tensor[0].float() for tensor in part("head.3."))
        return RewardModel(tuple(layers), value, value_bias, guide=value, input_norm=True)
