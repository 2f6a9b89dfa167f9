"""`vllm serve --latent-steering` through real HTTP clients: eager, and compiled with async scheduling and padding."""

import json
import random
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
from tests.features.test_pushes import write_gguf
from tests.vllm.client import Server, assert_choice, assert_nothing_is_left, assert_routes, steering_server
from tests.vllm.conftest import assert_matches, assert_same_traces
from tests.vllm.harness import BLOCK, CHUNK, serve

PREEMPTIONS = "vllm:num_preemptions_total"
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
    {"lrs_features": "24:1", "lrs_bundle": "a"},
    {"lrs_features": "3:1e9", "lrs_bundle": "a"},
    {"lrs_features": "3:1"},
    {"lrs_route": "yes"},
    {"lrs_stop_below": 0.5, "lrs_mode": "off"},
]
APIS = {
    "/v1/completions": {"prompt": HELLO_IDS, "max_tokens": 12},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 12},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 12},
    "/v1/messages": {"messages": HELLO, "max_tokens": 12},
}


@pytest.fixture(scope="module", params=["eager", "compiled"])
def server(request, world):
    is_compiled = request.param == "compiled"
    bundles = {name: world.folder / name for name in "ab"}
    with steering_server(
        world, world.folder, bundles, "--enable-prompt-tokens-details", compiled=is_compiled
    ) as running:
        yield running


def run_together(server, world, jobs):
    for (ids, tokens, keys), choice in zip(jobs, server.together(jobs), strict=True):
        assert_choice(choice, world.solo(ids, tokens, **keys))


def test_the_server_uses_the_transformers_backend(server):
    (facts,) = server.probe()["facts"]
    assert facts["model"] == "TransformersForCausalLM"


def test_openai_client_gets_a_steered_answer_without_any_keys(server, world):
    choice = server.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=12, temperature=0).choices[
        0
    ]
    tokens, trace = world.solo(HELLO_IDS, 12, stop=True)
    assert tokens != world.solo(HELLO_IDS, 12, stop=True, lrs_mode="off")[0]
    assert choice.message.content == tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    assert choice.latent_steering == pytest.approx(
        {"bundle": "a", "checksum": world.checksums["a"], **trace.summary()}, abs=1e-3
    )


def test_mixed_batch_gives_each_request_its_own_gates_and_layer(server, world):
    run_together(server, world, [(tiny.prompt(3 + 2 * seed, seed), 14, keys) for seed, keys in enumerate(MIXED)])


def test_pushed_features_and_a_vector_equal_a_hook_in_a_batch_that_mixes_them(server, world, tmp_path):
    a, every_token = world.bundles["a"], {"lrs_bundle": "a", "lrs_reward_threshold": 1}
    cases = [
        (every_token | {"lrs_features": "3:0.6,17:-0.4", "lrs_step_size": 0}, tiny.pushing(a, {3: 0.6, 17: -0.4})),
        (every_token | {"lrs_features": '{"5": -0.7}'}, tiny.pushing(a, {5: -0.7}, with_step=True)),
        (every_token, tiny.pushing(a, {5: 0}, with_step=True)),
        ({"lrs_mode": "off"}, lambda state: 0),
    ]
    if server.is_compiled:
        vector = torch.randn(tiny.HIDDEN, generator=torch.Generator().manual_seed(0))
        file = write_gguf(tmp_path / "vector.gguf", {1: vector})
        main(["import", str(file), "--model", world.path, "--out", str(tmp_path / "vector")])
        server.load("vector", tmp_path / "vector")
        cases.append(({"lrs_bundle": "vector", "lrs_scope": "all", "lrs_features": "0:-2"}, lambda state: -2 * vector))
    prompts, before = [tiny.prompt(BLOCK - 2, seed) for seed in range(2 * len(cases))], server.metric(PREEMPTIONS)
    choices = server.together([(ids, 24, keys) for ids, (keys, _) in zip(prompts, 2 * cases, strict=True)])
    if server.is_compiled:
        server.update("unload", name="vector")
    for ids, (_, change), choice in zip(prompts, 2 * cases, choices, strict=True):
        assert choice.token_ids == tiny.hooked(world.model, 1, change, ids, 24)
    assert server.metric(PREEMPTIONS) > before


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
    before = server.metric("lrs_dropped_total")

    reply = server.complete(prompt, 100, keys, stream=stream)

    choices = [part.choices[0] for part in (reply if stream else [reply])]
    assert_matches([token for choice in choices for token in choice.token_ids], choices[-1].latent_steering, expected)
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("length", "lrs_stop_below")
    assert choices[-1].latent_steering["dropped"] and server.metric("lrs_dropped_total") == before + 1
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
                server.post("/v1/completions", httpx.Timeout(30, read=0.001 * index + 1e-3), temperature=1, **body)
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


