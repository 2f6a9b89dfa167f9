"""A bundle's README: what it is for, how it was made and how well it did."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from lrs.core.bundle import Bundle


def _rows(facts: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in facts.items():
        label = prefix + name.replace("_", " ")
        if isinstance(value, Mapping):
            yield from _rows(value, f"{label}: ")
        elif value is not None:
            shown = f"{value:.4g}" if isinstance(value, float) else json.dumps(value).strip('"')
            # In a code span, a user's prompt or file name cannot become markup.
            yield f"| {label} | `" + shown.replace("`", "'").replace("|", "\\|") + "` |"


def card(bundle: Bundle, previous: str = "") -> str:
    """Sections that someone added to the `previous` card are kept."""
    shape = {"model": asdict(bundle.model), "layer": bundle.layer, "latents": bundle.network.sae.latents}
    sections = {
        "Model": shape | {"prompt": asdict(bundle.prompt)},
        "Default settings": bundle.settings.to_dict(),
        "How it was made": bundle.training,
        "Validation": bundle.validation,
        "Voting on the validation problems": {
            mode: {"problems": found["problems"]}
            | {arm: {name: found[arm][name] for name in ("accuracy", "tokens")} for arm in ("majority", "latent")}
            for mode, found in bundle.voting.items()
        },
    }
    lines = [
        "---\nlibrary_name: latent-reward-steering\n---\n",
        "# Latent reward steering bundle\n",
        "An SAE and a reward model for one layer of one model. Open it with `lrs.load`, or serve it with",
        "`vllm serve MODEL --latent-steering BUNDLE`. The validation problems also chose its settings,",
        "so their figures are optimistic.",
    ]
    for title, facts in sections.items():
        if facts:
            lines += [f"\n## {title}\n", "| | |", "|---|---|", *_rows(facts)]
    added = [part for part in previous.split("\n## ")[1:] if part.partition("\n")[0].strip() not in sections]
    return "\n".join([*lines, *(f"\n## {part.rstrip()}" for part in added)]) + "\n"
