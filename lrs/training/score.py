"""Training the score on several attempts at each problem.

One attempt a problem teaches only which problems are hard. A vote needs to know which attempt is right.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, pad, silu, softplus

from lrs.core.network import Network, moved
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import SAE
from lrs.core.tensors import sae_checksum
from lrs.engines.respondent import RETRY_TEMPERATURE
from lrs.training import ranks
from lrs.training.collect import Collection
from lrs.training.corpus import Corpus, Example
from lrs.training.loop import Stage
from lrs.training.reward import StandardisedLayer
from lrs.training.store import TraceStore

UNITS, PROBLEMS_PER_BATCH, DROPOUT, HALVING_STEPS = 128, 16, 0.1, 100
FOCUS, PAIR_WEIGHT = 0.5, 8.0
STOCK_EVERY = 6
"""unsteered samples are taken of one problem in so many"""


def sampled_stores(steered: Collection, samples: int, folder: Path) -> list[TraceStore]:
    """Samples with and without steering, at the temperature of a vote's, since the score must rank both."""
    sampling = replace(steered.sampling, temperature=RETRY_TEMPERATURE, top_p=1.0, samples=samples)
    stock = replace(steered, items=steered.items[::STOCK_EVERY], sampling=sampling, bundle=None)
    assert steered.bundle
    return [
        replace(steered, sampling=sampling).run(folder / f"steered-{steered.bundle.network.digest()[:16]}-{samples}"),
        stock.run(folder / f"sampled-{samples}"),
    ]


class ScoreStage(Stage):
    """Trains through the pooling of `Scorer`, so it learns which tokens count: those that it is sure about."""

    name = "reward model"
    epochs = 30
    patience = 3
    learning_rate = 2e-3
    weight_decay = 0.1

    def __init__(self, sae: SAE, corpus: Corpus) -> None:
        super().__init__()
        self.sae, self.corpus, self.identity = sae, corpus, sae_checksum(sae)
        self.layer, self.head = StandardisedLayer(sae, corpus, UNITS), nn.Linear(UNITS, 1)
        self.steps_per_epoch = len({trace.problem for trace in corpus.traces(validation=False)}) / PROBLEMS_PER_BATCH

    def batches(self, epoch: int | None) -> Iterator[tuple[list[Example], ...]]:
        for shard in self.corpus.shards(validation=epoch is None, shuffle=epoch is not None):
            by_problem = defaultdict(list)
            for example in shard:
                by_problem[example.trace.problem].append(example)
            groups = list(by_problem.values())
            order = range(len(groups)) if epoch is None else torch.randperm(len(groups)).tolist()
            yield from itertools.batched((groups[index] for index in order), PROBLEMS_PER_BATCH, strict=False)

    def loss(self, batch: tuple[list[Example], ...]) -> tuple[Tensor, float]:
        if not (groups := ranks.share(batch)):
            return torch.zeros(()), 0
        device, attempts = self.head.weight.device, [example for group in groups for example in group]
        self.sae = self.sae if self.sae.mean.device == device else moved(self.sae, device)
        codes = self.sae.encode(torch.cat([attempt.states for attempt in attempts]).to(device))[0]
        features = silu(self.layer.linear(self.layer.standardised(codes)))
        logits = self.head(dropout(features, DROPOUT, self.training))[:, 0]
        each = logits.split([len(attempt.states) for attempt in attempts])
        scores = torch.stack([own @ (FOCUS * own.abs()).softmax(0) for own in each])

        labels = scores.new_tensor([attempt.trace.label for attempt in attempts])
        owners = scores.new_tensor([owner for owner, group in enumerate(groups) for _ in group])
        # That an attempt was cut off is plain without a score, so it has no rivals.
        is_finished = owners.new_tensor([attempt.trace.outcome != "truncated" for attempt in attempts]) > 0
        are_rivals = (owners[:, None] == owners) & is_finished[:, None] & is_finished
        misordered = softplus(scores - scores[:, None]) * (are_rivals & (labels[:, None] > labels))
        ranking = (misordered.sum(1) / are_rivals.sum(1).clamp_min(1)).sum()
        return binary_cross_entropy_with_logits(scores, labels, reduction="sum") + PAIR_WEIGHT * ranking, len(attempts)

    def rate_factor(self, epoch: int, step: int) -> float:
        return 1 / (1 + (epoch * self.steps_per_epoch + step) / HALVING_STEPS)

    def joined_to(self, steering: Network) -> Network:
        """One layer, with these units for the value and the units that the guide reads. Steering stays as it was."""
        own, (old,), guide = self.layer.served(), steering.reward.layers, steering.reward.guide
        read = guide != 0
        layer = Dense(torch.cat([own.weight, old.weight[read]]), torch.cat([own.bias, old.bias[read]]), "silu")
        heads = pad(self.head.weight[0], (0, int(read.sum()))), pad(guide[read], (UNITS, 0))
        return moved(replace(steering, reward=RewardModel((layer,), heads[0], self.head.bias[0], heads[1])), "cpu")
