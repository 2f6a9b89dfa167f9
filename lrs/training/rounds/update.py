"""One update of the learner: the steered model's samples are made likelier or less likely by their advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus
from transformers import PreTrainedModel

from lrs.core.trace import Scorer
from lrs.engines.hf.teacher import Teacher
from lrs.errors import LRSError
from lrs.training.guide import STEP_SIZE
from lrs.training.rounds.dictionary import rebuilding_error
from lrs.training.rounds.groups import Group
from lrs.training.rounds.learner import Learner

PASS_TOKENS = 384
TOKENS_PER_ANSWER = 32
"""a fixed divisor: an answer's own length would favour long wrong answers"""
VALUE_WEIGHT, REBUILDING_WEIGHT = 0.02, 0.1
SAE_RATE = 0.1
"""as a share of the reward model's"""


class Updater:
    def __init__(self, model: PreTrainedModel, layer: int, learner: Learner, size_cost: float) -> None:
        """`size_cost` is charged on each correction's length, so that tokens which need none get little."""
        self.model, self.layer, self.learner, self.size_cost = model, layer, learner, size_cost
        reward = [learner.weight, learner.bias, learner.head, learner.head_bias]
        groups = [{"params": reward}, {"params": [learner.encoder, learner.decoder]}]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98))

    def step(self, groups: Sequence[Group], temperature: float, rate: float) -> dict[str, float]:
        """Returns each part of the loss."""
        self.optimizer.zero_grad()
        policy, network = self._through_the_model(groups, temperature), self.learner.network()
        states = [attempt.states for group in groups for attempt in group.attempts]
        every_state = torch.cat(states).to(network.sae.mean)
        codes, _ = network.sae.encode(every_state)
        features, tape = network.reward.forward(codes)
        value = _value_loss(groups, network.reward.logit(features).split(list(map(len, states))))
        size = torch.linalg.vector_norm(network.shift(codes, tape, [STEP_SIZE]), dim=-1).mean()
        rebuilding = rebuilding_error(network.sae, every_state)
        (VALUE_WEIGHT * value + self.size_cost * size + REBUILDING_WEIGHT * rebuilding).backward()
        if not torch.nn.utils.clip_grad_norm_(self.learner.parameters(), 1.0).isfinite():
            raise LRSError("training diverged; the hidden states may not be finite")
        for group, share in zip(self.optimizer.param_groups, (1, SAE_RATE), strict=True):
            group["lr"] = rate * share
        self.optimizer.step()
        parts = {"value": value, "size": size, "rebuilding": rebuilding}
        return {"policy": policy} | {name: part.item() for name, part in parts.items()}

    def _through_the_model(self, groups: Sequence[Group], temperature: float) -> float:
        """Add the gradient of the policy's loss, and return that loss."""
        teacher = Teacher(self.model, self.layer, [group.prompt for group in groups])
        rows = [(owner, attempt) for owner, group in enumerate(groups) for attempt in group.attempts]
        waiting, total = sorted(rows, key=lambda row: len(row[1].ids)), 0.0
        while waiting:  # passes of like lengths, so that little work goes to padding
            count = max(1, PASS_TOKENS // len(waiting[-1][1].ids))
            waiting, (owners, attempts) = waiting[:-count], zip(*waiting[-count:], strict=True)
            states = torch.cat([attempt.states for attempt in attempts])
            logits = teacher.logits(owners, [attempt.ids for attempt in attempts], self._correction, states)
            targets = torch.tensor([token for attempt in attempts for token in attempt.ids[1:]], device=logits.device)
            surprises = cross_entropy(logits.float() / temperature, targets, reduction="none")
            weights = surprises.new_tensor([attempt.advantage for attempt in attempts for _ in attempt.ids[1:]])
            loss = surprises @ weights / (TOKENS_PER_ANSWER * len(groups))
            loss.backward()
            total += loss.item()
        return total

    def _correction(self, hidden: Tensor) -> Tensor:
        network = self.learner.network()
        codes, distance = network.sae.encode(hidden.to(network.sae.mean.device))
        return network.correction(codes, distance, network.reward.forward(codes)[1], [STEP_SIZE])


def _value_loss(groups: Sequence[Group], logits: Sequence[Tensor]) -> Tensor:
    """Mostly the order of one problem's attempts, since labels alone teach which problems are hard."""
    scores = torch.stack([(every.mean() + every[-Scorer.tail :].mean()) / 2 for every in logits])
    loss = scores.new_zeros(())
    for group, own in zip(groups, scores.split([len(group.attempts) for group in groups]), strict=True):
        earned = own.new_tensor([attempt.credit for attempt in group.attempts])
        if (is_better := earned[:, None] > earned).any():
            loss = loss + softplus(own - own[:, None])[is_better].mean()
            loss = loss + 0.25 * binary_cross_entropy_with_logits(own, earned)
    return loss / len(groups)
