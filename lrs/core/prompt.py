"""How a problem is put to a model. A bundle keeps the style that it was trained with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any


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
        if tokenizer.chat_template is None:
            return tokenizer.encode(self.plain_text())
        return tokenizer.apply_chat_template(
            list(self.messages), add_generation_prompt=True, return_dict=False, **self.template_arguments()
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
