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
