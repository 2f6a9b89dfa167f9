"""How a problem is put to a model. A bundle keeps the style that it was trained with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lrs.core.marks import template_of
from lrs.errors import LRSError

NO_SYSTEM = "the model's chat template takes no system prompt: drop `system`, or give that text as `instruction`"


@dataclass(frozen=True)
class Chat:
    messages: tuple[dict[str, str], ...]
    thinking: bool | None = None
    schema: dict[str, Any] | None = None
    """a JSON Schema that the reply must follow, where the engine can enforce one"""

    def then(self, role: str, content: str) -> Chat:
        return replace(self, messages=(*self.messages, {"role": role, "content": content}))

    def template_arguments(self) -> dict[str, Any]:
        return {} if self.thinking is None else {"enable_thinking": self.thinking}

    def plain_text(self) -> str:
        """The prompt for a base model, which has no chat template."""
        labels = {"system": "", "user": "Question: ", "assistant": "Answer: "}
        turns = [labels[message["role"]] + message["content"] for message in self.messages]
        return "\n\n".join([*turns, "Answer:"])

    def token_ids(self, tokenizer: Any) -> list[int]:
        """Refuses a system prompt or a thinking switch that the template would ignore."""
        if tokenizer.chat_template is None:
            ids = tokenizer.encode(self.plain_text())
        else:
            ids = tokenizer.encode(self._rendered(tokenizer), add_special_tokens=False)
            self._check_nothing_is_dropped(tokenizer)
        if self.thinking is not None:
            self._check_thinking(tokenizer, ids)
        if self.schema:  # it binds the very first token, which must then be past the reasoning
            ids += tokenizer.encode(template_of(tokenizer).before_final(tokenizer, ids), add_special_tokens=False)
        return ids

    def _rendered(self, tokenizer: Any, **more: Any) -> str:
        from jinja2 import TemplateError

        arguments = self.template_arguments() | more
        try:
            return tokenizer.apply_chat_template(
                list(self.messages), add_generation_prompt=True, tokenize=False, **arguments
            )
        except TemplateError as error:
            others = tuple(message for message in self.messages if message["role"] != "system")
            if others and others != self.messages:
                replace(self, messages=others)._rendered(tokenizer)  # if this fails too, the cause lies elsewhere
                raise LRSError(f"{NO_SYSTEM} (the template says: {error!s:.200})") from None
            raise LRSError(f"the model's chat template refuses this chat: {error!s:.200}") from None

    def _check_nothing_is_dropped(self, tokenizer: Any) -> None:
        probes = tuple({**message, "content": f"{message['role']}Probe"} for message in self.messages)
        text = replace(self, messages=probes)._rendered(tokenizer)
        dropped = {probe["role"] for probe in probes if probe["content"] not in text}
        if "user" in dropped:
            raise LRSError("the model's chat template leaves out a question that is given as plain text")
        if "system" in dropped:
            raise LRSError(NO_SYSTEM)

    def _is_switched_by(self, tokenizer: Any, name: str) -> bool:
        if tokenizer.chat_template is None:
            return False
        return self._rendered(tokenizer, **{name: True}) != self._rendered(tokenizer, **{name: False})

    def _check_thinking(self, tokenizer: Any, ids: list[int]) -> None:
        """Without a switch, the setting must be what the model does anyway."""
        if self._is_switched_by(tokenizer, "enable_thinking"):
            return
        template = template_of(tokenizer)
        is_open, is_closed = template.leaves_open(tokenizer, ids), template.has_closed(tokenizer, ids)
        is_unknown = not (is_open or is_closed) and self._is_switched_by(tokenizer, "thinking")
        if is_unknown or self.thinking != (is_open or (template.may_think and not is_closed)):
            flag, state = ("`thinking`", "on") if self.thinking else ("`thinking=False`", "off")
            raise LRSError(
                f"{flag} would be ignored: the model's chat template has no enable_thinking switch "
                f"that turns thinking {state} for this chat. Drop it"
            )


@dataclass(frozen=True)
class PromptStyle:
    system: str | None = None
    """system prompt"""
    instruction: str | None = None
    """text added after each problem, such as how to write the answer"""
    thinking: bool | None = None
    """turn a thinking model's reasoning on or off"""

    def opening(self) -> Chat:
        """The chat before the user speaks."""
        chat = Chat((), self.thinking)
        return chat.then("system", self.system) if self.system else chat

    def chat(self, problem: str, examples: tuple[tuple[str, str], ...] = ()) -> Chat:
        """The chat for `problem`, after any worked `(problem, solution)` examples."""
        suffix = f"\n\n{self.instruction}" if self.instruction else ""
        chat = self.opening()
        for example, solution in examples:
            chat = chat.then("user", example + suffix).then("assistant", solution)
        return chat.then("user", problem + suffix)
