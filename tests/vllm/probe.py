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
        return {"requests": alive(Request), "replays": len(self.lrs_rows.replays)}

    def refusal_of_partial_sums(self):
        """The steered layer leaves out its last all-reduce, on a sum that is a small part of the state."""
        from tests.vllm.scenarios import refusal

        self.get_model().model.layers[1].mlp.down_proj.reduce_results = False
        return refusal(self.compile_or_warm_up_model)

    def facts(self):
        config = self.vllm_config
        return {
            "backend": self.lrs_rows.sites[0].backend,
            "compiled": config.compilation_config.mode > 0,
            "async": config.scheduler_config.async_scheduling,
            "model": type(self.get_model()).__name__,
        }


class FrontEndProbe:
    """Plain ASGI, so that disconnects reach vLLM as they would without it."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        from fastapi.responses import JSONResponse

        from lrs.engines.vllm.frontend import Record

        if scope.get("path") != "/probe":
            return await self.app(scope, receive, send)
        engine = scope["app"].state.engine_client
        (facts,), (leftovers,) = await engine.collective_rpc("facts"), await engine.collective_rpc("leftovers")
        leftovers |= {"states": alive(RequestState), "records": alive(Record)}
        await JSONResponse({"facts": facts, "leftovers": leftovers})(scope, receive, send)
