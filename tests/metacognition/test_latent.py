"""Settled votes, `stop_below` and their thresholds, on a real tiny model."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lrs
from examples.smoke import MODEL
from lrs.core.prompt import PromptStyle
from lrs.core.trace import GRACE_TOKENS, Scorer
from lrs.engines.hf.engine import HFEngine
from lrs.engines.protocol import Completion, Sampling
from lrs.engines.respondent import Ask
from lrs.jobs.tuning import thresholds
from lrs.metacognition.forms import fill, free_text, one_of, probability, read
from lrs.tasks.grading import Grader
from lrs.voting.live import latent
from lrs.voting.pool import Pool, Recount
from lrs.voting.tally import Ballot, Policy, Tally, settle
from tests import tiny

BALLOTS = st.lists(st.tuples(st.sampled_from([None, "1", "2", "3"]), st.floats(0, 1)), min_size=9, max_size=9)


@given(BALLOTS)
def test_with_no_margin_a_vote_stops_only_when_the_rest_cannot_change_it(cast):
    ballots = [Ballot(answer, weight, 1, index) for index, (answer, weight) in enumerate(cast)]
    early, whole = settle(ballots, Policy(Scorer(), margin=99)).winner(), Tally(ballots)
    assert early is whole.winner() or whole.weights[early.answer] == pytest.approx(whole.evidence()[0])


@pytest.mark.parametrize(
    ("response", "question", "answer"),
    [
        ("So 3 + 4 = 7.0 apples.", "", "7"),
        ("\\boxed{\\frac{1}{2}}", "", "0.5"),
        ("<think>12</think>Of 20 cities, one fits.\nAnswer: Paris", "", "Paris"),
        ("It costs $1,250.", "", "1250"),
        ("It is 12, so (B).", "Which?\n\n(A) 11\n(B) 12", "B"),
        ("<think>never ends 5", "", None),
    ],
)
def test_votes_find_the_answer_without_the_gold(response, question, answer):
    assert Grader().stated_answer(response, question) == answer


def test_stop_below_cuts_each_row_where_its_score_first_falls_in_both_loops():
    model = tiny.model()
    bundle, engine = (made := tiny.bundle(model)), HFEngine(model, tiny.tokenizer(), made)
    chats = [PromptStyle().chat("why? " * count) for count in range(1, 9)]
    whole = [group[0] for group in engine.generate(chats, Sampling(60), bundle.settings)]
    scores = [[bundle.scorer(c.steering["reward"][:n]) for n in range(GRACE_TOKENS, c.tokens - 1)] for c in whole]
    threshold = float(np.median([min(row) for row in scores if row])) + 1e-4
    ends = [next((GRACE_TOKENS + i + 1 for i, score in enumerate(row) if score < threshold), None) for row in scores]
    assert None in ends and len(set(ends)) > 2

    cut = engine.generate(chats, Sampling(60), replace(bundle.settings, stop_below=threshold))
    batch = engine.tokenizer.pad({"input_ids": [c.prompt_ids for c in whole]}, return_tensors="pt")
    with lrs.steer(model, bundle, stop_below=threshold) as run:
        rows = model.generate(**batch, max_new_tokens=60, do_sample=False)[:, batch.input_ids.shape[1] :]
    for full, end, (ours,), row, trace in zip(whole, ends, cut, rows, run.traces, strict=True):
        assert ours.token_ids == full.token_ids[:end] == row[: ours.tokens].tolist() and not row[ours.tokens :].any()
        assert ours.steering.get("dropped", False) == trace.dropped == (end is not None)
    with pytest.raises(lrs.LRSError, match="mode off"):
        lrs.Settings(mode="off", stop_below=0.1)


def invented_pool(informative, problems=150):
    """Attempts that are right four times in ten. Only an informative reward knows which."""
    chance = np.random.default_rng(0)

    def attempt():
        is_right, tokens = bool(chance.random() < 0.4), int(chance.integers(20, 60))
        logits = chance.normal((2 * is_right - 1) * informative + chance.normal(), 1, tokens - 1)
        steering = {"reward": torch.tensor(logits).sigmoid().tolist(), "in_scope": True}
        confidence, text = chance.random(tokens - 1).tolist(), "1" if is_right else str(chance.integers(2, 5))
        return Completion(text, False, tokens, steering=steering, confidence=confidence)

    attempts = [[attempt() for _ in range(9)] for _ in range(problems)]
    answers = [[attempt.text for attempt in row] for row in attempts]
    return Pool(attempts, answers, np.array(answers) == "1")


def test_thresholds_use_a_signal_that_knows_and_ignore_one_at_chance():
    pool = invented_pool(informative=1)
    ours, blind = (thresholds._choose(pool, arm, Scorer(), 0.4) for arm in ("latent", "confidence"))
    accuracy, tokens = np.mean(pool.majority(), axis=1)
    assert ours["accuracy"] > accuracy > blind["accuracy"] and ours["tokens"] <= 0.4 * tokens
    weigher = blind["policy"]["weigher"]
    assert (blind["signal_used"], blind["policy"]["stop_below"], weigher["mean_weight"], weigher["tail_weight"]) == (
        False,
        0,
        0,
        0,
    )
    policy = Policy.of(ours["policy"])
    tallies = Recount(pool, "latent", policy, Scorer()).tallies(policy)
    assert np.mean(list(map(policy.confidence, tallies))) == pytest.approx(
        pool.outcomes(tallies).right.mean(), abs=0.05
    )


@pytest.mark.parametrize("most_dropped", [None, 2])
def test_a_recount_spends_what_live_solving_does(most_dropped):
    pool, dropped = invented_pool(informative=1, problems=40), []
    policy = Policy(Scorer(), 0.3, margin=1.2, stop_below=0.3, most_dropped=most_dropped)
    for attempts, tally in zip(pool.attempts, Recount(pool, "latent", policy, Scorer()).tallies(policy), strict=True):
        dialogue, reply = latent("Q", PromptStyle(), policy, Grader()), None
        with pytest.raises(StopIteration) as end:
            for attempt in [*attempts, None]:
                ask, rewards = dialogue.send(reply), attempt.reward
                falls = (n for n in range(GRACE_TOKENS, len(rewards)) if Scorer()(rewards[:n]) < ask.stop_below)
                kept = rewards[: next(falls, None)]
                is_cut = len(kept) < len(rewards)
                reply = [
                    Completion(
                        attempt.text,
                        is_cut,
                        len(kept) + 1,
                        steering={"reward": kept, "dropped": is_cut, "in_scope": True},
                    )
                ]
        live = end.value.value
        assert (live.tokens, live.answer) == (tally.tokens, tally.winner().answer)
        dropped.append(live.dropped)
    assert sum(dropped) > 20 and (max(dropped) == 2 if most_dropped else max(dropped) > 2)


def test_tune_solve_abstain_and_compare_from_the_command_line(cli, lab, tmp_path):
    lrs.save(tiny.bundle(lab.model), tmp_path / "bundle")
    others = ["--bundle", tmp_path / "bundle", "--problems", lab.folder / "others.jsonl", *lab.flags[4:-2]]
    with pytest.raises(SystemExit, match="tune it with --voting score"):
        cli("solve", *others)
    cli("tune", "--bundle", tmp_path / "bundle", *lab.flags[2:-2])

    solved = cli("solve", *others, "--scope", "all")
    middle = float(np.median([row["confidence"] for row in solved["solutions"] if row["answer"]]))
    careful = cli("solve", *others, "--scope", "all", "--abstain-below", middle + 1e-9)
    assert careful["abstained"] >= 20 > solved["abstained"] and careful["accuracy"] < solved["accuracy"]
    assert not any(row["correct"] for row in careful["solutions"] if row["answer"] is None)

    arms = cli("solve", *others, "--compare", "--out", tmp_path / "out")["arms"]
    assert list(arms) == ["greedy", "majority", "confidence", "latent"] and (tmp_path / "out/comparison.html").exists()
    assert arms["greedy"]["accuracy"] == cli("eval", *others, "--arms", "base")["arms"]["base"]["accuracy"]
    assert arms["greedy"]["tokens"] <= arms["latent"]["tokens"] <= arms["confidence"]["tokens"]
    with pytest.raises(SystemExit, match="tune it with --voting steer"):
        cli("solve", *others, "--steer")
    with lrs.Respondent(tmp_path / "bundle", max_tokens=40) as respondent:
        assert asdict(lrs.solve("Why?", respondent, attempts=1))["attempts"] == 1


def test_a_rerun_keeps_no_score_of_another_scorer(lab, tmp_path):
    def dialogue(question):
        (reply,) = yield Ask(PromptStyle().chat(question))
        return reply.steering["score"]

    def score(bias):
        bundle = replace(tiny.bundle(lab.model), scorer=Scorer(bias=bias))
        with lrs.Respondent(bundle, str(lab.path), max_tokens=8, out=tmp_path) as respondent:
            return respondent.run("scores", ["Why?"], dialogue, 1)[0]

    assert score(0) < score(1)


def test_a_small_real_model_fills_a_form_in_a_batch_with_free_text():
    form = {"city": free_text("a name", 20), "chance": probability("0 to 1"), "sure": one_of(["YES", "NO"])}
    ask = next(fill(PromptStyle().opening(), "What is the capital of France?", form))
    engine = lrs.Respondent(model=MODEL).session.engine()
    filled, free = engine.generate([ask.chat, PromptStyle().chat("Say hello.")], Sampling(50, 0.7, samples=2))
    assert all(read(form, reply.text) for reply in filled) and not any(reply.text.startswith("{") for reply in free)
