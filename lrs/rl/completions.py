"""Prompts and completions as TRL passes them.

TRL decodes without special tokens, which are some models' reasoning marks, and a chat template may have opened the
reasoning. Only the tokenizer can show either.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lrs.core.prompt import Chat
from lrs.tasks.reasoning import opens_reasoning

type Reward = Callable[..., list[Any]]
type TemplateArguments = Mapping[str, Any] | None


def texts_of(completions: Sequence[Any], prompts: Sequence[Any] | None = None) -> list[str]:
    """TRL passes text, or messages for a chat data set. A text prompt may end with the reasoning's opening mark."""
    texts = [found if isinstance(found, str) else found[-1].get("content") or "" for found in completions]
    return [
        f"<think>{text}" if isinstance(prompt, str) and opens_reasoning(prompt) else text
        for text, prompt in zip(texts, prompts or [None] * len(texts), strict=True)
    ]


def prompt_ids(
    tokenizer: Any, prompts: Sequence[Any], arguments: TemplateArguments, columns: Mapping[str, Any]
) -> list[list[int]]:
    """The tokens that the policy saw. A row's own `chat_template_kwargs` go over the trainer's."""

    def encode(prompt: Any, own: TemplateArguments) -> list[int]:
        if isinstance(prompt, str):  # it may have been through the template already
            has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
            return tokenizer.encode(prompt, add_special_tokens=not has_start)
        if tokenizer.chat_template is None:
            return Chat(tuple(prompt)).token_ids(tokenizer)
        merged = {**(arguments or {}), **(own or {})}
        return tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=False, **merged)

    return list(map(encode, prompts, columns.get("chat_template_kwargs") or [None] * len(prompts), strict=True))


def with_reasoning_marks(reward: Reward, tokenizer: Any, chat_template_kwargs: TemplateArguments = None) -> Reward:
    """`reward`, given each completion with its marks, so that a thinking model's reasoning is never its answer."""
    special = set(tokenizer.all_special_ids)

    def decode(ids: Sequence[int]) -> str:
        kept = list(ids)
        while kept and kept[-1] in special:  # the end of the turn
            kept.pop()
        return tokenizer.decode(kept)

    def marked(
        prompts: Sequence[Any], completions: Sequence[Any], completion_ids: Sequence[list[int]], **columns: Any
    ) -> list[Any]:
        seen = [tokenizer.decode(ids) for ids in prompt_ids(tokenizer, prompts, chat_template_kwargs, columns)]
        texts = texts_of([decode(ids) for ids in completion_ids], seen)
        return reward(prompts=prompts, completions=texts, completion_ids=completion_ids, **columns)

    marked.__name__ = getattr(reward, "__name__", "reward")  # TRL logs each reward under its name
    return marked
