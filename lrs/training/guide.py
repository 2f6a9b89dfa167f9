"""Training the guide head through the step and the frozen model, so that its gradient mends a trace.

A classifier's gradient shows what wrong traces look like, not what would mend them. Here the loss is
the steered model's likelihood of good solutions, backpropagated through the head's own gradient.
"""

import hashlib
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lrs import progress
from lrs.core.network import Network, moved
from lrs.core.reward import RewardModel
from lrs.core.sae import SAE
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.teacher import steered_logits
from lrs.engines.replies import reply_ids
from lrs.errors import LRSError
from lrs.training import ranks
from lrs.training.corpus import Corpus
from lrs.training.loop import Stage
from lrs.training.options import TrainOptions
from lrs.training.reward import StandardisedLayer
from lrs.training.sae import unexplained
from lrs.training.store import TraceStore

STEP_SIZE = 1.0
GRADIENT_FLOOR = 1.0
UNITS = 512
BATCH, BATCH_TOKENS, SOLUTION_TOKENS = 8, 2048, 1024
BATCHES_PER_CHECK, VALIDATION_SOLUTIONS = 100, 128
SAE_RATE, RECONSTRUCTION_WEIGHT = 0.15, 0.3
KEPT_TRACES, KEPT_PER_TRACE, RECONSTRUCTION_BATCH = 2048, 32, 256


class Worked(NamedTuple):
    problem: str
    text: str


type _Tokens = tuple[list[int], list[int]]
"""of a prompt and its solution"""


def own_solutions(corpus: Corpus) -> list[Worked]:
    """The model's own right traces."""
    traces = (trace for validation in (False, True) for trace in corpus.traces(validation))
    return list(dict.fromkeys(Worked(trace.problem, trace.response) for trace in traces if trace.label >= 0.5))