def test_first_bundle_without_a_gate_takes_what_the_gates_leave(server, world):
    inside, outside = in_and_out_of_scope(world, 9, 400)
    for ids, keys, name in ((inside, {}, "b"), (outside, {}, "a"), (inside, {"lrs_route": 0}, "a")):
        choice = server.complete(ids, 6, {"lrs_scope": "auto"} | keys).choices[0]
        assert choice.latent_steering["bundle"] == name
        assert_choice(choice, world.solo(ids, 6, lrs_bundle=name, lrs_scope="auto"))


def test_update_routes_need_the_variable_and_the_key(server, world):
    for path, body in (("load", {"name": "a", "path": str(world.folder / "early")}), ("unload", {"name": "a"})):
        assert httpx.post(f"{server.url}/v1/{path}_steering_bundle", json=body).status_code == 401
        if not server.is_compiled:
            assert server.update(path, **body).status_code == 404
    run_together(server, world, [(tiny.prompt(4), 4, {})])


@pytest.fixture
def live(server, world):
    """The server that allows updates, with its own bundles back afterwards."""
    if not server.is_compiled:
        pytest.skip("started without the variable")
    yield server
    for name in server.loaded():
        server.update("unload", name=name)
    for name in "ab":
        server.load(name, world.folder / name)


def test_two_bundles_and_general_requests_in_one_batch_each_go_to_the_right_place(live, world):
    for name in ("early", "late"):
        live.load(name, world.folder / name)
    for name in "ab":
        live.update("unload", name=name)
    assert live.loaded() == {name: world.checksums[name] for name in ("early", "late")}
    assert_routes(live, world, tokens=10)
    assert not live.probe()["facts"][0]["compiled_since_start"]


def test_bad_bundle_gets_a_400_and_changes_nothing(live, world, tmp_path):
    other, good = tiny.model(initializer_range=0.1), world.bundles["early"]
    bad = {
        "steers layer 2": tiny.bundle(world.model, layer=2),
        "lrs fit --model": replace(good, model=replace(good.model, architecture="qwen2")),
        "another model": tiny.signed(other, good),
        "does not match its checksum": good,
    }
    for index, bundle in enumerate(bad.values()):
        lrs.save(bundle, tmp_path / str(index))
    (tmp_path / "3/weights.safetensors").write_bytes(b"cut off")
    before = live.loaded()
    for index, cause in enumerate([*bad, "no such folder"]):
        reply = live.update("load", name="a", path=str(tmp_path / str(index)))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    for body in ({"name": "a"}, {"name": "a b", "path": "x"}, {"name": "a", "path": 3}, {"name": "a", "path": "\0"}):
        assert live.update("load", **body).status_code == 400
    assert live.update("unload", name="nobody").status_code == 404
    assert live.loaded() == before == {name: world.checksums[name] for name in "ab"}
    run_together(live, world, [(tiny.prompt(4), 6, {})])


def test_slot_is_not_reused_while_a_request_needs_it(live, world):
    prompt, path = tiny.prompt(3, 5), str(world.folder / "early")
    with live.complete(prompt, 120, stream=True) as stream:
        choices = [next(stream).choices[0]]
        live.load("a", path)
        live.load("c", path)
        refusal = live.update("load", name="d", path=path)
        choices += [part.choices[0] for part in stream]
    assert refusal.status_code == 400 and "LRS_SPARE_SLOTS" in refusal.text
    tokens = [token for choice in choices for token in choice.token_ids]
    assert_matches(tokens, choices[-1].latent_steering, world.solo(prompt, 120))
    live.load("d", path)


