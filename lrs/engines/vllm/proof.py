"""What a worker proves before it serves: that the op runs, on the right tensor of the right model."""

from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from lrs.core.bundle import Bundle
from lrs.core.settings import Settings
from lrs.core.site import NOT_RUN
from lrs.engines.layers import wrapped
from lrs.engines.vllm.plan import Plan
from lrs.engines.vllm.slots import Slot
from lrs.engines.vllm.taps import rank_difference
from lrs.errors import LRSError

REQUEST = "_lrs_signature"
ANY_IDS = list(range(8))
"""for a bundle with no signature, whose ranks must still agree"""


def _read_prompt(worker: Any, ids: list[int], plan: Plan) -> int:
    """One request, made as vLLM makes those of its own warm-up. Returns how many of the ids fitted."""
    from vllm.v1.worker.gpu import warmup  # not before `hooks.require` has found it

    runner, parameters = worker.model_runner, SamplingParams(max_tokens=1, temperature=0)
    ids = ids[: max(1, min(runner.max_num_tokens - warmup._num_draft_slots(runner), runner.max_model_len - 1))]
    plan.attach(parameters)
    count, blocks = warmup._warmup_block_counter(runner), warmup._WarmupBlockIds(runner)
    counts = [count(len(ids), group) for group in runner.kv_cache_config.kv_cache_groups]
    blocks.ensure(1, counts)
    step, cleanup = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [
        NewRequestData(
            req_id=REQUEST,
            prompt_token_ids=ids,
            prefill_token_ids=ids,
            mm_features=[],
            sampling_params=parameters,
            pooling_params=None,
            block_ids=blocks.alloc(counts),
            num_computed_tokens=0,
            lora_request=None,
        )
    ]
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = {REQUEST: len(ids)}, len(ids)
    step.num_spec_tokens_to_schedule = worker.vllm_config.num_scheduled_spec_tokens
    cleanup.finished_req_ids = {REQUEST}
    with runner.eplb.suppress():
        warmup._run_step(worker.execute_model, worker.sample_tokens, step)
        warmup._run_step(worker.execute_model, None, cleanup)
    return len(ids)


@torch.inference_mode()
def find_partial_sums(worker: Any) -> None:
    """On a real prompt: a dummy one can be all zeros."""
    for tap in worker.lrs_taps:
        tap.is_partial = None
    _read_prompt(worker, ANY_IDS, Plan())


def _sees_every_token(runner: Any, slot: Slot, tokens: int) -> bool:
    """Score the last token of a dummy batch, through the compiled and captured model."""
    site, sizes = slot.site, []

    def execute(original: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        sizes.append(step.total_num_scheduled_tokens)  # less than `tokens` where drafts need room
        site.settings[sizes[0] - 1] = site.settings.new_tensor(Settings(mode="score").row())
        return original(step, *args, **kwargs)

    site.results.fill_(NOT_RUN)
    with wrapped(runner, "execute_model", execute):
        runner._dummy_run(tokens, skip_eplb=True)
    site.settings.zero_()
    return bool(site.results[sizes[0] - 1, 1] != NOT_RUN)


def _prove_op_runs(runner: Any, slot: Slot) -> None:
    if not _sees_every_token(runner, slot, 1):
        raise LRSError(
            f"this model's forward pass does not call its layer {slot.bundle.layer}, so it cannot be steered: "
            "try --model-impl transformers, or drop --latent-steering"
        )
    if not _sees_every_token(runner, slot, runner.max_num_tokens):
        raise LRSError(
            f"this model's layer {slot.bundle.layer} sees only a part of a large batch's tokens: "
            "set VLLM_RESIDUAL_SP_MIN_TOKENS=0, or drop --tensor-parallel-size"
        )


def _reference_ids(bundle: Bundle) -> list[int]:
    return bundle.signature.ids.tolist() if bundle.signature else ANY_IDS


def check_states(config: Any, slot: Slot, tokens: int) -> None:
    """After a request with `Plan.keeping_prompt` has read that many of the bundle's reference ids."""
    states = slot.site.kept[:tokens]
    if not states.isfinite().all():
        raise LRSError(f"this model's states after layer {slot.bundle.layer} are not all finite: try another --dtype")
    is_quantised = config.quant_config is not None or config.cache_config.cache_dtype.startswith(("fp8", "int", "nv"))
    slot.bundle.check_states(config.model_config.model, states, is_quantised)


@torch.inference_mode()
def prove(worker: Any) -> None:
    slots = worker.lrs_rows.slots
    # All reading comes first: a pipeline stage that raised would leave the others waiting.
    counts = [
        _read_prompt(worker, _reference_ids(bundle), Plan.keeping_prompt(index))
        for index, bundle in enumerate(worker.lrs_bundles)
    ]
    for slot, count in zip(slots, counts, strict=False):
        if slot is None:
            continue
        _prove_op_runs(worker.model_runner, slot)
        # A difference can be too small for the reference states to show.
        if rank_difference(slot.site.kept[:count]) > 1e-3:
            raise LRSError(
                f"each tensor-parallel rank holds only a part of this model's state after layer {slot.bundle.layer}: "
                "drop --tensor-parallel-size, or try --model-impl transformers"
            )
        check_states(worker.vllm_config, slot, count)
