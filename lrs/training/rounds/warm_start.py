"""The network that rounds start from: it copies the right answers that the model gives when told to be brief.

Rounds are paid for by the token, so short answers come first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lrs import progress
from lrs.core.network import Network, moved
from lrs.core.prompt import PromptStyle
from lrs.engines.hf.engine import HFEngine
from lrs.engines.hf.states import each_layer_states
from lrs.engines.protocol import Sampling
from lrs.engines.replies import read_reply
from lrs.errors import LRSError
from lrs.tasks.grading import Grader
from lrs.tasks.problems import Problem
from lrs.training.rounds.dictionary import sparse_sae
from lrs.training.rounds.groups import Attempt, Group
from lrs.training.rounds.learner import Learner, idle_network
from lrs.training.rounds.update import Updater

PROBLEMS, PASSES, BATCH, LEARNING_RATE = 512, 2, 8, 6e-4
SIZE_COST = 0.25
"""high, as style alone is learned by one long correction at every token, which spoils sums"""


@dataclass
class WarmStart:
    engine: HFEngine
    layer: int
    prompt: PromptStyle
    grader: Grader

    def network(self, problems: Sequence[Problem], brevity: str, max_tokens: int, latents: int) -> Network:
        """Draws from torch's seeded generator."""
        chosen = [problems[index] for index in torch.randperm(len(problems))[:PROBLEMS]]
        answers = self.brief_answers(chosen, brevity, max_tokens)
        if not answers:
            raise LRSError("every answer ended at its first token, which is never steered")
        states = torch.cat([group.attempts[0].states for group in answers]).to(self.engine.model.device, torch.float32)
        learner = Learner(idle_network(sparse_sae(states, latents), states))

        right = [group for group in answers if group.attempts[0].credit >= 0.5]
        progress.say(f"{len(right)} of {len(chosen)} brief answers are right")
        order = [right[index] for _ in range(PASSES) for index in torch.randperm(len(right))]
        updater, starts = Updater(self.engine.model, self.layer, learner, SIZE_COST), range(0, len(order), BATCH)
        for start in progress.bar("copying them", len(starts), "batch", starts):
            rate = LEARNING_RATE * min(1, (start / BATCH + 1) / 5, 2 * (1 - start / len(order)))
            updater.step(order[start : start + BATCH], 1.0, rate)
        return moved(learner.network(), "cpu")

    def brief_answers(self, problems: Sequence[Problem], brevity: str, max_tokens: int) -> list[Group]:
        """One greedy answer to each problem, set after the plain prompt.

        An answer's first token is never steered, so it is the plain prompt's here too.
        """
        engine, tokenizer = self.engine, self.engine.tokenizer
        brief = replace(self.prompt, instruction=" ".join(filter(None, [self.prompt.instruction, brevity])))
        plain = [self.prompt.chat(problem.text).token_ids(tokenizer) for problem in problems]
        firsts = [opening.token_ids or [] for (opening,) in engine.complete(plain, Sampling(1))]
        kept = [index for index, (first,) in enumerate(firsts) if first not in engine.stop_ids]
        begun = [brief.chat(problems[index].text).token_ids(tokenizer) + firsts[index] for index in kept]
        with progress.bar("answering briefly", len(begun)) as bar:
            rests = engine.complete(begun, Sampling(max_tokens - 1), done=bar.update)
        answers = [firsts[index] + (rest.token_ids or []) for index, (rest,) in zip(kept, rests, strict=True)]

        groups, texts = [], [plain[index] + ids[:-1] for index, ids in zip(kept, answers, strict=True)]
        for row, states in each_layer_states(engine.model, self.layer, texts):
            prompt, ids = plain[kept[row]], answers[row]
            text, truncated = read_reply(tokenizer, prompt, ids, ids[-1] in engine.stop_ids)
            credit = self.grader(text, problems[kept[row]].answer, truncated).credit
            groups.append(Group(prompt, [Attempt(ids, credit, credit, states[len(prompt) :].to("cpu", copy=True))]))
        return groups
