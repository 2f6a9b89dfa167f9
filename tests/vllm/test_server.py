"""`vllm serve --latent-steering` through real HTTP clients: eager, and compiled with async scheduling and padding."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import httpx
import openai
import pytest
import torch

import lrs
from lrs.cli.main import main
from lrs.core.prompt import PromptStyle
from lrs.core.trace import Scorer
from lrs.voting.tally import Policy
from tests import tiny
from tests.vllm.conftest import assert_matches, assert_same_traces
from tests.vllm.harness import BLOCK, CHUNK, serve

HELLO = [{"role": "user", "content": "Hello there"}]
HELLO_IDS = PromptStyle().chat("Hello there").token_ids(tiny.tokenizer())
MIXED = [
    {},
    {"lrs_mode": "off"},
    {"lrs_mode": "score"},
    {"lrs_bundle": "b", "lrs_scope": "auto"},
    {"lrs_step_size": 1.1, "lrs_steps": 1},
    {"lrs_reward_threshold": 0, "lrs_confidence_threshold": 0.15},
    {"lrs_bundle": "b", "lrs_reward_threshold": 1, "lrs_steps": 3},
]
GATED = {"lrs_bundle": "b", "lrs_scope": "auto", "lrs_reward_threshold": 1}
BAD = [
    {"lrs_scope": "some"},
    {"lrs_scope": "auto", "lrs_mode": "steer"},
    {"lrs_nope": 1},
    {"LRS_MODE": "off"},
    {"lrs_mode": "fast"},
    {"lrs_step_size": "big"},
    {"lrs_step_size": [1]},
    {"lrs_step_size": -1},
    {"lrs_steps": 10**30},
    {"lrs_steps": 1.5},
    {"lrs_bundle": "/etc/hostname"},
    {"lrs_trace": 7},
    {"lrs_stop_below": 0.5, "lrs_mode": "off"},
]
APIS = {
    "/v1/completions": {"prompt": HELLO_IDS, "max_tokens": 12},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 12},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 12},
    "/v1/messages": {"messages": HELLO, "max_tokens": 12},
}


class Server:
    def __init__(self, url, is_compiled):
        self.url, self.is_compiled = url, is_compiled
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def complete(self, ids, tokens, keys=None, **options):
        extra = {"ignore_eos": True, "return_token_ids": True, "vllm_xargs": {"lrs_trace": 1, **(keys or {})}}
        options = {"temperature": 0, "extra_body": extra} | options
        return self.client.completions.create(model="tiny", prompt=ids, max_tokens=tokens, **options)

    def post(self, path, **body):
        content = json.dumps({"model": "tiny", "temperature": 0} | body)  # lets NaN through
        return httpx.post(self.url + path, content=content, headers={"content-type": "application/json"}, timeout=120)

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics").text
        return sum(float(value) for value in re.findall(rf"^{name}\{{.*\}} (\S+)$", text, re.MULTILINE))

    def probe(self):
        return httpx.get(f"{self.url}/probe", timeout=60).json()


@pytest.fixture(scope="module", params=["eager", "compiled"])
def server(request, world):
    is_compiled = request.param == "compiled"
    flags = [
        *("--latent-steering", f"a={world.folder / 'a'},b={world.folder / 'b'}"),
        *("--worker-extension-cls", "tests.vllm.probe.WorkerProbe", "--middleware", "tests.vllm.probe.FrontEndProbe"),
        "--enable-prompt-tokens-details",
        *([] if is_compiled else ["--enforce-eager"]),
    ]
    with serve(world.path, world.folder, *flags, like_gpu=is_compiled) as url:
        yield Server(url, is_compiled)


def assert_choice(choice, expected):
    assert_matches(choice.token_ids, choice.latent_steering, expected)


def run_together(server, world, jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = list(pool.map(lambda job: server.complete(*job), jobs))
    for (ids, tokens, keys), reply in zip(jobs, replies, strict=True):
        assert_choice(reply.choices[0], world.solo(ids, tokens, **keys))


def assert_nothing_is_left(server):
    for _ in range(50):
        if not any((leftovers := server.probe()["leftovers"]).values()):
            break
        time.sleep(0.2)
    assert leftovers == {"requests": 0, "replays": 0, "states": 0, "records": 0}


def test_the_server_runs_in_the_mode_under_test(server):
    facts = server.probe()["facts"]
    assert facts["compiled"] == facts["async"] == server.is_compiled
    assert facts["model"] == "TransformersForCausalLM"


def test_openai_client_gets_a_steered_answer_without_any_keys(server, world):
    choice = server.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=12, temperature=0).choices[
        0
    ]
    tokens, trace = world.solo(HELLO_IDS, 12, stop=True)
    assert tokens != world.solo(HELLO_IDS, 12, stop=True, lrs_mode="off")[0]
    assert choice.message.content == tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    assert choice.latent_steering == pytest.approx(trace.summary(), abs=1e-3)


def test_mixed_batch_gives_each_request_its_own_gates_and_layer(server, world):
    run_together(server, world, [(tiny.prompt(3 + 2 * seed, seed), 14, keys) for seed, keys in enumerate(MIXED)])


@pytest.mark.parametrize("length", [1, CHUNK + 1])
def test_one_token_prompt_and_one_token_last_chunk_are_not_steered(server, world, length):
    run_together(server, world, [(tiny.prompt(length, 50), 8, {"lrs_reward_threshold": 1})])


def test_follow_up_does_not_reuse_steered_cache_blocks(server, world):
    prompt = tiny.prompt(BLOCK + 3, 60)
    steered = server.complete(prompt, BLOCK + 4, extra_body={"ignore_eos": True, "return_token_ids": True})
    text = prompt + steered.choices[0].token_ids

    follow_up = server.complete(text, 8, {"lrs_mode": "score"})

    assert_choice(follow_up.choices[0], world.solo(text, 8, lrs_mode="score"))
    assert follow_up.usage.prompt_tokens_details.cached_tokens == BLOCK  # the prompt stays shared


def test_unsteered_text_keeps_normal_caching(server):
    prompt = tiny.prompt(5, 61)
    text = prompt + server.complete(prompt, 2 * BLOCK, {"lrs_mode": "score"}).choices[0].token_ids
    assert server.complete(text, 1).usage.prompt_tokens_details.cached_tokens == 2 * BLOCK


def test_preempted_request_equals_an_uninterrupted_one(server, world):
    before = server.metric("vllm:num_preemptions_total")
    run_together(server, world, [(tiny.prompt(20 + seed, 70 + seed), 48, MIXED[3 + seed % 4]) for seed in range(7)])
    assert server.metric("vllm:num_preemptions_total") > before


def in_and_out_of_scope(world, length, first_seed):
    prompts = [tiny.prompt(length, seed) for seed in range(first_seed, first_seed + 20)]
    verdicts = [world.solo(ids, 1, **GATED)[1].in_scope for ids in prompts]
    return [prompts[verdicts.index(verdict)] for verdict in (True, False)]


def test_scope_gate_decides_as_in_transformers_through_chunks_and_preemption(server, world):
    lengths = (1, 20, CHUNK + 1, 27)
    jobs = [(ids, 48, GATED) for length in lengths for ids in in_and_out_of_scope(world, length, 100)]
    before = [server.metric(name) for name in ("vllm:num_preemptions_total", "lrs_out_of_scope_total")]
    run_together(server, world, [*jobs, (jobs[1][0], 8, GATED | {"lrs_mode": "score"}), (jobs[1][0], 8, {})])
    assert server.metric("vllm:num_preemptions_total") > before[0]
    assert server.metric("lrs_out_of_scope_total") == before[1] + len(lengths) + 1


def test_out_of_scope_text_is_cached_as_stock_and_a_cache_hit_keeps_the_verdict(server, world):
    # The first generated token completes a block, in the very step that brings the verdict.
    for prompt, in_scope in zip(in_and_out_of_scope(world, 2 * BLOCK - 1, 200), (True, False), strict=True):
        expected = world.solo(prompt, BLOCK + 2, **GATED)
        cold, warm = (server.complete(prompt, BLOCK + 2, GATED) for _ in range(2))
        assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, warm)] == [0, BLOCK]
        for reply in (cold, warm):
            assert_choice(reply.choices[0], expected)
        follow_up = server.complete(prompt + expected[0], 1, {"lrs_mode": "off"})
        assert follow_up.usage.prompt_tokens_details.cached_tokens == (BLOCK if in_scope else 3 * BLOCK)


def test_samples_share_their_prompts_verdict_and_only_scored_ones_are_dropped(server, world):
    prompts = in_and_out_of_scope(world, 9, 300)
    reply = server.complete(prompts, 24, GATED | {"lrs_stop_below": 1}, n=2, temperature=1, seed=1)
    found = [(choice.latent_steering["in_scope"], len(choice.token_ids)) for choice in reply.choices]
    assert found == [(True, 17)] * 2 + [(False, 24)] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_every_api_is_steered_and_gives_one_result(server, world, path, stream):
    reply = server.post(path, **APIS[path], stream=stream, vllm_xargs={"lrs_trace": 1, "lrs_bundle": "b"})
    payloads = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")] or [
        reply.json()
    ]
    holders = [inner for outer in payloads for inner in (outer, outer.get("response", {}), *outer.get("choices", ()))]
    (result,) = [holder["latent_steering"] for holder in holders if "latent_steering" in holder]
    expected = world.solo(HELLO_IDS, 12, stop=True, lrs_bundle="b")
    assert_matches(expected[0], result, expected)
    assert not any(payload.get("kv_transfer_params") for payload in payloads)


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_several_prompts_and_samples_has_its_own_result(server, world, stream):
    prompts = [tiny.prompt(6, 80), tiny.prompt(3, 81)]
    reply = server.complete(prompts, 6, {"lrs_mode": "score"}, n=2, temperature=1, seed=1, stream=stream)
    tokens, results = {}, {}
    for choice in (choice for part in (reply if stream else [reply]) for choice in part.choices):
        tokens.setdefault(choice.index, []).extend(choice.token_ids)
        results[choice.index] = getattr(choice, "latent_steering", None)
    assert len({tuple(ids) for ids in tokens.values()}) == 4
    for index, ids in tokens.items():
        prompt = prompts[index // 2]
        rewards = lrs.score(world.model, world.bundles["a"], prompt + ids, len(prompt)).reward[:-1]
        assert results[index]["reward"] == pytest.approx(rewards.tolist(), abs=2e-3)


def test_stop_string_ends_the_result_with_the_text(server, world):
    prompt = tiny.prompt(5, 82)
    stop = tiny.tokenizer().decode(world.solo(prompt, 20)[0][6:9])
    choice = server.complete(prompt, 20, stop=[stop]).choices[0]
    assert choice.finish_reason == "stop"
    assert_choice(choice, world.solo(prompt, 9))


@pytest.mark.parametrize("stream", [False, True])
def test_stop_below_ends_a_request_where_transformers_does_and_frees_it(server, world, stream):
    prompt = tiny.prompt(5, 84)
    rewards = world.solo(prompt, 40)[1].reward
    keys = {"lrs_stop_below": min(world.bundles["a"].scorer(rewards[:count]) for count in range(20, 30)) + 1e-3}
    expected = world.solo(prompt, 40, stop=True, **keys)
    assert expected[1].dropped

    reply = server.complete(prompt, 100, keys, stream=stream)

    choices = [part.choices[0] for part in (reply if stream else [reply])]
    assert_matches([token for choice in choices for token in choice.token_ids], choices[-1].latent_steering, expected)
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("length", "lrs_stop_below")
    assert choices[-1].latent_steering["dropped"]
    assert_nothing_is_left(server)


def test_solve_over_http_equals_transformers_and_refuses_another_bundle(server, world):
    voting = {"score": {"latent": {"policy": asdict(Policy(Scorer(), attempts=1))}}}
    ours, other = (
        replace(world.bundles["a"], scorer=scorer, voting=voting) for scorer in (world.bundles["a"].scorer, Scorer())
    )
    remote = {"engine": server.url, "served_model": "tiny", "max_tokens": 8}
    assert lrs.solve("Hi", lrs.Respondent(ours, **remote)) == lrs.solve("Hi", lrs.Respondent(ours, max_tokens=8))
    with pytest.raises(lrs.LRSError, match="default bundle"):
        lrs.solve("Hi", lrs.Respondent(other, **remote))


def test_confidence_is_read_before_grammar_and_penalties(server, world):
    options = {"structured_outputs": {"regex": "[0-9]{8}"}, "repetition_penalty": 1.5, "prompt_logprobs": 1}
    keys = {"lrs_trace": 1, "lrs_step_size": 0}
    reply = server.post(
        "/v1/completions", prompt=HELLO_IDS, max_tokens=8, return_token_ids=True, vllm_xargs=keys, **options
    )
    (choice,) = reply.json()["choices"]
    logits = world.model(torch.tensor([HELLO_IDS + choice["token_ids"]])).logits[0, len(HELLO_IDS) - 1 : -1]
    assert choice["text"].isdigit()
    assert choice["latent_steering"]["confidence"] == pytest.approx(logits.softmax(-1).amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_bad_settings_get_a_400_that_names_the_key(server, path, stream):
    bodies = [{"vllm_xargs": keys} for keys in [*BAD, {"lrs_step_size": float("nan")}, {"lrs_steps": {"a": 1}}]]
    for body in bodies + ([] if path == "/v1/messages" else [{"lrs_mode": "off"}]):
        reply = server.post(path, **APIS[path], stream=stream, **body)
        assert (reply.status_code, next(iter(body.get("vllm_xargs", body))) in reply.text) == (400, True), reply.text
    assert server.post(path, **APIS[path]).is_success


def test_beam_search_is_refused(server):
    reply = server.post("/v1/completions", prompt="Hi", max_tokens=4, n=2, use_beam_search=True)
    assert reply.status_code == 400 and "beam search" in reply.text


def test_metrics_count_what_the_results_say(server):
    names = ["lrs_sequences_total", "lrs_scored_tokens_total", "lrs_steered_tokens_total", "lrs_score_sum"]
    before = [server.metric(name) for name in names]
    result = server.complete(tiny.prompt(4, 83), 10).choices[0].latent_steering
    added = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert added == pytest.approx([1, 9, result["steered_tokens"], result["score"]])


def test_lrs_check_passes(server, world, capfd):
    if not server.is_compiled:
        pytest.skip("once is enough")
    main(["check", "--bundle", str(world.folder / "a"), "--server", server.url, "--tokens", "6", "--json"])
    found = json.loads(capfd.readouterr().out)["server"]
    assert found["steering_changes_text"] and set(found["tokens_per_second"]) == {"off", "score", "steer"}


def test_collect_from_a_steering_server_gets_stock_traces(server, world, cli, tmp_path):
    (tmp_path / "problems.csv").write_text("problem,answer\nOne?,1\nTwo and two?,4\n")
    flags = ["--model", world.path, "--problems", tmp_path / "problems.csv", "--max-tokens", 6]
    cli("collect", *flags, "--out", tmp_path / "local")
    cli("collect", *flags, "--out", tmp_path / "served", "--engine", server.url, "--served-model", "tiny")
    assert_same_traces(tmp_path / "served", tmp_path / "local")


def assert_sampling_is_cut_to_the_top(server, job, expected, seed):
    """Either limit leaves only the greedy token here."""
    ids, tokens, keys = job
    body = {"prompt": ids, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True, "temperature": 1}
    limit = [{"top_k": 1}, {"top_p": 1e-4}, {"top_k": 20, "top_p": 1e-4}][seed % 3]
    (choice,) = server.post("/v1/completions", **body, **limit, vllm_xargs={"lrs_trace": 1, **keys}).json()["choices"]
    assert_matches(choice["token_ids"], choice["latent_steering"], expected)


@pytest.mark.parametrize("seed", range(3))
def test_top_k_and_top_p_are_steered(server, world, seed):
    prompt = tiny.prompt(5, seed)
    assert_sampling_is_cut_to_the_top(server, (prompt, 6, {}), world.solo(prompt, 6), seed)


@pytest.mark.slow
def test_soak_of_mixed_requests_leaves_no_state(server, world):
    if not server.is_compiled:
        pytest.skip("async scheduling is the harder case")
    chance = random.Random(0)
    # Prompts end just short of a block, so that answers need a second one and the cache runs out.
    menu = [
        (tiny.prompt(BLOCK - chance.randint(1, 6), seed), chance.randint(1, 14), MIXED[seed % 7]) for seed in range(70)
    ]
    expected = [world.solo(ids, tokens, **keys) for ids, tokens, keys in menu]
    kinds = {"whole": 4, "stream": 2, "sampled": 2, "drop": 1, "hang up": 1, "bad": 1}
    plan = [(*chance.choices(list(kinds), kinds.values()), chance.randrange(70)) for _ in range(520)]
    before = server.metric("vllm:num_preemptions_total")

    def send(kind, index):
        ids, _, keys = menu[index]
        if kind == "bad":
            with pytest.raises(openai.BadRequestError):
                server.complete(ids, 4, BAD[index % len(BAD)], stream=bool(index % 2))
        elif kind == "drop":
            with server.complete(ids, 90, keys, stream=True) as stream:
                next(stream)
        elif kind == "hang up":  # while it waits, is read or is answered
            body = {"prompt": ids, "max_tokens": 90, "ignore_eos": True, "n": 2, "top_p": 0.9, "vllm_xargs": keys}
            with pytest.raises(httpx.TimeoutException):
                httpx.post(
                    f"{server.url}/v1/completions", json=body, timeout=httpx.Timeout(30, read=0.002 * index + 1e-3)
                )
        elif kind == "sampled":
            assert_sampling_is_cut_to_the_top(server, menu[index], expected[index], index)
        elif kind == "stream":
            choices = [part.choices[0] for part in server.complete(*menu[index], stream=True)]
            tokens = [token for choice in choices for token in choice.token_ids]
            assert_matches(tokens, choices[-1].latent_steering, expected[index])
        else:
            assert_choice(server.complete(*menu[index]).choices[0], expected[index])

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(send, *zip(*plan, strict=True)))

    assert server.metric("vllm:num_preemptions_total") > before
    assert_nothing_is_left(server)


def test_without_the_flag_text_is_stock_and_steering_keys_are_refused(world):
    with serve(world.path, world.folder, "--enforce-eager") as url:
        server = Server(url, False)
        reply = server.post("/v1/completions", prompt=HELLO_IDS, max_tokens=12, ignore_eos=True, return_token_ids=True)
        assert reply.json()["choices"][0]["token_ids"] == world.solo(HELLO_IDS, 12, lrs_mode="off")[0]
        assert "latent_steering" not in reply.text and "lrs_" not in httpx.get(f"{url}/metrics").text
        for path, stream in ((path, stream) for path in APIS for stream in (False, True)):
            refusal = server.post(path, **APIS[path], stream=stream, vllm_xargs={"lrs_mode": "steer"})
            assert refusal.status_code == 400 and "no bundle" in refusal.text
        with pytest.raises(SystemExit, match="no bundle"):
            main(["check", "--bundle", str(world.folder / "a"), "--server", url])
