"""`lrs check`: proof that the step is right on this device, and that a server really steers."""

import time
from contextlib import closing
from typing import Any

import torch

from lrs.core.bundle import Bundle
from lrs.core.prompt import PromptStyle
from lrs.core.reference import reference_step
from lrs.core.self_check import probes
from lrs.core.settings import MODES, Settings
from lrs.core.site import Site
from lrs.engines.protocol import Completion, Sampling

ROWS = 33
# Of the correction. In 16 bits, most of it is the rounding of the state itself.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.05}
PROBE = Settings(step_size=2, reward_threshold=1, scope="all")
QUESTIONS = [f"A shelf holds {7 + count} jars. How many jars do {3 + count} shelves hold?" for count in range(16)]


def check_step(bundle: Bundle, device: torch.device) -> dict[str, Any]:
    """The op against autograd, on random states of the size that the SAE expects."""
    network, sae = probes(bundle.network)[0], bundle.network.sae
    noise = torch.randn(ROWS, len(sae.mean), generator=torch.Generator().manual_seed(0))
    states = sae.mean + torch.nn.functional.normalize(noise) / (1 if sae.unit_norm else sae.input_scale)
    site = Site(network, device, ROWS)
    site.settings[1:] = torch.tensor(PROBE.updated({"steps": 2}).row())
    errors, passed = {}, True
    for dtype, tolerance in TOLERANCES.items():
        # Split as in vLLM, with a small first part, so that its rounding does not hide the correction.
        residual, before = states.to(dtype), (noise * 1e-3).to(dtype)
        reward, correction = reference_step(network, before.double() + residual.double(), PROBE.step_size, 2)
        hidden = before.to(device, copy=True)
        torch.ops.lrs.step(hidden, residual.to(device), site.key)
        change = hidden.cpu().double() - before.double()
        # Rounding can swap the last of a row's sparse codes for the next, which rightly changes that row.
        rows = 1 + (change - correction)[1:].norm(dim=1).argsort()[: ROWS * 3 // 4 if sae.most_active else None]
        error = float((change - correction)[rows].norm() / correction[rows].norm().clamp_min(1e-30))
        reward_error = float((site.results[:, 0].cpu() - reward)[rows].abs().max())
        errors[str(dtype).removeprefix("torch.")] = error
        passed &= error < tolerance and reward_error < tolerance and not change[0].any()
    return {"passed": passed, "device": str(device), "backend": site.backend, "relative_error": errors}


def check_server(url: str, tokens: int) -> dict[str, Any]:
    """Score mode must give stock text, and a strong step other text."""
    from lrs.engines.openai import OpenAIEngine

    chats = [PromptStyle().chat(question) for question in QUESTIONS]
    with closing(OpenAIEngine(url)) as engine:

        def alone(settings: Settings) -> list[Completion]:
            """One at a time: in 16 bits, the rest of a batch can change a greedy answer."""
            return [engine.generate([chat], Sampling(max_tokens=12), settings)[0][0] for chat in chats[:3]]

        steered = alone(PROBE)  # first, so that the others find the prompts cached alike
        off, scored = alone(Settings(mode="off")), alone(Settings(mode="score", scope="all"))
        findings = {
            "score_mode_is_stock": [c.text for c in scored] == [c.text for c in off],
            "tokens_are_scored": all(c.steering["scored_tokens"] == c.tokens - 1 for c in scored + steered),
            "steering_changes_text": [c.text for c in steered] != [c.text for c in off],
        }
        speeds = {}
        for mode in ("off", *MODES):  # the first run only fills the prefix cache
            started = time.perf_counter()
            # Step size 0 does all the work of steering, on the same text as the other modes.
            groups = engine.generate(chats, Sampling(max_tokens=tokens), Settings(mode, step_size=0, scope="all"))
            speeds[mode] = sum(group[0].tokens for group in groups) / (time.perf_counter() - started)
    return {"passed": all(findings.values()), **findings, "tokens_per_second": speeds}
