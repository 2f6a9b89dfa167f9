"""How a model marks its reasoning, as far as its tokenizer and chat template tell."""

import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lrs.errors import LRSError

QUESTION, REASONING, FINAL = "QuestionProbe", "ReasoningProbe", "FinalProbe"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TAIL_TOKENS = 64
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^▷]+▷")


@dataclass(frozen=True)
class Marks:
    opening: str
    closing: str
    direct: str = ""
    """what opens a final part even with no reasoning before it; `closing` ends with it"""

    @property
    def bare_opening(self) -> str:
        """White space after a tag belongs to the reasoning, but after a channel's name to the mark."""
        return self.opening if self.opening.rstrip()[-1].isalnum() else self.opening.rstrip()

    @functools.cached_property
    def opens(self) -> re.Pattern[str]:
        mark = self.bare_opening.lstrip()
        named = re.fullmatch(r"(.*>)(\w+)\s*", mark, re.DOTALL)
        return re.compile(rf"{re.escape(named[1])}(?:{named[2]}\n?)?" if named else re.escape(mark))

    @functools.cached_property
    def closes(self) -> re.Pattern[str]:
        mark, direct = self.closing.strip(), self.direct.strip()
        pattern = f"(?:{re.escape(mark.removesuffix(direct))})?{re.escape(direct)}" if direct else re.escape(mark)
        message = re.escape("<|message|>")  # gpt-oss may name a format before it
        return re.compile(pattern.replace(message, rf"(?: ?<\|constrain\|>\w+)?{message}"))


THINK = Marks("<think>", "</think>")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# Many templates leave reasoning out of the turns that they write, so they cannot show their marks.
KNOWN = (
    THINK,
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought\n", "<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant" + _FINAL_CHANNEL, _FINAL_CHANNEL),
    Marks("<|channel|>commentary", "<|end|><|start|>assistant" + _FINAL_CHANNEL, _FINAL_CHANNEL),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),
    Marks("◁think▷", "◁/think▷"),
    Marks("<thought>", "</thought>"),
    Marks("<thinking>", "</thinking>"),
)


def _after_question(tokenizer: Any, reply: dict[str, str] | None = None, **switch: bool) -> str:
    """What the template writes after a question: `reply`, or else the start of the model's turn."""
    messages = [{"role": "user", "content": QUESTION}, *([{"role": "assistant", **reply}] if reply else [])]
    with suppress(Exception):  # a template may refuse a probe in any way; a real chat gets the message
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=not reply, tokenize=False, **switch)
        return text.rpartition(QUESTION)[2]
    return ""


def _written_marks(tokenizer: Any) -> Iterator[Marks]:
    """Those that the template puts around the reasoning of a turn."""
    start = _after_question(tokenizer, enable_thinking=True)
    plain = _after_question(tokenizer, {"content": FINAL}, enable_thinking=True).partition(FINAL)[0]
    for field in REASONING_FIELDS:
        turn = _after_question(tokenizer, {"content": FINAL, field: REASONING}, enable_thinking=True)
        if not (found := re.match(f"(.*){REASONING}(.*){FINAL}", turn, re.DOTALL)):
            continue
        head, closing = found.groups()
        opening = head.removeprefix(start) if head.startswith(start) else ""
        if not opening.strip() and (tags := list(_TAG.finditer(head))):  # the prompt holds the opening already
            opening = head[tags[-1].start() :]
        direct = plain.removeprefix(start)
        is_header = closing.endswith(direct) and closing.removesuffix(direct).strip()
        if opening.strip() and closing.strip():
            yield Marks(opening, closing, direct if is_header else "")


def _spelled(field: dict[str, Any], side: str) -> str:
    """One way to write a delimiter of a response template, which may be a pattern."""
    if literal := field.get(side):
        return literal if isinstance(literal, str) else literal[0]
    pattern = re.sub(r"\(\?[=!].*\)$|\\[sn][*?]", "", field.get(f"{side}_pattern", ""))
    pattern = re.sub(r"\(\?:((?:\\.|[^()|\\])*)[^()]*\)\??", r"\1", pattern)
    return re.sub(r"\\(\W)", r"\1", pattern.replace(r"\n", "\n"))


