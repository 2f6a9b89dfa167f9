"""Test-only windows into a running server's state."""

import gc

from vllm.v1.engine.output_processor import RequestState
from vllm.v1.request import Request


def alive(kind):
    gc.unfreeze()
    gc.collect()
    return sum(type(item) is kind for item in gc.get_objects())


class WorkerProbe:
    """With one worker, it shares its process with the scheduler."""

    def leftovers(self):
        return {"requests": alive(Request), "scripts": len(self.lrs_rows.scripts)}

    def lose_next_load(self):
        """The last rank, as if on another machine, cannot find the next bundle."""
        if self.rank == self.vllm_config.parallel_config.world_size - 1:
            self.lrs_load = lambda index, source, expected: type(self).lrs_load(self, index, source + "-lost", expected)

    def find_loads_again(self):
        vars(self).pop("lrs_load", None)

    def facts(self):
        from torch._dynamo.utils import counters
        from vllm.compilation.counter import compilation_counter

        config = self.vllm_config
        compiled = counters["stats"]["unique_graphs"], compilation_counter.num_backend_compilations
        return {
            "backends": sorted({slot.site.backend for slot in self.lrs_rows.slots if slot}),
            "layers": sorted({slot.bundle.layer for slot in self.lrs_rows.slots if slot}),
            "partial": [tap.is_partial for tap in self.lrs_taps],
            "compiled": config.compilation_config.mode > 0,
            "compiled_since_start": vars(self).setdefault("first_compiled", compiled) != compiled,
            "warmed_up": config.kernel_config.enable_jit_warmup,
            "async": config.scheduler_config.async_scheduling,
            "model": type(self.get_model()).__name__,
        }


class FrontEndProbe:
    """Plain ASGI, so that disconnects reach vLLM as they would without it."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        from fastapi.responses import JSONResponse

        from lrs.engines.vllm.records import Record

        if not scope.get("path", "").startswith("/probe"):
            return await self.app(scope, receive, send)
        engine = scope["app"].state.engine_client
        if method := scope["path"].removeprefix("/probe").strip("/"):
            return await JSONResponse(await engine.collective_rpc(method))(scope, receive, send)
        facts, (leftovers, *_) = await engine.collective_rpc("facts"), await engine.collective_rpc("leftovers")
        leftovers |= {"states": alive(RequestState), "records": alive(Record)}
        await JSONResponse({"facts": facts, "leftovers": leftovers})(scope, receive, send)
