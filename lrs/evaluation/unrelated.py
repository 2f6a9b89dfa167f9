"""What steering does to requests that it was not made for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lrs.evaluation.arms import Arm, Runner


def side_effects(runner: Runner, steered: Arm, requests: Sequence[str]) -> dict[str, Any]:
    """How many greedy answers differ from base's, and which."""
    runner = replace(runner, sampling=replace(runner.sampling, temperature=0.0, samples=1))
    glance = replace(runner, sampling=replace(runner.sampling, max_tokens=1))
    admitted = [answer.steering["in_scope"] for (answer,) in glance.answer("scope", steered, requests)]
    changed = []
    # Run apart: in 16 bits, a steered answer that ends early would change its neighbours' batch, and so their text.
    for side in (True, False):
        group = [request for request, is_admitted in zip(requests, admitted, strict=True) if is_admitted == side]
        before, after = (runner.answer("unrelated", arm, group) for arm in (Arm(steered.prompt), steered))
        changed += [
            {"request": request, "base": base.text, "steered": answer.text}
            for request, (base,), (answer,) in zip(group, before, after, strict=True)
            if base.text != answer.text
        ]
    counts = {"n": len(requests), "in_scope": sum(admitted), "changed": len(changed)}
    return counts | {"changed_share": len(changed) / len(requests), "changes": changed}
