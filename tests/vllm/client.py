"""Talking to a test server, and the checks that every kind of server must pass."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests import tiny
from tests.vllm.conftest import assert_matches
from tests.vllm.harness import BLOCK, CHUNK, serve

API_KEY = "none"
"""what our own commands send by default"""
PROBES = ["--worker-extension-cls", "tests.vllm.probe.WorkerProbe", "--middleware", "tests.vllm.probe.FrontEndProbe"]


class Server:
    def __init__(self, url, is_compiled=True):
        self.url, self.is_compiled = url, is_compiled
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)

    def complete(self, ids, tokens, keys=None, **options):
        extra = {"ignore_eos": True, "return_token_ids": True, "vllm_xargs": {"lrs_trace": 1, **(keys or {})}}
        options = {"temperature": 0, "extra_body": extra} | options
        return self.client.completions.create(model="tiny", prompt=ids, max_tokens=tokens, **options)

    def together(self, jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job: self.complete(*job).choices[0], jobs))

    def send(self, path, body, timeout=300):
        headers = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
        return httpx.post(self.url + path, content=json.dumps(body), headers=headers, timeout=timeout)  # NaN too

    def post(self, path, timeout=120, /, **body):
        return self.send(path, {"model": "tiny", "temperature": 0} | body, timeout)

    def update(self, action, **body):
        return self.send(f"/v1/{action}_steering_bundle", body)

    def load(self, name, path):
        reply = self.update("load", name=name, path=str(path))
        assert reply.is_success, reply.text

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics", timeout=60).text
        return sum(float(value) for value in re.findall(rf"^{name}\{{.*\}} (\S+)$", text, re.MULTILINE))

    def loaded(self):
        text = httpx.get(f"{self.url}/metrics").text
        return dict(re.findall(r'^lrs_bundle_loaded\{bundle="(.*)",checksum="(.*)"\} 1', text, re.MULTILINE))

    def probe(self, method=""):
        return httpx.get(f"{self.url}/probe/{method}", timeout=60).json()


@contextmanager
def steering_server(world, folder, bundles, *flags, compiled=True, **env):
    """A compiled one also has async scheduling and padded batches, as on a GPU, and allows live updates."""
    named = ",".join(f"{name}={path}" for name, path in bundles.items())
    flags = [
        "--latent-steering",
        named,
        "--api-key",
        API_KEY,
        *PROBES,
        *flags,
        *([] if compiled else ["--enforce-eager"]),
    ]
    live = {"LRS_ALLOW_RUNTIME_UPDATING": "1" if compiled else ""}
    with serve(world.path, folder, *flags, like_gpu=compiled, **live | env) as url:
        server = Server(url, compiled)
        for facts in server.probe()["facts"]:
            assert facts["compiled"] == facts["async"] == compiled and (facts["warmed_up"] or not compiled)
        yield server


def assert_choice(choice, expected):
    assert_matches(choice.token_ids, choice.latent_steering, expected)


def assert_nothing_is_left(server):
    for _ in range(50):
        if not any((leftovers := server.probe()["leftovers"]).values()):
            break
        time.sleep(0.2)
    assert leftovers == {"requests": 0, "scripts": 0, "states": 0, "records": 0}


def assert_routes(server, world, tokens):
    """Two prompts for each of: one gate admits it, the other, both, neither. All need a second block, which is more
    than the cache holds.
    """
    prompts = {(): [], ("early",): [], ("late",): [], ("early", "late"): []}
    for ids in (tiny.prompt(BLOCK - 1 - seed % 4, seed) for seed in range(200)):
        prompts[world.admitting(ids)].append(ids)
        if min(map(len, prompts.values())) == 2:
            break
    cases = [(ids, next(iter(names), None)) for names, found in prompts.items() for ids in found[:2]]
    counted = ("vllm:num_preemptions_total", "lrs_out_of_scope_total")
    before = [server.metric(name) for name in counted]

    choices = server.together([(ids, tokens) for ids, _ in cases])

    assert len(cases) == 8
    for (ids, name), choice in zip(cases, choices, strict=True):
        assert_choice(choice, world.solo(ids, tokens, lrs_bundle=name or "early"))
        result = choice.latent_steering
        assert (result["bundle"], result["checksum"]) == (name, world.checksums.get(name))
    preemptions, left_alone = (server.metric(name) - old for name, old in zip(counted, before, strict=True))
    assert left_alone == 2
    return preemptions


def routed_server(world, folder, *flags, **env):
    return steering_server(world, folder, {name: world.folder / name for name in ("early", "late")}, *flags, **env)


def assert_equals_transformers(server, world, routed_tokens=24):
    """On a `routed_server`: routing, a live load, and each kind of setting, all under preemption."""
    # Requests that arrive too far apart are not preempted.
    assert any(assert_routes(server, world, routed_tokens) for _ in range(4))
    server.load("a", world.folder / "a")
    by_reward, by_confidence = {"lrs_confidence_threshold": 0}, {"lrs_reward_threshold": 0}
    kinds = [{}, by_reward, by_confidence, {"lrs_mode": "score"}, {"lrs_mode": "off"}]
    kinds = [keys | {"lrs_bundle": "a"} for keys in kinds] + [{"lrs_bundle": "late", "lrs_scope": "all"}]
    lengths = (20, 27, 29, 1, 22, CHUNK + 1, BLOCK - 1, 26)
    jobs = [(tiny.prompt(length, 70 + index), 40, kinds[index % len(kinds)]) for index, length in enumerate(lengths)]
    before = server.metric("vllm:num_preemptions_total")
    choices = server.together(jobs)
    assert server.metric("vllm:num_preemptions_total") > before
    for (ids, tokens, keys), choice in zip(jobs, choices, strict=True):
        assert_choice(choice, world.solo(ids, tokens, **keys))

    # No request of this batch needs its confidence.
    ids, tokens, keys = jobs[1]
    plain, (expected, trace) = (
        server.complete(ids, tokens, keys | {"lrs_trace": 0}).choices[0],
        world.solo(ids, tokens, **keys),
    )
    named = {"bundle": "a", "checksum": world.checksums["a"]}
    assert (plain.token_ids, plain.latent_steering) == (expected, pytest.approx(named | trace.summary(), abs=2e-3))

    # All of this prompt but its last token is cached, and vLLM may pad that token with drafts.
    for ids in (tiny.prompt(BLOCK + 1, seed) for seed in range(3) for _ in range(2)):
        name = next(iter(world.admitting(ids)), "early")
        assert_choice(server.complete(ids, 4).choices[0], world.solo(ids, 4, lrs_bundle=name))
    assert not any(facts["compiled_since_start"] for facts in server.probe()["facts"])
    assert_nothing_is_left(server)
