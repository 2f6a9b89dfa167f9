"""Training a scope gate, and the commands that must respect it."""

import random
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrs
from lrs.core.prompt import PromptStyle
from lrs.core.trace import Scorer
from lrs.engines.hf.engine import HFEngine
from lrs.engines.protocol import Sampling
from lrs.training.scope.chats import OTHER_TASK, PROBLEM, TEXTS, Material, cases
from lrs.voting.tally import Policy
from tests import tiny

QUESTIONS = [f"{'why ' * count}not{letter}" for count, letter in enumerate("abcdefghij")]


@given(st.integers(1, 40), st.integers(0, 99))
def test_only_the_latest_request_tells_the_kinds_apart_and_wording_is_held_out(count, seed):
    problems, turns = [f"<{number}>" for number in range(count)], [("<0>", "It is 1.")]
    texts = {name: TEXTS[name] for name in ("tasks", "follow_ups", "framings", "systems")}
    training, held_out = Material(problems, TEXTS["requests"], turns, [("Hi", "Hello")], **texts).split()
    assert not {*training.tasks, *training.requests} & {*held_out.tasks, *held_out.requests}
    assert count == 1 or not set(training.problems) & set(held_out.problems)

    made = list(cases(training, PromptStyle(), 200, random.Random(seed)))

    for chat, kind in made:
        assert any(problem in chat.messages[-1]["content"] for problem in problems) == (kind in (PROBLEM, OTHER_TASK))
    for kind in (PROBLEM, OTHER_TASK, "unrelated"):
        assert {case.chat.messages[0]["role"] for case in made if case.kind == kind} == {"system", "user"}
        assert any(len(case.chat.messages) > 2 for case in made if case.kind == kind)


def test_tuning_gives_a_version_1_bundle_a_gate_that_knows_its_problems(cli, lab, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/1/bundle", tmp_path / "bundle")
    chance = random.Random(0)
    sums = ["+".join(str(chance.randrange(10**5)) for _ in range(12)) for _ in range(90)]
    (tmp_path / "sums.csv").write_text("problem,answer\n" + "".join(f"{text},7\n" for text in sums[:60]))
    flags = ["--model", lab.path, "--problems", tmp_path / "sums.csv", "--max-tokens", 4, "--voting", "none"]
    printed = cli("tune", "--bundle", folder, *flags)

    bundle, errors = lrs.load(folder), printed["validation"]["scope"]
    # A random model's states tell little. By chance, the two rates would add up to 1.
    assert errors["problems_kept_out"] + errors["others_let_in"] < 0.65 and bundle.signature
    engine = HFEngine(lab.model, tiny.tokenizer(), bundle)
    shares = []
    for texts in (sums[60:], [f"Name {count} rivers of Asia." for count in range(30)]):
        groups = engine.generate(
            list(map(bundle.prompt.chat, texts)), Sampling(2), bundle.settings_for({"mode": "steer"})
        )
        shares.append(sum(answer.steering["in_scope"] for (answer,) in groups) / 30)
    assert shares[0] > shares[1] + 0.35


@pytest.fixture
def gated(lab, tmp_path):
    """A bundle whose gate lets in some of `QUESTIONS`, and which ones. It trusts its first attempt."""
    bundle = tiny.gated(lab.model, tiny.bundle(lab.model)).with_settings(reward_threshold=1)
    prompts = [bundle.prompt.chat(text).token_ids(tiny.tokenizer()) for text in QUESTIONS]
    ends = [states[-1] @ bundle.scope_gate.weight for states in tiny.layer_states(lab.model, bundle.layer, prompts)]
    threshold = sum(sorted(ends)[5:7]) / 2
    figures = {"accuracy": 0.5, "tokens": 9, "policy": asdict(Policy(Scorer(), margin=1e-9))}
    voting = {"score": {"problems": 1, "majority": figures, "latent": figures}}
    lrs.save(replace(bundle, scope_gate=replace(bundle.scope_gate, threshold=threshold), voting=voting), tmp_path / "b")
    return tmp_path / "b", [bool(end > threshold) for end in ends]


def test_generate_and_view_say_when_a_prompt_is_left_alone(cli, lab, gated):
    folder, verdicts = gated
    command = ["generate", QUESTIONS[verdicts.index(False)], "--bundle", folder, "--max-tokens", 12]
    default, stock, forced = (cli(*command, *flags) for flags in ([], ["--mode", "off"], ["--scope", "all"]))
    assert [(found["in_scope"], found["score"] is None) for found in (default, forced)] == [
        (False, True),
        (True, False),
    ]
    assert default["text"] == stock["text"] != forced["text"]
    assert "Out of scope" in lrs.view(lab.model, tiny.tokenizer(), folder, command[1], 12).html()


def test_eval_counts_the_unrelated_requests_that_change(cli, gated, tmp_path):
    (folder, verdicts), rows = gated, [f"{question},7" for question in QUESTIONS]
    (path := tmp_path / "requests.csv").write_text("\n".join(["problem,answer", *rows]))
    command = ["eval", "--bundle", folder, "--unrelated", path, "--max-tokens", 12]
    found = cli(*command, "--problems", path, "--out", tmp_path / "report")
    changed = [change["request"] for change in found["unrelated"]["changes"]]
    assert changed == [question for question, verdict in zip(QUESTIONS, verdicts, strict=True) if verdict]
    assert found["arms"]["steered"]["in_scope_share"] == found["unrelated"]["changed_share"] == 0.4
    assert cli(*command, "--scope", "all")["unrelated"]["changed"] == 10


def test_solve_says_that_it_votes_without_the_reward(gated):
    folder, verdicts = gated
    with lrs.Respondent(folder, max_tokens=60) as respondent, pytest.warns(lrs.LRSWarning, match="6 of 10 .* scope"):
        solutions = lrs.solve(QUESTIONS, respondent, grader="exact")
    assert [solution.in_scope for solution in solutions] == verdicts
    assert all(s.confidence is None and s.attempts > 1 for s in solutions if not s.in_scope)
    assert any(s.confidence and s.attempts == 1 for s in solutions if s.in_scope)
