"""Asking for a JSON object with named fields, and reading it strictly."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lrs.core.prompt import Chat
from lrs.engines.protocol import Completion
from lrs.engines.respondent import Ask
from lrs.tasks.answers import json_object


class Text(NamedTuple):
    meaning: str
    letters: int | None = 160

    def schema(self) -> dict[str, Any]:
        return {"type": "string"} | ({"maxLength": self.letters} if self.letters else {})

    def read(self, value: Any) -> str | None:
        return str(value).strip() if isinstance(value, str | int | float) else None


class Probability(NamedTuple):
    meaning: str

    def schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": 0, "maximum": 1}

    def read(self, value: Any) -> float | None:
        return float(value) if type(value) in (int, float) and 0 <= value <= 1 else None


class OneOf(NamedTuple):
    options: Sequence[str]

    @property
    def meaning(self) -> str:
        return " or ".join(self.options)

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": list(self.options)}

    def read(self, value: Any) -> str | None:
        word = str(value).strip("(). ").upper().replace(" ", "_")
        return word if word in self.options else None


Form = Mapping[str, Text | Probability | OneOf]


class Reply(NamedTuple):
    fields: dict[str, Any] | None
    """None unless every field could be read"""
    completion: Completion
    chat: Chat
    """the dialogue so far, this reply included"""


def read(form: Form, text: str) -> dict[str, Any] | None:
    found = json_object(text) or {}
    fields = {name: field.read(found.get(name)) for name, field in form.items()}
    return None if None in fields.values() else fields


def fill(before: Chat, request: str, form: Form, temperature: float = 0.0) -> Generator[Ask, list[Completion], Reply]:
    """One turn of a dialogue: use it with `yield from`."""
    keys = ", ".join(f'"{name}" ({field.meaning})' for name, field in form.items())
    chat = before.then("user", f"{request}\n\nReply with one JSON object. Its keys: {keys}.")
    properties = {name: field.schema() for name, field in form.items()}
    schema = {"type": "object", "properties": properties, "required": list(form), "additionalProperties": False}
    (completion,) = yield Ask(replace(chat, schema=schema), temperature)
    return Reply(read(form, completion.text), completion, chat.then("assistant", completion.text))
