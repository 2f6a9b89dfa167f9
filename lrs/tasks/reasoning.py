"""Where a thinking model's reasoning ends.

Engines write every model's marks as `<think>`. The other spellings come in text that users saved themselves.
"""

import re

_MARKS = re.compile(
    r"(?P<opens><(?:seed:)?think(?:ing)?>|\[THINK\]|<\|channel>|<\|channel\|>(?:analysis|commentary)"
    r"|<\|START_THINKING\|>|◁think▷|\Aanalysis(?=[A-Z]))"
    r"|</(?:seed:)?think(?:ing)?>|\[/THINK\]|<channel\|>|<\|channel\|>final(?:[^\n]{0,40}?<\|message\|>)?"
    r"|<\|END_THINKING\|>|◁/think▷|assistantfinal"  # the last is gpt-oss decoded without its special tokens
)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|<turn\|>|</s>|<eos>|<end_of_turn>")


def final_part(response: str) -> str | None:
    """The text after the reasoning, or None if the reasoning never ends."""
    marks = list(_MARKS.finditer(response))
    if marks and marks[-1]["opens"]:
        return None
    return _SPECIAL_TOKEN.sub("", response[marks[-1].end() if marks else 0 :]).replace("\u2212", "-").strip()


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends with an opening mark, so that the response starts inside the reasoning."""
    end = prompt.rstrip().removesuffix("<|message|>").removesuffix("thought")[-40:]
    return any(mark["opens"] and mark.end() == len(end) for mark in _MARKS.finditer(end))
