"""Asking for a JSON object with named fields, and reading it strictly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lrs.core.prompt import Chat
from lrs.engines.protocol import Completion
from lrs.engines.respondent import Ask, Dialogue
from lrs.tasks.answers import json_object


class Field(NamedTuple):
    meaning: str
    schema: dict[str, Any]
    read: Callable[[Any], Any]
    """gives None for a value that does not fit"""


type Form = Mapping[str, Field]


def free_text(meaning: str, letters: int | None = 160) -> Field:
    schema = {"type": "string"} | ({"maxLength": letters} if letters else {})
    return Field(meaning, schema, lambda value: str(value).strip() if isinstance(value, str | int | float) else None)


def probability(meaning: str) -> Field:
    schema = {"type": "number", "minimum": 0, "maximum": 1}
    return Field(meaning, schema, lambda p: float(p) if type(p) in (int, float) and 0 <= p <= 1 else None)


def one_of(options: Sequence[str]) -> Field:
    def read(value: Any) -> str | None:
        return word if (word := str(value).strip("(). ").upper().replace(" ", "_")) in options else None

    return Field(" or ".join(options), {"type": "string", "enum": list(options)}, read)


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


def fill(before: Chat, request: str, form: Form, temperature: float = 0.0) -> Dialogue[Reply]:
    """One turn of a dialogue: use it with `yield from`."""
    keys = ", ".join(f'"{name}" ({field.meaning})' for name, field in form.items())
    chat = before.then("user", f"{request}\n\nReply with one JSON object. Its keys: {keys}.")
    properties = {name: field.schema for name, field in form.items()}
    schema = {"type": "object", "properties": properties, "required": list(form), "additionalProperties": False}
    (completion,) = yield Ask(replace(chat, schema=schema), temperature)
    return Reply(read(form, completion.text), completion, chat.then("assistant", completion.text))
