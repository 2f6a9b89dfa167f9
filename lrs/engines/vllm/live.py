"""Loading, replacing and unloading bundles on a running server.

New weights go into a slot that no request uses, and the name moves there only once every rank holds them. A
request keeps the slots that it was admitted with, so it ends on the bundle that it began with.
"""

import asyncio
import uuid
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field
from vllm import SamplingParams

from lrs.core.bundle import Bundle
from lrs.engines.vllm import KEY, metrics
from lrs.engines.vllm.catalog import Served
from lrs.engines.vllm.plan import Plan
from lrs.engines.vllm.startup import NAME, SPARE_VARIABLE, model_of, open_bundle
from lrs.errors import LRSError

router = APIRouter()
_updating = asyncio.Lock()


class Unload(BaseModel, extra="forbid"):
    name: Annotated[str, Field(pattern=f"^{NAME}$", max_length=100)]


class Load(Unload):
    path: Annotated[str, Field(min_length=1)]


async def _on_every_rank(engine: Any, method: str, *args: Any) -> list[str | None]:
    """For each data-parallel engine, the first failure of any of its workers."""
    replies = await engine.engine_core.call_utility_all_async("collective_rpc", method, None, args, None)
    return [next(filter(None, workers), None) for workers in replies]


def _free_slots(engine: Any, layer: int) -> list[int]:
    catalog = engine.lrs_catalog
    if not (fitting := [slot for slot, first in enumerate(catalog.slots) if first.layer == layer]):
        layers = ", ".join(map(str, sorted({first.layer for first in catalog.slots})))
        raise LRSError(
            f"it steers layer {layer}, and the server was compiled for layer {layers}: "
            "restart with this bundle in --latent-steering"
        )
    plans = [state.lrs_record.plan for state in engine.output_processor.request_states.values()]
    taken = {bundle.slot for bundle in catalog.bundles} | {slot for plan in plans for slot, _ in plan.choices}
    if not (free := [slot for slot in fitting if slot not in taken]):
        raise LRSError(
            f"all {len(fitting)} slots at layer {layer} hold a bundle that is loaded or still in use: unload one, "
            f"let its requests finish, or restart with a higher {SPARE_VARIABLE}"
        )
    return free


async def _fill_a_slot(engine: Any, served: Served) -> int:
    """Slots at one layer may differ in shape, and only the workers can tell which of them fit."""
    for slot in _free_slots(engine, served.layer):
        failures = await _on_every_rank(engine, "lrs_load", slot, served.source, served.checksum)
        if not any(failures):
            return slot
    raise LRSError(next(filter(None, failures)))


async def _check_states(engine: Any, bundle: Bundle, slot: int) -> None:
    """The start-up check, as an ordinary request: only the scheduler knows which KV blocks are free."""
    if bundle.signature is None:
        return
    ids, name = bundle.signature.ids.tolist()[: engine.model_config.max_model_len - 1], uuid.uuid4().hex
    parameters = SamplingParams(max_tokens=1, temperature=0, extra_args={KEY: Plan.keeping_prompt(slot)})
    prompt = {"prompt_token_ids": ids, "cache_salt": name}  # so that no token comes from the prefix cache
    async for _ in engine.generate(prompt, parameters, f"lrs-{name}", data_parallel_rank=0):
        pass
    if failure := (await _on_every_rank(engine, "lrs_check_states", slot, len(ids)))[0]:
        raise LRSError(failure)


def _serve(engine: Any, bundles: list[Served]) -> dict[str, Any]:
    metrics.set_loaded(engine.lrs_catalog.bundles, False)
    metrics.set_loaded(bundles, True)
    engine.lrs_catalog.bundles = bundles
    return {"bundles": [{"name": bundle.name, "checksum": bundle.checksum} for bundle in bundles]}


@router.post("/v1/load_steering_bundle")
async def load_steering_bundle(body: Load, request: Request) -> dict[str, Any]:
    engine = request.app.state.engine_client
    config = engine.vllm_config
    async with _updating:
        try:
            bundle, served = await asyncio.to_thread(open_bundle, body.name, body.path, 0, config.additional_config)
            bundle.check_model(model_of(config))
            served = replace(served, slot=await _fill_a_slot(engine, served))
            await _check_states(engine, bundle, served.slot)
        except (ValueError, OSError) as error:
            raise HTTPException(400, f"{body.name!r} was not loaded: {error}") from None
        # A replacement keeps its place in the order of routing.
        by_name = {old.name: old for old in engine.lrs_catalog.bundles} | {served.name: served}
        return _serve(engine, list(by_name.values()))


@router.post("/v1/unload_steering_bundle")
async def unload_steering_bundle(body: Unload, request: Request) -> dict[str, Any]:
    engine = request.app.state.engine_client
    async with _updating:
        bundles = engine.lrs_catalog.bundles
        if body.name not in (bundle.name for bundle in bundles):
            raise HTTPException(404, f"no bundle named {body.name!r} is loaded")
        return _serve(engine, [bundle for bundle in bundles if bundle.name != body.name])
