"""Training reward models to tell right traces from wrong ones, and calibrating their score."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, silu

from lrs.core.network import Network, moved
from lrs.core.paper import PaperRewardModel
from lrs.core.reward import Dense, RewardModel
from lrs.core.sae import SAE
from lrs.core.tensors import sae_checksum
from lrs.core.trace import Scorer
from lrs.reports.calibration import fit_logistic
from lrs.reports.statistics import auroc
from lrs.training import ranks
from lrs.training.corpus import Corpus, Example, moments, row_batches
from lrs.training.loop import Stage
from lrs.training.store import StoredTrace

VALUE_UNITS = 128
BATCH = 512


class StandardisedLayer(nn.Module):
    """A SiLU layer that trains on standardised codes and is served on raw ones."""

    mean: Tensor
    scale: Tensor

    def __init__(self, sae: SAE, corpus: Corpus, units: int) -> None:
        super().__init__()
        mean, deviation = moments(sae.encode(example.states)[0] for example in corpus.examples(validation=False))
        self.register_buffer("mean", mean)
        # The floor keeps a feature that seldom fires from swamping the others when it does.
        self.register_buffer("scale", 1 / deviation.clamp_min(max(0.1 * float(deviation.mean()), 1e-8)))
        self.linear = nn.Linear(sae.latents, units)

    def standardised(self, codes: Tensor) -> Tensor:
        return (codes - self.mean) * self.scale

    def served(self) -> Dense:
        weight = self.linear.weight * self.scale
        return Dense(weight, self.linear.bias - weight @ self.mean, "silu")


class TokenRewardStage(Stage):
    """Predicts a trace's label from one token's codes, which is how the model is served."""

    name = "reward model"
    epochs = 30
    patience = 3
    learning_rate = 5e-4
    weight_decay = 0.1

    def __init__(self, sae: SAE, corpus: Corpus) -> None:
        super().__init__()
        self.sae, self.corpus = sae, corpus
        self.layer = StandardisedLayer(sae, corpus, VALUE_UNITS)
        self.head = nn.Linear(VALUE_UNITS, 1)
        self.identity = sae_checksum(sae)

    def batches(self, epoch: int | None) -> Iterator[list[Tensor]]:
        for shard in self.corpus.shards(validation=epoch is None, shuffle=epoch is not None):
            sizes = torch.tensor([len(example.states) for example in shard])
            labels = torch.tensor([example.trace.label for example in shard])
            # Each trace weighs the same, or the long ones, which are mostly wrong, would decide.
            columns = [labels.repeat_interleave(sizes), (1 / sizes).repeat_interleave(sizes)]
            yield from row_batches([torch.cat([e.states for e in shard]), *columns], BATCH, epoch is not None)

    def loss(self, batch: list[Tensor]) -> tuple[Tensor, float]:
        device = self.head.weight.device
        states, labels, weights = (ranks.share(column).to(device) for column in batch)
        self.sae = self.sae if self.sae.mean.device == device else moved(self.sae, device)
        standardised = self.layer.standardised(self.sae.encode(states)[0])
        logits = self.head(silu(self.layer.linear(dropout(standardised, 0.3, self.training))))[:, 0]
        return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum"), float(weights.sum())

    def served(self) -> RewardModel:
        return RewardModel((self.layer.served(),), self.head.weight[0], self.head.bias[0], self.head.weight[0])


class PaperRewardStage(Stage):
    """Whole traces with no mask, the trace's label on every token, and class-balanced sampling."""

    name = "reward model"
    epochs = 30
    patience = 5
    learning_rate = 5e-4
    weight_decay = 1e-4

    def __init__(self, sae: SAE, corpus: Corpus) -> None:
        super().__init__()
        self.sae, self.corpus = sae, corpus
        self.model = PaperRewardModel(sae.latents)
        self.identity = sae_checksum(sae)
        is_right = [trace.label >= 0.5 for trace in corpus.traces(validation=False)]
        self.class_weight = {kind: len(is_right) / (2 * max(is_right.count(kind), 1)) for kind in (True, False)}

    def batches(self, epoch: int | None) -> Iterator[list[Example]]:
        """One trace a rank: without a mask, padding would change the result."""
        for shard in self.corpus.shards(validation=epoch is None, shuffle=epoch is not None):
            order = torch.arange(len(shard))
            if epoch is not None:
                weights = torch.tensor([self.class_weight[example.trace.label >= 0.5] for example in shard])
                order = torch.multinomial(weights, max(1, round(float(weights.sum()))), replacement=True)
            yield from ([shard[index] for index in chosen] for chosen in order.split(ranks.count()))

    def loss(self, batch: list[Example]) -> tuple[Tensor, float]:
        if not ranks.share(batch):
            return torch.zeros(()), 0
        ((trace, states, _),) = ranks.share(batch)
        logits = self.model(self.sae.encode(states)[0][None].to(self.model.embedding.weight.device))
        weight = 1.0 if self.training else self.class_weight[trace.label >= 0.5]
        return weight * binary_cross_entropy_with_logits(logits, torch.full_like(logits, trace.label)), weight

    def served(self) -> RewardModel:
        return self.model.folded()


class _Scored(NamedTuple):
    trace: StoredTrace
    features: tuple[float, float]
    median: float


def _auroc(rows: Iterable[_Scored], signal: Callable[[_Scored], float]) -> float | None:
    pairs = [(row.trace.label >= 0.5, signal(row)) for row in rows]
    return auroc([is_right for is_right, _ in pairs], [value for _, value in pairs])


def calibrate(network: Network, corpus: Corpus, focus: float = 0.0) -> tuple[Scorer, dict[str, Any]]:
    """Fit the score to validation traces, token by token as served.

    The figures are of the first store, which is unsteered, and of a second, steered one.
    """
    scorer = Scorer(focus=focus)

    def scored(example: Example) -> _Scored:
        rewards = network.logits(example.states).sigmoid()
        return _Scored(example.trace, scorer.features(rewards.tolist()), float(rewards.median()))

    stores = [list(map(scored, Corpus([store], corpus.held_out).examples(validation=True))) for store in corpus.stores]
    every = [row for rows in stores for row in rows]
    if len({row.trace.label >= 0.5 for row in every}) == 2:
        mean, tail, bias = fit_logistic([row.features for row in every], [row.trace.label >= 0.5 for row in every])
        scorer = Scorer(mean, tail, bias, focus=focus)

    def score(row: _Scored) -> float:
        return scorer.probability(*row.features)

    first = stores[0] or every
    figures = {
        "traces": len(first),
        "accuracy": fmean(row.trace.label >= 0.5 for row in first),
        "auroc": _auroc(first, score),
        "auroc_of_shortness": _auroc(first, lambda row: -row.trace.tokens),
        "median_reward": median(row.median for row in first),
    }
    if len(stores) > 1:
        finished = (row for row in stores[1] if row.trace.outcome != "truncated")
        areas = [_auroc(own, score) for _, own in itertools.groupby(finished, lambda row: row.trace.problem)]
        figures["auroc_when_steered"] = _auroc(stores[1], score)
        if within := [area for area in areas if area is not None]:
            figures["auroc_within_problem_when_steered"] = fmean(within)
    return scorer, figures
