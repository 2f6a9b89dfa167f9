"""What a `lrs.steer` block must leave alone: other threads, copies of the model, and later calls."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import CompileConfig, DynamicCache, GenerationMixin

import lrs
from lrs.engines.hf.steer import PRIVATE_METHODS
from lrs.engines.layers import wrapped
from tests import tiny

IDS = torch.tensor([tiny.prompt(7)])
pytestmark = pytest.mark.filterwarnings("ignore:this call of generate")


@pytest.fixture
def world():
    model = tiny.model()
    bundle = tiny.bundle(model)

    def answer(ids=IDS, of=model, **options):
        return of.generate(ids, max_new_tokens=8, eos_token_id=None, **options)[0].tolist()

    with lrs.steer(model, bundle):
        steered = answer()
    assert steered != answer()
    return SimpleNamespace(model=model, bundle=bundle, answer=answer, stock=answer(), steered=steered)


class Pause:
    """A logits processor that holds its call at the third token."""

    def __init__(self):
        self.reached, self.resume = threading.Event(), threading.Event()

    def __call__(self, ids, scores):
        if ids.shape[1] == IDS.shape[1] + 2:
            self.reached.set()
            assert self.resume.wait(60)
        return scores


def in_new_thread(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def outside():
    """Runs a job in a thread that no block has a part in."""
    with ThreadPoolExecutor(1) as pool:
        submit = pool.submit  # looked up now, so it is the standard library's own
        submit(int).result()
        yield submit


def test_an_outsider_gets_stock_text_in_the_midst_of_a_steered_call(world, outside):
    found = []

    def meanwhile(ids, scores):
        if ids.shape[1] == IDS.shape[1] + 2:
            jobs = world.answer, lambda: in_new_thread(world.answer), lambda: world.model(IDS).logits
            found.extend(outside(job).result(60) for job in jobs)
        return scores

    with lrs.steer(world.model, world.bundle) as run, pytest.warns(lrs.LRSWarning, match="not steered"):
        assert world.answer(logits_processor=[meanwhile]) == world.steered
    assert found[:2] == [world.stock] * 2 and torch.equal(found[2], world.model(IDS).logits)
    assert [len(trace.reward) for trace in run.traces] == [7]


def test_a_call_in_progress_survives_a_block_and_a_pass_for_states(world, outside):
    pause = Pause()
    call = outside(world.answer, logits_processor=[pause])
    assert pause.reached.wait(60)

    def finish_it(*_):
        pause.resume.set()
        call.result(60)

    with lrs.steer(world.model, world.bundle) as run:
        assert world.answer(logits_processor=[lambda _, scores: finish_it() or scores]) == world.steered
    assert call.result() == world.stock and len(run.traces) == 1

    def in_the_pass(*_):
        hook.remove()
        assert outside(world.answer).result(60) == world.stock

    hook = world.model.model.layers[0].register_forward_pre_hook(in_the_pass)
    lrs.score(world.model, world.bundle, IDS, 1)


def test_an_outsider_does_not_run_the_blocks_compiled_graph(world, outside):
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    with lrs.steer(world.model, world.bundle):
        assert world.answer(**options) == world.steered
        assert outside(world.answer, **options).result(120) == world.stock


def test_threads_jobs_and_tasks_that_the_block_starts_are_steered(world):
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as pool:
        outsiders_submit = pool.submit
        with lrs.steer(world.model, world.bundle) as run:
            assert in_new_thread(lambda: in_new_thread(world.answer)) == world.steered
            assert pool.submit(world.answer).result() == world.steered
            assert outsiders_submit(world.answer).result() == world.stock  # on the worker that the block started
            assert asyncio.run(asyncio.to_thread(world.answer)) == world.steered
    assert len(run.traces) == 3 and threading.Thread.start is start


def test_another_task_of_the_same_thread_is_outside(world):
    async def answer():
        return world.answer()

    async def both():
        other = asyncio.create_task(answer())
        with lrs.steer(world.model, world.bundle):
            return await other, await asyncio.create_task(answer())

    assert asyncio.run(both()) == (world.stock, world.steered)


def test_wrappers_come_off_in_any_order():
    owner = SimpleNamespace(text=str)
    first, second = (wrapped(owner, "text", lambda method, tag=tag: method() + tag) for tag in "ab")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert owner.text() == "b"
    second.__exit__(None, None, None)
    assert owner.text is str


def test_a_copy_made_in_the_block_is_a_stock_model_of_its_own(world):
    with lrs.steer(world.model, world.bundle) as run:
        twin = copy.deepcopy(world.model)
        assert world.answer(of=twin) == world.stock and not run.traces
    world.model.model.layers[1].mlp.down_proj.weight.zero_()
    with lrs.steer(twin, world.bundle):
        assert world.answer(of=twin) == world.steered


def test_a_cache_of_steered_tokens_is_refused_until_they_are_cropped(world):
    with lrs.steer(world.model, world.bundle):
        first = world.model.generate(IDS, max_new_tokens=8, return_dict_in_generate=True)
        cache = next(value for value in first.values() if isinstance(value, DynamicCache))
        follow_up = torch.cat([first.sequences, IDS], dim=1)
        with pytest.raises(lrs.LRSError, match="first 7 tokens"):
            world.answer(follow_up, past_key_values=cache)
    with pytest.raises(lrs.LRSError, match="first 7 tokens"):
        world.answer(follow_up, past_key_values=copy.deepcopy(cache))
    cache.crop(-7)
    assert world.answer(follow_up, past_key_values=cache) == world.answer(follow_up)


@pytest.mark.parametrize("mode", ["score", "steer"])
def test_a_cache_that_was_passed_in_is_refused_only_if_it_was_steered(world, mode):
    cache = DynamicCache()
    with lrs.steer(world.model, world.bundle, mode=mode):
        follow_up = torch.tensor([[*world.answer(past_key_values=cache), 9]])
    if mode == "score":
        assert world.answer(follow_up, past_key_values=cache) == world.answer(follow_up)
    else:
        with pytest.raises(lrs.LRSError, match="cold run"):
            world.answer(follow_up, past_key_values=cache)


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_a_private_method_that_is_gone_or_unused_is_refused_by_name(world, name, monkeypatch):
    with lrs.steer(world.model, world.bundle), pytest.raises(lrs.LRSError, match=name):
        del vars(world.model)[name]  # so generate() no longer goes through it
        world.answer()
    monkeypatch.delattr(GenerationMixin, name)
    with pytest.raises(lrs.LRSError, match=name), lrs.steer(world.model, world.bundle):
        pass
    assert "forward" not in vars(world.model.model.layers[1])