class GuideStage(Stage):
    """An "epoch" here is `BATCHES_PER_CHECK` batches, since one pass can take hours.

    Our own SAE learns on, so that its codes hold what the guide needs; it must still rebuild stored states.
    Another's SAE stays as it is, and its features keep their meaning.
    """

    name = "guide"
    patience = 6
    learning_rate = 2e-3
    weight_decay = 0.01

    def __init__(
        self,
        engine: HFEngine,
        store: TraceStore,
        sae: SAE,
        corpus: Corpus,
        solutions: Sequence[Worked],
        options: TrainOptions,
    ) -> None:
        super().__init__()
        self.engine, self.layer_index, self.prompt, self.sae = engine, store.layer, store.prompt, sae
        self.layer = StandardisedLayer(sae, corpus, UNITS)
        is_constant = options.recipe == "constant"
        if is_constant:  # far above zero SiLU is linear, so the gradient is the same for every state
            nn.init.constant_(self.layer.linear.bias, 1000)
        # Started at zero, the head would give the layer below it nothing to learn from.
        self.head = nn.Parameter(0.1 * torch.randn(UNITS))
        self.directions = nn.Parameter(sae.decoder.clone())
        self.sae_change = None if options.sae else nn.Parameter(torch.zeros(2, *sae.encoder.shape))
        self.states = _some_states(corpus)

        chance = random.Random(int(torch.randint(2**31, ())))
        training = [solution for solution in solutions if not corpus.is_held_out(solution.problem)]
        validation = [solution for solution in solutions if corpus.is_held_out(solution.problem)]
        if not validation and len(training) > 1:  # the solutions are of other problems than the traces
            chance.shuffle(training)
            validation = [training.pop() for _ in range(min(VALIDATION_SOLUTIONS, -(-len(training) // 10)))]
        if not training or not validation:
            raise LRSError("the guide needs at least two solved problems: add problems, or set `guide_passes` to 0")
        self.validation = self._batched(chance.sample(validation, min(len(validation), VALIDATION_SOLUTIONS)), chance)
        self.schedule = [batch for _ in range(options.guide_passes) for batch in self._batched(training, chance)]
        self.identity = [options.guide_passes, hashlib.sha256(json.dumps(solutions).encode()).hexdigest()]
        self.epochs = -(-len(self.schedule) // BATCHES_PER_CHECK)

    def _batched(self, solutions: list[Worked], chance: random.Random) -> list[list[Worked]]:
        """Shuffled batches of like lengths, so that little work goes to padding."""
        shuffled, batches = chance.sample(solutions, len(solutions)), []
        for start in range(0, len(shuffled), 32 * BATCH):
            pool = sorted(shuffled[start : start + 32 * BATCH], key=lambda s: len(s.text) + len(s.problem) / 8)
            while pool:
                size = min(BATCH, max(1, 3 * BATCH_TOKENS // len(pool[-1].text + " ")))  # about 3 letters a token
                pool, batch = pool[:-size], pool[-size:]
                batches.append(batch)
        return chance.sample(batches, len(batches))

    def _tokens(self, solution: Worked) -> _Tokens:
        tokenizer = self.engine.tokenizer
        prompt = self.prompt.chat(solution.problem).token_ids(tokenizer)
        ids = [*reply_ids(tokenizer, prompt, solution.text), self.engine.stop_ids[-1]]
        return prompt, ids[:SOLUTION_TOKENS]

    def batches(self, epoch: int | None) -> Iterator[tuple[list[_Tokens], Tensor]]:
        chosen = self.validation if epoch is None else self.schedule[epoch * BATCHES_PER_CHECK :][:BATCHES_PER_CHECK]
        for batch in progress.bar("this epoch", unit="batch", items=chosen):
            states = self.states[torch.randint(len(self.states), (RECONSTRUCTION_BATCH,))]
            yield [self._tokens(solution) for solution in batch], states

    def rate_factor(self, epoch: int, step: int) -> float:
        done = epoch * BATCHES_PER_CHECK + step
        return min(1, (done + 1) / 10, 2 * (1 - done / len(self.schedule)))

    def network(self) -> Network:
        """The guide alone: its value is always 0."""
        # The gradient at raw codes grows with their scale, so the head is divided by it.
        guide = self.head / self.layer.scale.mean()
        reward = RewardModel((self.layer.served(),), torch.zeros_like(guide), guide.new_zeros(()), guide)
        sae = self.sae = moved(self.sae, self.head.device)
        if self.sae_change is not None:
            encoder, decoder = SAE_RATE * self.sae_change
            sae = replace(sae, encoder=sae.encoder + encoder, decoder=normalize(sae.decoder + decoder))
        return Network(sae, reward, gradient_floor=GRADIENT_FLOOR, directions=self.directions)

    def loss(self, batch: tuple[list[_Tokens], Tensor]) -> tuple[Tensor, float]:
        sequences, stored_states = ranks.share(batch[0]), batch[1]
        if not sequences:
            return torch.zeros(()), 0
        device, model = self.head.device, self.engine.model
        network = self.network()

        def correction(hidden: Tensor) -> Tensor:
            codes, distance = network.sae.encode(hidden.to(device))
            _, tape = network.reward.forward(codes)
            return network.correction(codes, distance, tape, [STEP_SIZE])

        prompts, solutions = zip(*sequences, strict=True)
        logits = steered_logits(model, self.layer_index, prompts, solutions, correction)
        targets = logits.new_tensor([token for ids in solutions for token in ids[1:]], dtype=torch.long)
        count, loss = len(targets), cross_entropy(logits.float(), targets, reduction="sum").to(device)
        if self.training and self.sae_change is not None:
            loss = loss + count * RECONSTRUCTION_WEIGHT * unexplained(network.sae, stored_states).mean()
        return loss, count


def _some_states(corpus: Corpus) -> Tensor:
    examples = itertools.islice(corpus.examples(validation=False), KEPT_TRACES)
    return torch.cat([states[torch.randint(len(states), (KEPT_PER_TRACE,))] for _, states, _ in examples])
