"""Made-up problems and small settings, for trying a training script on a CPU."""

from lrs.engines.hf.cpu import has_fast_bf16
from lrs.tasks.problems import Problem

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "max_steps": 2,
    "per_device_train_batch_size": 8,
    "max_completion_length": 24,
    "mask_truncated_completions": False,  # nearly all are cut off at this length
    "learning_rate": 1e-5,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": has_fast_bf16(),
}


def problems() -> list[Problem]:
    """So easy that a small model is sometimes right: equal rewards would teach nothing."""
    return [
        Problem(
            f"What is {n} + 1?",
            str(n + 1),
            f"Start with {n} + 0 = {n}.\nAdding one gives {n} + 1 = {n + 1}.\nCheck that {n + 1} - 1 = {n}.",
        )
        for n in range(1, 7)
    ]
