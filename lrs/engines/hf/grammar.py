"""Structured output: llguidance masks each row's logits to its chat's JSON Schema."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrs.errors import LRSError

# Given the choice, a small model can fill its whole reply with spaces.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _matcher(vocabulary: Any, schema: str) -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_json_schema(schema, LAYOUT), log_level=0)
    if matcher.is_error():
        raise LRSError(f"this JSON Schema cannot be enforced: {matcher.get_error():.200}")
    return matcher


class Grammars:
    """Where each sequence of a batch stands in its schema."""

    def __init__(self, vocabulary: Any, schemas: Sequence[dict[str, Any] | None], samples: int) -> None:
        texts = [json.dumps(schema) if schema else None for schema in schemas]
        fresh = {text: _matcher(vocabulary, text) for text in set(texts) if text}
        self.matchers = [fresh[text].deep_copy() if text else None for text in texts for _ in range(samples)]

    def allowed(self, sequences: Tensor, logits: Tensor) -> Tensor:
        mask = np.ones(logits.shape, dtype=np.bool_)
        for row, sequence in enumerate(sequences.tolist()):
            if matcher := self.matchers[sequence]:
                bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
                mask[row] = np.unpackbits(bits, count=mask.shape[1], bitorder="little")
        return logits.where(torch.from_numpy(mask).to(logits.device), -torch.inf)

    def advance(self, sequences: Tensor, ids: Tensor) -> None:
        for sequence, token in zip(sequences.tolist(), ids.tolist(), strict=True):
            if matcher := self.matchers[sequence]:
                matcher.consume_token(token)