def test_server_with_every_bundle_unloaded_gives_stock_text_and_says_so(live, world):
    for name in "ab":
        live.update("unload", name=name)
    choice = live.complete(HELLO_IDS, 6).choices[0]
    assert_choice(choice, world.solo(HELLO_IDS, 6, lrs_mode="off"))
    assert choice.latent_steering["bundle"] is None
    for keys in ({"lrs_mode": "steer"}, {"lrs_bundle": "a"}):
        assert live.post("/v1/completions", prompt="Hi", vllm_xargs=keys).status_code == 400


@pytest.mark.slow
def test_200_requests_in_flight_across_a_replace_and_an_unload(live, world):
    jobs = [(tiny.prompt(BLOCK - 1 - seed % 6, seed % 20), 12, MIXED[6] if seed % 2 else {}) for seed in range(200)]
    later = [(ids, tokens, {"lrs_scope": "all"}) for ids, tokens, _ in jobs[:40]]
    by_checksum = {world.checksums[name]: name for name in ("a", "b", "early")}
    before = live.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(jobs + later)) as pool:
        futures = [pool.submit(live.complete, *job) for job in jobs]
        while live.metric("vllm:num_requests_waiting") + sum(future.done() for future in futures) < len(jobs) - 16:
            time.sleep(0.1)
        live.load("a", world.folder / "early")
        assert live.update("unload", name="b").is_success
        unfinished = sum(not future.done() for future in futures)
        futures += [pool.submit(live.complete, *job) for job in later]
    names = []
    for (ids, tokens, keys), future in zip(jobs + later, futures, strict=True):
        choice = future.result().choices[0]
        names.append(by_checksum[choice.latent_steering["checksum"]])
        assert_choice(choice, world.solo(ids, tokens, **keys | {"lrs_bundle": names[-1]}))
    print(f"{unfinished} of {len(jobs)} were unfinished after both updates")
    assert names == ["a", "b"] * 100 + ["early"] * len(later) and unfinished > 100
    assert live.metric("vllm:num_preemptions_total") > before
    assert not live.probe()["facts"][0]["compiled_since_start"]
    assert_nothing_is_left(live)


def test_without_the_flag_text_is_stock_and_steering_keys_are_refused(world):
    with serve(world.path, world.folder, "--enforce-eager") as url:
        server = Server(url, is_compiled=False)
        reply = server.post("/v1/completions", prompt=HELLO_IDS, max_tokens=12, ignore_eos=True, return_token_ids=True)
        assert reply.json()["choices"][0]["token_ids"] == world.solo(HELLO_IDS, 12, lrs_mode="off")[0]
        assert "latent_steering" not in reply.text and "lrs_" not in httpx.get(f"{url}/metrics").text
        for path, stream in ((path, stream) for path in APIS for stream in (False, True)):
            refusal = server.post(path, **APIS[path], stream=stream, vllm_xargs={"lrs_mode": "steer"})
            assert refusal.status_code == 400 and "no bundle" in refusal.text
        with pytest.raises(SystemExit, match="no bundle"):
            main(["check", "--bundle", str(world.folder / "a"), "--server", url])


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_of_one_token_is_scored_and_stays_one_token(server, world, stream):
    inside, outside = in_and_out_of_scope(world, 9, 400)
    for ids, keys in (
        (inside, GATED),
        (outside, GATED),
        (inside, {"lrs_mode": "score"}),
        (inside, {"lrs_mode": "off"}),
    ):
        expected = world.solo(ids, 1, **keys)
        reply = server.complete(ids, 1, keys, stream=stream, logprobs=1, n=2, temperature=1, top_p=1e-6)
        choices = [choice for part in (reply if stream else [reply]) for choice in part.choices]
        assert stream or reply.usage.completion_tokens == 2
        for own in ([choice for choice in choices if choice.index == index] for index in range(2)):
            assert_matches([token for choice in own for token in choice.token_ids], own[-1].latent_steering, expected)
            assert sum(len(choice.logprobs.tokens) for choice in own if choice.logprobs) == 1
            assert own[-1].finish_reason == "length"
        assert (expected[1].score is not None) == (ids == inside and keys != {"lrs_mode": "off"})
    assert_nothing_is_left(server)
