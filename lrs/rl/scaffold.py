"""MaR's scaffold: the prompt that asks for it, and its parser."""

import re
from typing import NamedTuple

from lrs.core.prompt import PromptStyle
from lrs.tasks.answers import after_reasoning

SCAFFOLD = PromptStyle(
    instruction="Reply in these sections, in this order, with nothing outside them.\n"
    "<knowledge>the facts and methods that you need, one a line</knowledge>\n"
    "<plan>the steps that you will take</plan>\n"
    "<reasoning>carry out the plan</reasoning>\n"
    "<lookback>optional: knowledge that you needed but did not list</lookback>\n"
    "<answer>the final answer alone</answer>"
)


class Rollout(NamedTuple):
    knowledge: str
    plan: str
    reasoning: str
    lookback: str
    answer: str


def parse(text: str) -> Rollout | None:
    """None unless each section stands once, in order, with text in it. Only the look-back may be left out."""
    parts = re.split(f"<(/?(?:{'|'.join(Rollout._fields)}))>", after_reasoning(text))
    names, outside, inside = parts[1::4], parts[::4], [part.strip() for part in parts[2::4]]
    expected = [name for name in Rollout._fields if name != "lookback" or name in names]
    if names != expected or parts[3::4] != [f"/{name}" for name in expected] or "".join(outside).strip():
        return None
    rollout = Rollout(**{"lookback": ""} | dict(zip(names, inside, strict=True)))
    return rollout if all(rollout._replace(lookback="optional")) else None
