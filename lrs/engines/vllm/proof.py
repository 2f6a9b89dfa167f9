"""What a worker proves before it serves: that the op runs, on the right tensor of the right model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu import warmup

from lrs.core.bundle import Bundle
from lrs.core.settings import Settings
from lrs.core.site import NOT_RUN, Site
from lrs.engines.vllm.catalog import request_arguments
from lrs.errors import LRSError
from lrs_kernels.layout import KEEP

REQUEST = "_lrs_signature"
ANY_IDS = list(range(8))
"""for a bundle with no signature, whose ranks must still agree"""


def prove_op_runs(site: Site, layer: int, dummy_run: Callable[[int], Any]) -> None:
    """Score one token through the compiled and captured model."""
    site.settings[0] = site.settings.new_tensor(Settings(mode="score").row())
    site.results.fill_(NOT_RUN)
    dummy_run(1)
    site.settings.zero_()
    if site.results[0, 1] == NOT_RUN:
        raise LRSError(
            f"this model's forward pass does not call its layer {layer}, so it cannot be steered: "
            "try --model-impl transformers, or drop --latent-steering"
        )


def _read_prompt(worker: Any, ids: list[int]) -> None:
    """One request that is off, made as vLLM makes those of its own warm-up."""
    runner = worker.model_runner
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
            sampling_params=SamplingParams(max_tokens=1, temperature=0, extra_args=request_arguments(Settings("off"))),
            pooling_params=None,
            block_ids=blocks.alloc(counts),
            num_computed_tokens=0,
            lora_request=None,
        )
    ]
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = {REQUEST: len(ids)}, len(ids)
    cleanup.finished_req_ids = {REQUEST}
    with runner.eplb.suppress():
        warmup._run_step(worker.execute_model, worker.sample_tokens, step)
        warmup._run_step(worker.execute_model, None, cleanup)


def _states(worker: Any, site: Site, ids: list[int]) -> Tensor:
    """What the op sees of a prompt. A batch that is all off leaves the site's rows as they are."""
    site.kept.fill_(torch.nan)
    site.settings[: len(ids), 0], site.settings[: len(ids), 1] = KEEP, torch.arange(len(ids))
    _read_prompt(worker, ids)
    site.settings.zero_()
    return site.kept[: len(ids)].clone()


def prove_states(worker: Any, site: Site, bundle: Bundle) -> None:
    config, runner = worker.vllm_config, worker.model_runner
    ids = bundle.signature.ids.tolist() if bundle.signature else ANY_IDS
    states = _states(worker, site, ids[: max(1, min(runner.max_num_tokens, runner.max_model_len - 1))])
    if not states.isfinite().all():
        raise LRSError(f"this model's states after layer {bundle.layer} are not all finite: try another --dtype")
    # After an all-reduce the ranks hold the same numbers. A partial sum can be too small for the signature to show.
    of_ranks = get_tp_group().all_gather(states[None], dim=0)
    if ((of_ranks - states).norm(dim=-1) / states.norm(dim=-1).clamp_min(1e-12)).amax(0).median() > 1e-3:
        raise LRSError(
            f"each tensor-parallel rank holds only a part of this model's state after layer {bundle.layer}: "
            "drop --tensor-parallel-size, or try --model-impl transformers"
        )
    is_quantised = config.quant_config is not None or config.cache_config.cache_dtype.startswith(("fp8", "int", "nv"))
    bundle.check_states(config.model_config.model, states, is_quantised)
