"""A reply between the model's own tokens and the one form that lrs reads: `<think>reasoning</think>final`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lrs.core.marks import THINK, Marks, Template, template_of


class Reply(NamedTuple):
    text: str
    truncated: bool


class _Parts(NamedTuple):
    reasoning: str | None
    final: str | None
    """None if the reasoning never closes"""

    def text(self) -> str:
        start = "" if self.reasoning is None else THINK.opening + self.reasoning
        return start if self.final is None else start + (start and THINK.closing) + self.final


def _split(text: str, spellings: Sequence[Marks], is_open: bool) -> _Parts | None:
    """By the first marks that the text uses. None if it uses none, and the prompt opened no reasoning."""
    for marks in spellings:
        *before, after = marks.closes.split(text)
        if marks.opens.search(after):
            return _Parts(marks.opens.sub("", "".join([*before, after]).lstrip()), None)
        if before:
            reasoning = "".join(before)
            if not marks.opens.search(reasoning):
                return _Parts(reasoning if is_open or reasoning.strip() else None, after)
            return _Parts(marks.opens.sub("", reasoning.lstrip()), after)
    return _Parts(text, None) if is_open else None


def _without_special_tokens(parts: _Parts, template: Template) -> _Parts:
    return _Parts(*(part and template.special_tokens.sub("", part) for part in parts))


def read_reply(tokenizer: Any, prompt_ids: Sequence[int], token_ids: Sequence[int], stopped: bool) -> Reply:
    """If it `stopped`, the last token is a stop token. A reasoning that never closes is truncated all the same."""
    template, ids = template_of(tokenizer), list(token_ids[:-1] if stopped else token_ids)
    raw = tokenizer.decode(ids, skip_special_tokens=False)
    parts = _split(raw, template.marks, template.leaves_open(tokenizer, prompt_ids))
    if parts is not None:
        return Reply(_without_special_tokens(parts, template).text(), not stopped or parts.final is None)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    unasked = _split(text, [THINK], is_open=False)  # a prompt can make any model reason in plain text
    return Reply(text, not stopped or (unasked is not None and unasked.final is None))


def read_text(tokenizer: Any, prompt_ids: Sequence[int], text: str, stopped: bool) -> Reply:
    """`read_reply` for text, from a server that may not know that the prompt opened the reasoning."""
    template = template_of(tokenizer)
    parts = _split(text, (*template.marks, THINK), template.leaves_open(tokenizer, prompt_ids))
    if parts is None:
        return Reply(text, not stopped)
    return Reply(parts.text(), not stopped or parts.final is None)


def reply_ids(tokenizer: Any, prompt_ids: Sequence[int], text: str, truncated: bool = False) -> list[int]:
    """The tokens with which the model would write `text` after the prompt, without a stop token.

    Text with no marks is a final answer, unless it is `truncated` and the prompt opened a reasoning.
    """
    template = template_of(tokenizer)
    if template.marks:
        marks, is_open = template.marks[0], template.leaves_open(tokenizer, prompt_ids)
        reasoning, final = _split(text, (*template.marks, THINK), is_open and truncated) or (None, text)
        if reasoning is None:
            text = template.before_final(tokenizer, prompt_ids) + (final or "")
        elif template.has_closed(tokenizer, prompt_ids):  # thinking is off, so the model would go straight on
            text = reasoning if final is None else final.lstrip("\n")
        else:
            if is_open and tokenizer.decode(list(prompt_ids[-2:])).endswith("\n"):
                reasoning = reasoning.removeprefix("\n")
            text = ("" if is_open else marks.bare_opening) + reasoning
            text += "" if final is None else marks.closing.strip() + final
    return tokenizer.encode(text, add_special_tokens=False)


def pieces_of(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each token's text. A character that spans tokens goes to the one that completes it."""
    pieces, shown = [], 0
    for end in range(1, len(ids) + 1):
        start = max(shown - 4, 0)  # a few tokens of context decide leading spaces
        before, after = tokenizer.decode(ids[start:shown]), tokenizer.decode(ids[start:end])
        is_whole = not after.endswith("\ufffd") or end - shown >= 4 or end == len(ids)
        pieces.append(after[len(before) :] if is_whole else "")
        shown = end if is_whole else shown
    return pieces
