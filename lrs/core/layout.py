"""What a bundle's config.json must hold, so that a wrong type is named at once and not met halfway through a job."""

import json
from typing import Any

from lrs.errors import LRSError

NUMBER = int | float
NOUNS: dict[Any, str] = {
    int: "a whole number",
    NUMBER: "a number",
    str: "text",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}
NOUNS |= {kind | None: f"{noun} or null" for kind, noun in NOUNS.items()}


def check_layout(value: Any, layout: Any, name: str = "") -> None:
    """A layout is a type, a list of one layout, or a dict of them, where a key that ends in ? may be absent."""
    kind = type(layout) if isinstance(layout, dict | list) else layout
    if not isinstance(value, kind) or (isinstance(value, bool) and kind not in (bool, bool | None)):
        raise LRSError(f"{name or 'it'} must be {NOUNS[kind]}; got {json.dumps(value):.40}")
    if kind is list:
        for index, item in enumerate(value):
            check_layout(item, layout[0], f"{name}[{index}]")
    for key, inner in layout.items() if isinstance(layout, dict) else ():
        field = key.removesuffix("?")
        if field in value:
            check_layout(value[field], inner, f"{name}.{field}".lstrip("."))
        elif field == key:
            raise LRSError(f"{name or 'it'} lacks {field!r}")


MODEL = {"id": str, "architecture": str, "hidden_size": int, "num_layers": int}
PROMPT = {"system": str | None, "instruction": str | None, "thinking": bool | None}
_SCORE = {"mean_weight": NUMBER, "tail_weight": NUMBER, "bias": NUMBER, "tail": int, "focus?": NUMBER}
_SETTINGS = {
    **{"mode": str, "scope?": str, "features?": str, "steps": int},
    **dict.fromkeys(("step_size", "reward_threshold", "confidence_threshold", "stop_below"), NUMBER),
}
_POLICY = {
    **{"weigher": _SCORE, "calibration": [NUMBER], "attempts?": int, "most_dropped?": int | None},
    **dict.fromkeys(("greedy_bonus?", "margin?", "stop_below?"), NUMBER),
}
_VOTE = {"accuracy": NUMBER, "tokens": NUMBER, "policy?": _POLICY}
_VOTING = {"problems": int, "majority": _VOTE, "latent": _VOTE, "confidence?": _VOTE}
BUNDLE = {
    "model": MODEL,
    "layer": int,
    "sae": {
        **{"latents": int, "unit_norm": bool, "input_scale": NUMBER, "activation": str},
        **{"top_k": int | None, "most_active?": int},
    },
    "reward": {"input_norm": bool, "layers": [{"width": int, "activation": str}]},
    "step": {"relative": bool, "gradient_floor": NUMBER, "least_gradient?": NUMBER},
    "settings": _SETTINGS,
    "score": _SCORE,
    "prompt": PROMPT,
    "training": {
        **{"recipe?": str, "grader?": str, "neuronpedia_id?": str, "seed?": int, "validation_share?": NUMBER},
        **{"layers_tried?": [int], "settings?": _SETTINGS, "traces?": dict, "score?": dict},
    },
    "validation": {
        **{"traces?": int, "median_reward?": NUMBER, "auroc?": NUMBER | None, "auroc_of_shortness?": NUMBER | None},
        "steering?": {"verdict": str, "gain": NUMBER, "problems": int, "p": NUMBER, "reason?": str},
        "scope?": {"problems_kept_out": NUMBER, "others_let_in": NUMBER},
    },
    "voting": {"score?": _VOTING, "steer?": _VOTING},
    "weights_sha256": str,
}
