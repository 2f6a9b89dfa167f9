"""The SAE that rounds start from. It is trained as it is served, with few codes active."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lrs.core.network import moved
from lrs.core.sae import SAE

MOST_ACTIVE = 32
BATCH, PASSES, LEARNING_RATE = 256, 8, 1e-3


def rebuilding_error(sae: SAE, states: Tensor) -> Tensor:
    """As a share of the variance of the states that the SAE began with, which its input scale makes 1."""
    rebuilt = sae.encode(states)[0] @ sae.decoder + sae.decoder_bias
    return (rebuilt - sae.inputs(states)[0]).square().sum(1).mean()


def sparse_sae(states: Tensor, latents: int) -> SAE:
    mean = states.mean(0)
    # Rows that start as real states are all used from the first step, where many random ones never are.
    rows = normalize(states[torch.randint(len(states), (latents,))] - mean)
    decoder = normalize(rows + normalize(torch.randn_like(rows))).requires_grad_()
    encoder, bias = (0.3 * decoder.detach()).requires_grad_(), mean.new_zeros(latents, requires_grad=True)
    active = min(MOST_ACTIVE, latents)
    sae = SAE(
        mean=mean,
        encoder=encoder,
        encoder_bias=bias,
        threshold=mean.new_zeros(latents),
        decoder=decoder,
        decoder_bias=torch.zeros_like(mean),
        feature_ids=torch.arange(latents),
        input_scale=1 / max(float(states.std(0, correction=0).norm()), 1e-6),
        activation="relu",
        top_k=active,
        most_active=active,
    )
    optimizer = torch.optim.Adam([encoder, bias, decoder], LEARNING_RATE)
    for _ in range(PASSES):
        for chosen in torch.randperm(len(states)).split(BATCH):
            optimizer.zero_grad()
            rebuilding_error(replace(sae, decoder=normalize(decoder)), states[chosen]).backward()
            optimizer.step()
    return moved(replace(sae, decoder=normalize(decoder)), mean.device)
