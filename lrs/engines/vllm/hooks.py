"""Every vLLM method that the plugin wraps, overrides or borrows, with the leading parameters that it relies on.

To move to another vLLM, start from the failures of `tests/vllm/test_contract.py`.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from lrs.errors import LRSError

TESTED_VERSIONS = "0.36"
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_OPENAI = "vllm.entrypoints.openai"
_OUTPUTS = "vllm.v1.engine.output_processor"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_STAGES = "vllm.v1.worker.gpu.pp_utils:PPHandler"
_WARM_UP = "vllm.v1.worker.gpu.warmup"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# Grouped by the module of this package that uses them.
HOOKS: dict[str, dict[str, str]] = {
    "plugin": {
        f"{_ARGUMENTS}.add_cli_args": "parser",
        f"{_ARGUMENTS}.from_cli_args": "args",
        f"{_ARGUMENTS}.create_engine_config": "self",
    },
    "rust": {"vllm.entrypoints.launchers.frontend_selection:outside_rollout_scope": "args"},
    "frontend": {
        "vllm.v1.engine.llm_engine:LLMEngine.__init__": "self vllm_config",
        "vllm.v1.engine.async_llm:AsyncLLM.__init__": "self vllm_config",
        "vllm.v1.engine.async_llm:AsyncLLM.generate": "self prompt sampling_params request_id",
        "vllm.v1.engine.async_llm:AsyncLLM._add_streaming_input_request": "self",
        "vllm.v1.engine.input_processor:InputProcessor._validate_params": "self params",
        f"{_OUTPUTS}:OutputProcessor.add_request": "self request",
        f"{_OUTPUTS}:OutputProcessor.process_outputs": "self engine_core_outputs",
        f"{_OUTPUTS}:RequestState._new_completion_output": "self",
        "vllm.outputs:RequestOutput.add": "self next_output",
        "vllm.entrypoints.generate.beam_search.offline:BeamSearchOfflineMixin.beam_search": "self",
    },
    "server": {
        "vllm.entrypoints.launchers.app:init_entrypoints_middleware": "args app",
        "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async": "self method",
        f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest.to_sampling_params": "self",
        f"{_OPENAI}.completion.protocol:CompletionRequest.to_sampling_params": "self",
        f"{_OPENAI}.responses.protocol:ResponsesRequest.to_sampling_params": "self",
        f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest.to_beam_search_params": "self",
        f"{_OPENAI}.completion.protocol:CompletionRequest.to_beam_search_params": "self",
    },
    "scheduler": {
        "vllm.v1.engine.core:EngineCore.preprocess_add_request": "self request",
        "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys": "request start_token_idx end_token_idx",
        f"{_SCHEDULER}.add_request": "self request",
        f"{_SCHEDULER}.schedule": "self",
        f"{_SCHEDULER}.update_from_output": "self scheduler_output model_runner_output",
    },
    "worker": {
        f"{_WORKER}.load_model": "self",
        f"{_WORKER}.compile_or_warm_up_model": "self",
        f"{_WORKER}.sample_tokens": "self",
        f"{_RUNNER}.prepare_inputs": "self scheduler_output",
        f"{_RUNNER}._dummy_run": "self num_tokens",
        f"{_RUNNER}.execute_model": "self scheduler_output",
        f"{_RUNNER}.sample": "self hidden_states input_batch",
        f"{_STAGES}.allocate_intermediate_tensors": "self",
        f"{_STAGES}.send_positions": "self output_intermediate_tensors",
        f"{_WARM_UP}:_num_draft_slots": "model_runner",
        f"{_WARM_UP}:_run_step": "worker_execute_model worker_sample_tokens scheduler_output",
        f"{_WARM_UP}:_warmup_block_counter": "model_runner",
        f"{_WARM_UP}:_WarmupBlockIds.ensure": "self num_reqs block_counts",
        f"{_WARM_UP}:_WarmupBlockIds.alloc": "self block_counts",
        "vllm.v1.worker.gpu.model_states.interface:ModelState.compute_sample_logits": "self hidden_states",
    },
}


def moved(*groups: str) -> list[str]:
    """The hook points of these groups that the installed vLLM lacks or has changed."""
    return [target for group in groups for target, wanted in HOOKS[group].items() if not _matches(target, wanted)]


def _matches(target: str, wanted: str) -> bool:
    try:
        parameters = list(inspect.signature(pkgutil.resolve_name(target)).parameters)
    except (ImportError, AttributeError):
        return False
    return parameters[: len(wanted.split())] == wanted.split()


def require(*groups: str) -> None:
    if missing := moved(*groups):
        raise LRSError(
            f"latent steering cannot run on vLLM {version('vllm')}, where {', '.join(missing)} moved or changed. "
            f"Install vLLM {TESTED_VERSIONS}, or drop --latent-steering"
        )


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` by `wrapper(original, ...)`. A class's static or class method stays one."""
    declared = inspect.getattr_static(owner, name)
    is_bound_to_class = isinstance(declared, staticmethod | classmethod)
    original = declared.__func__ if is_bound_to_class else getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(declared)(wrapped) if is_bound_to_class else wrapped)


def patch(group: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Wrap, for this whole process, each hook point of `group` whose name ends in `method`."""
    for target in HOOKS[group]:
        if target.endswith(method):
            module, _, path = target.partition(":")
            owner, _, name = path.rpartition(".")
            wrap(pkgutil.resolve_name(f"{module}:{owner}"), name, wrapper)


def extended_name(module: str, base: str | type) -> str:
    """A name that vLLM can import, in any process, for `module`'s subclass of `base`."""
    qualified = base if isinstance(base, str) else f"{base.__module__}.{base.__qualname__}"
    return f"{module}.Steering__{qualified.replace('.', '__')}"


@functools.cache
def extended_class(name: str, mixin: type) -> type:
    """The class that `extended_name` named."""
    if not name.startswith("Steering__"):
        raise AttributeError(name)
    base = pkgutil.resolve_name(name.removeprefix("Steering__").replace("__", "."))
    return type(name, (mixin, base), {"__module__": mixin.__module__})
