"""Uses of the offline `LLM`. Each runs in a process of its own, through `harness.run_offline`."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.vllm.harness import ENGINE


def engine(model, bundle=None, **options):
    from vllm import LLM

    steering = {"additional_config": {"latent_steering": bundle}} if bundle else {}
    return LLM(model, **ENGINE | {"worker_extension_cls": "tests.vllm.probe.WorkerProbe"} | steering | options)


def greedy(tokens, keys=None):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, extra_args=keys)


def described(request):
    return [list(request.outputs[0].token_ids), getattr(request.outputs[0], "latent_steering", None)]


def refusal(call):
    try:
        call()
    except Exception as error:
        return str(error)
    return "not refused"


def generate(model, bundle, options, jobs, adapter=None):
    from vllm.lora.request import LoRARequest

    llm = engine(model, bundle, **options)
    prompts = [{"prompt_token_ids": ids} for ids, _, _ in jobs]
    lora = adapter and LoRARequest("adapter", 1, adapter)
    outputs = llm.generate(prompts, [greedy(tokens, keys) for _, tokens, keys in jobs], lora_request=lora)
    return {"outputs": [described(output) for output in outputs], "facts": bundle and llm.collective_rpc("facts")[0]}


def entry_points(model, bundle, prompt, chat, others):
    from vllm.sampling_params import BeamSearchParams

    opt_in = {"latent_steering": bundle, "latent_steering_defaults": {"mode": "off"}}
    llm = engine(model, enforce_eager=True, scheduling_policy="priority", additional_config=opt_in)
    traced = {"lrs_trace": 1, "lrs_mode": "steer"}
    return {
        "default": described(llm.generate({"prompt_token_ids": prompt}, greedy(10, {"lrs_trace": 1}))[0]),
        "gated": [
            described(output)
            for output in llm.generate(
                [{"prompt_token_ids": ids} for ids in others], greedy(4, traced | {"lrs_scope": "auto"})
            )
        ],
        "facts": llm.collective_rpc("facts")[0],
        "generate": described(llm.generate({"prompt_token_ids": prompt}, greedy(10, traced))[0]),
        "chat": described(llm.chat([{"role": "user", "content": chat}], greedy(10, traced))[0]),
        "bad_key": refusal(lambda: llm.generate("Hi", greedy(2, {"lrs_steps": 99}))),
        "beam": refusal(lambda: llm.beam_search([{"prompt": "Hi"}], BeamSearchParams(2, 2))),
        "resumed": resumed_over_unsteered_blocks(llm, prompt),
    }


def resumed_over_unsteered_blocks(llm, prompt):
    """Preempt a steered request, cache its text so far as an unsteered prompt, and let it resume."""
    core = llm.llm_engine
    core.add_request("steered", {"prompt_token_ids": prompt}, greedy(44, {"lrs_trace": 1, "lrs_mode": "steer"}))
    so_far = []
    while len(so_far) < 38:
        so_far = next((list(output.outputs[0].token_ids) for output in core.step()), so_far)
    core.reset_prefix_cache(reset_running_requests=True)
    core.add_request("plain", {"prompt_token_ids": prompt + so_far}, greedy(1, {"lrs_mode": "off"}), priority=-1)
    finished = {}
    while core.has_unfinished_requests():
        finished |= {output.request_id: output for output in core.step() if output.finished}
    return described(finished["steered"])


def refusals(model, bundle, cases):
    from dataclasses import make_dataclass

    from vllm import EngineArgs
    from vllm.v1.engine.output_processor import RequestState

    from lrs.engines.vllm.support import unsupported

    def configure(options, arguments=EngineArgs):
        steering = {"additional_config": {"latent_steering": bundle}}
        return arguments(model, **ENGINE | steering | options).create_engine_config()

    found = {"cases": [refusal(lambda options=options: configure(options)) for options in cases]}
    later = make_dataclass("Later", [("skip_layers", int, 0)], bases=(EngineArgs,))
    found["later"] = [refusal(lambda count=count: configure({"skip_layers": count}, later)) for count in (0, 2)]
    # The CPU platform turns these off, or they need a model or a binary that is not here.
    config = configure({})
    vars(config.parallel_config).update(enable_dbo=True, enable_hc_sp=True, enable_expert_parallel=True)
    vars(config.parallel_config).update(tensor_parallel_size=2, data_parallel_size=2)
    os.environ["VLLM_USE_RUST_FRONTEND"] = "1"
    vars(config.parallel_config).update(_api_process_count=2, enable_elastic_ep=True)
    drafts = SimpleNamespace(method="single_forward", custom_method=None, enable_adaptive_verification=True)
    config.speculative_config = drafts
    found["forced"] = " ".join(unsupported(config, is_live=True))
    del os.environ["VLLM_USE_RUST_FRONTEND"], RequestState._new_completion_output
    found["moved"] = [refusal(lambda extra=extra: configure(extra)) for extra in ({"additional_config": {}}, {})]
    return found


def broken_models(model, bundle):
    """One engine, whose op and weights are changed under it before it warms up again."""
    import torch

    from lrs.engines.layers import replaced

    def attempts(worker):
        site, layers = worker.lrs_rows.slots[0].site, worker.get_model().model.layers
        step, weight = site.step, layers[0].self_attn.o_proj.weight

        def half_of_the_tokens(*tensors):
            """As under sequence parallelism, which starts at some size."""
            rows = len(tensors[0])
            step(*(tensor[: rows // 2 if rows > 16 else rows] for tensor in tensors[:-2]), *tensors[-2:])

        faults = {
            "none": (site, "step", step),
            "bypassed": (layers[1], "forward", layers[1].forward.__wrapped__),
            "half of the tokens": (site, "step", half_of_the_tokens),
            "half of the state": (site, "step", lambda hidden, residual, *rest: step(hidden, None, *rest)),
        }
        found = {}
        for name, fault in faults.items():
            with replaced(*fault):
                found[name] = refusal(worker.compile_or_warm_up_model)
        for name, factor in (("other weights", 2), ("not a number", torch.nan)):
            weight.data.mul_(factor)
            found[name] = refusal(worker.compile_or_warm_up_model)
        return found

    def bypass(worker):
        layer = worker.get_model().model.layers[1]
        layer.forward = layer.forward.__wrapped__

    llm = engine(model, bundle, enforce_eager=True)
    found = llm.collective_rpc(attempts)[0]
    llm.collective_rpc(bypass)
    return found | {"bypassed while serving": refusal(lambda: llm.generate("Hi", greedy(3)))}


def command(*arguments):
    from lrs.cli.main import main

    main(arguments)


if __name__ == "__main__":
    name, arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(globals()[name](*json.loads(arguments))))