def _declared_marks(tokenizer: Any) -> Iterator[Marks]:
    """Those in the tokenizer's response template, where Transformers' own parser reads them as a reasoning."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in filter(fields.__contains__, REASONING_FIELDS):
        opening, closing = _spelled(fields[name], "open"), _spelled(fields[name], "close")
        direct = _spelled(fields.get("content", {}), "open")
        with suppress(ValueError):
            parsed = tokenizer.parse_response(opening + REASONING + closing + direct + FINAL, prefix="")
            if opening.strip() and closing.strip() and parsed.get(name) in (REASONING, [REASONING]):
                yield Marks(opening, closing + direct, direct)


class Template:
    """What a tokenizer shows of its model's way to reason."""

    def __init__(self, tokenizer: Any) -> None:
        source, added = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder.values()
        vocabulary = {token.content for token in added}
        tags = {marks: _TAG.findall(marks.opening)[0] for marks in KNOWN}
        named = [marks for marks, tag in tags.items() if tag in source or marks.closing in source]
        spelled = [marks for marks, tag in tags.items() if tag in vocabulary]
        shown = [*_written_marks(tokenizer), *named, *_declared_marks(tokenizer)]
        self.marks = tuple(dict.fromkeys(shown + spelled))
        """the first are the ones to write"""
        self.may_think = bool(shown)
        """marks in the vocabulary alone are often left over from a relative that thinks"""
        specials = sorted({token.content for token in added if token.special}, key=len, reverse=True)
        self.special_tokens = re.compile("|".join(map(re.escape, specials)))
        starts = [_after_question(tokenizer, None, **switch) for switch in ({}, {"enable_thinking": True})]
        self.open_endings = [
            start[found.start() :].rstrip()
            for start in starts
            for marks in self.marks
            if (found := marks.opens.search(start)) and not marks.closes.search(start, found.end())
        ] + [marks.opening.strip() for marks in self.marks]

    def leaves_open(self, tokenizer: Any, prompt_ids: Sequence[int]) -> bool:
        """Only the prompt's end counts, as its messages may speak of the marks."""
        return bool(self.marks) and _ending(tokenizer, prompt_ids).endswith(tuple(self.open_endings))

    def has_closed(self, tokenizer: Any, prompt_ids: Sequence[int]) -> bool:
        closings = tuple((marks.direct or marks.closing).strip() for marks in self.marks)
        return bool(closings) and _ending(tokenizer, prompt_ids).endswith(closings)

    def before_final(self, tokenizer: Any, prompt_ids: Sequence[int]) -> str:
        """What must come between the prompt and an answer that has no reasoning."""
        if not self.marks or self.has_closed(tokenizer, prompt_ids):
            return ""
        return self.marks[0].closing if self.leaves_open(tokenizer, prompt_ids) else self.marks[0].direct


def _ending(tokenizer: Any, prompt_ids: Sequence[int]) -> str:
    return tokenizer.decode(list(prompt_ids[-TAIL_TOKENS:]), skip_special_tokens=False).rstrip()


_templates: weakref.WeakKeyDictionary[Any, tuple[Any, Template]] = weakref.WeakKeyDictionary()


def is_mistrals_own(tokenizer: Any) -> bool:
    """Such a tokenizer shows no chat template, and cannot encode the marks of a reasoning."""
    return type(tokenizer).__name__ in ("MistralCommonBackend", "MistralTokenizer")


def template_of(tokenizer: Any) -> Template:
    if is_mistrals_own(tokenizer):
        raise LRSError("Mistral's own tokenizer hides the chat template: load the tokenizer with mistral_format=False")
    state = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
    if tokenizer not in _templates or _templates[tokenizer][0] != state:
        _templates[tokenizer] = state, Template(tokenizer)
    return _templates[tokenizer][1]
