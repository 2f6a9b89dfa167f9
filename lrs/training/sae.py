"""Training a top-k SAE, and cutting a wide one to the features that tell right from wrong."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lrs import progress
from lrs.core.network import moved
from lrs.core.sae import KEEP_ALL, SAE
from lrs.training import ranks
from lrs.training.corpus import Corpus, Example, moments, row_batches
from lrs.training.foreign import ForeignSAE
from lrs.training.loop import Stage

BATCH = 512


def sentence_means(example: Example) -> Tensor:
    sizes = example.sentences.unique_consecutive(return_counts=True)[1]
    return torch.segment_reduce(example.states.float(), "mean", lengths=sizes)


def unexplained(sae: SAE, states: Tensor) -> Tensor:
    """Each state's squared error when rebuilt from its top-k codes, over the variance of them all."""
    inputs, _ = sae.inputs(states.to(sae.mean.device))
    codes = sae.pre_activations(inputs)
    top = codes.topk(sae.top_k or sae.latents, sorted=False)
    rebuilt = torch.zeros_like(codes).scatter(1, top.indices, top.values) @ sae.decoder + sae.decoder_bias
    variance = (inputs - inputs.mean(0)).square().sum(1).mean().clamp_min(1e-3)
    return (rebuilt - inputs).square().sum(1) / variance


class SAEStage(Stage):
    """Top-k without ReLU, unit-norm decoder rows, squared error over the batch's variance (Venhoff et al.).

    As in the paper, `by_sentence` trains on each sentence's mean state, scaled to unit norm. Otherwise it
    trains on tokens, as they are served, under one constant scale.
    """

    name = "SAE"
    epochs = 12
    learning_rate = 2e-3
    mean: Tensor

    def __init__(self, corpus: Corpus, latents: int, top_k: int, by_sentence: bool) -> None:
        super().__init__()
        self.corpus, self.top_k, self.by_sentence = corpus, min(top_k, latents), by_sentence
        mean, deviation = moments(example.states for example in corpus.examples(validation=False))
        self.input_scale = 1.0 if by_sentence else 1 / max(float(deviation.norm()), 1e-6)
        self.register_buffer("mean", mean)
        self.decoder = nn.Parameter(normalize(torch.randn(latents, len(mean))))
        self.encoder = nn.Parameter(self.decoder.detach().clone())
        self.encoder_bias = nn.Parameter(torch.zeros(latents))
        self.decoder_bias = nn.Parameter(torch.zeros_like(mean))
        self.identity = by_sentence
        if by_sentence:
            self.epochs = 100  # a sentence is one row, so an epoch has few steps

    def sae(self) -> SAE:
        return SAE(
            mean=self.mean,
            encoder=self.encoder,
            encoder_bias=self.encoder_bias,
            threshold=torch.full_like(self.encoder_bias, KEEP_ALL),
            decoder=self.decoder,
            decoder_bias=self.decoder_bias,
            feature_ids=torch.arange(len(self.decoder)),
            unit_norm=self.by_sentence,
            input_scale=self.input_scale,
            top_k=self.top_k,
        )

    def batches(self, epoch: int | None) -> Iterator[list[Tensor]]:
        for shard in self.corpus.shards(validation=epoch is None, shuffle=epoch is not None):
            rows = torch.cat([sentence_means(example) if self.by_sentence else example.states for example in shard])
            yield from row_batches([rows], BATCH, shuffle=epoch is not None)

    def loss(self, batch: list[Tensor]) -> tuple[Tensor, float]:
        errors = ranks.share(unexplained(self.sae(), batch[0]))
        return errors.sum(), len(errors)

    def after_step(self) -> None:
        self.decoder.data = normalize(self.decoder.data)


def fitted_to(corpus: Corpus, foreign: ForeignSAE, latents: int, device: torch.device) -> SAE:
    """Another's SAE, centred on these traces and cut to the features that matter in them."""
    sae = foreign.sae
    mean, _ = moments(example.states for example in corpus.examples(validation=False))
    if foreign.lacks_mean:
        sae = replace(sae, mean=mean)
    elif not sae.unit_norm:  # the codes stay the same, and strength is measured from the mean
        sae = replace(sae, mean=mean, decoder_bias=sae.decoder_bias - sae.input_scale * (mean - sae.mean))
    sae = moved(sae, device)
    if sae.activation == "topk":
        sae = replace(sae, threshold=torch.full_like(sae.threshold, _typical_cut_off(sae, corpus)))
    return moved(sae, "cpu").cut(_telling_features(sae, corpus, latents))


def _typical_cut_off(sae: SAE, corpus: Corpus) -> float:
    """Top-k needs every feature, so a cut SAE uses the mean k-th largest pre-activation as a threshold."""
    cut_offs = (
        sae.pre_activations(sae.inputs(example.states.to(sae.mean.device))[0]).topk(sae.top_k or 1).values[:, -1:]
        for example in corpus.examples(validation=False)
    )
    return max(float(moments(cut_off.cpu() for cut_off in cut_offs)[0]), 0.0)


def _telling_features(sae: SAE, corpus: Corpus, count: int) -> Tensor:
    """The features whose mean activation over a trace correlates most with its label."""

    def rows() -> Iterator[Tensor]:
        for example in progress.bar("ranking features", unit="trace", items=corpus.examples(validation=False)):
            codes = sae.encode(example.states.to(sae.mean.device))[0].mean(0).cpu()
            label = torch.full_like(codes, example.trace.label)
            yield torch.stack([codes, label, codes * label])[None]

    (codes, label, product), (spread, _, _) = moments(rows())
    correlation = (product - codes * label).abs() / spread.clamp_min(1e-12)
    return correlation.topk(min(count, sae.latents)).indices.sort().values
