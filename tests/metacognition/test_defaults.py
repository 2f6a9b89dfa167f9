"""What solving does when it is not told: whether a vote steers, and what the harness trusts."""

from dataclasses import asdict, replace

import pytest

import lrs
from lrs.core.prompt import PromptStyle
from lrs.core.trace import Scorer
from lrs.engines.protocol import Completion
from lrs.metacognition.harness import plain_harness
from lrs.metacognition.rule import Rule
from lrs.tasks.grading import Grader
from lrs.voting.tally import Policy
from tests import tiny


def voting_bundle(lab, mode, **accuracies):
    def entry(accuracy):
        vote = {"policy": asdict(Policy(Scorer(), margin=0.2, calibration=(4, -2, 0, -1))), "accuracy": accuracy}
        return {"problems": 1, **dict.fromkeys(("majority", "latent", "confidence"), vote | {"tokens": 1})}

    bundle = tiny.bundle(lab.model).with_settings(mode=mode)
    return replace(bundle, voting={name: entry(accuracy) for name, accuracy in accuracies.items()})


@pytest.mark.parametrize(
    ("mode", "accuracies", "steer", "is_steered"),
    [
        ("steer", {"score": 0.4, "steer": 0.5}, None, True),
        ("steer", {"steer": 0.5}, None, True),
        ("steer", {"score": 0.4, "steer": 0.5}, False, False),
        ("steer", {"score": 0.5, "steer": 0.4}, None, False),
        ("steer", {"score": 0.4}, None, False),
        ("score", {"score": 0.4, "steer": 0.5}, None, False),
    ],
)
def test_a_vote_is_steered_only_if_steering_gained_and_voted_better(lab, mode, accuracies, steer, is_steered):
    bundle, questions = voting_bundle(lab, mode, **accuracies), ["why? " * count for count in range(1, 9)]

    def solved(bundle, steer):
        with lrs.Respondent(bundle, lab.path, steer=steer, max_tokens=40) as respondent:
            return lrs.solve(questions, respondent, attempts=2, grader="exact")

    both, found = voting_bundle(lab, "steer", score=0, steer=0), solved(bundle, steer)
    assert found == solved(both, is_steered) and {solution.steered for solution in found} == {is_steered}
    assert [solution.text for solution in found] != [solution.text for solution in solved(both, not is_steered)]


def test_a_steered_comparison_has_the_stock_majority_and_the_answers_that_are_sure(cli, lab, tmp_path):
    lrs.save(voting_bundle(lab, "steer", score=0.4, steer=0.5), tmp_path / "bundle")
    flags = ["--bundle", tmp_path / "bundle", "--problems", lab.folder / "others.jsonl", *lab.flags[4:-2]]

    found = cli("solve", *flags, "--compare", "--out", tmp_path / "out")

    latent, stock = found["arms"]["latent"], found["arms"]["stock_majority"]
    assert found["steered"] and stock["tokens"] != found["arms"]["majority"]["tokens"]
    assert latent["against_stock"]["over_majority"]["gain"] == pytest.approx(latent["accuracy"] - stock["accuracy"])
    shares = [row["answered_share"] for row in latent["when_sure"]]
    assert shares == sorted(shares, reverse=True) and shares[0] > shares[-1]
    assert "within a problem" in (tmp_path / "out/comparison.html").read_text()
    assert "stock_majority" not in cli("solve", *flags, "--compare", "--no-stock", "--out", tmp_path / "out")["arms"]

    careful = cli("solve", *flags, "--abstain-below", 0.6)
    assert 0 < careful["answered_share"] < 1
    assert careful["accuracy_when_answered"] == pytest.approx(careful["accuracy"] / careful["answered_share"])


@pytest.mark.parametrize(
    ("attempts", "answer", "made"),
    [
        ([("1", 0.9), ("2", 0.95)], "1", 1),
        ([("1", 0.2), (None, 0.99), ("2", 0.9), ("3", 0.9)], "2", 3),
        ([("1", 0.1), ("2", 0.3), ("3", 0.2), ("4", 0.1)], "2", 4),
        ([(None, 0.9)] * 4, None, 4),
    ],
)
def test_on_plain_answers_the_reward_trusts_retries_and_picks(attempts, answer, made):
    rule = Rule(["reward"], [[0.9], [0.2]] * 20, [True, False] * 20, on_plain_answers=True)
    dialogue = plain_harness("Q", PromptStyle(), rule, 4, Grader())
    assert next(dialogue).temperature == 0
    with pytest.raises(StopIteration) as end:
        for text, score in attempts:
            assert dialogue.send([Completion(text or "9", text is None, 5, steering={"score": score})]).temperature
    assert (end.value.value.answer, end.value.value.attempts, end.value.value.tokens) == (answer, made, 5 * made)


def test_a_diagnosis_turns_to_plain_answers_when_only_their_reward_knows(cli, lab, tmp_path, monkeypatch):
    def answers(self, chats, *how):
        def one(chat):
            number = int(chat.plain_text().partition("#")[2].split()[0])
            if chat.schema:
                text = '{"topic": "t", "reasoning": "r", "answer": "%d", "score": 0.9, "reason": "r"}'
                return Completion(text % (7 + number % 3), False, 30, steering={"reward": [0.5], "score": 0.5})
            score = (0.2 if number % 2 else 0.8) + number / 1000
            return Completion(str(7 + number % 2), False, 5, steering={"reward": [score], "score": score})

        return [[one(chat)] for chat in chats]

    monkeypatch.setattr("lrs.engines.resumable.ResumableEngine._generate", answers)
    lrs.save(tiny.bundle(lab.model), tmp_path / "bundle")
    (tmp_path / "anchors.csv").write_text("problem,answer\n" + "".join(f"#{number} z,7\n" for number in range(40)))
    who, anchors = ["--bundle", tmp_path / "bundle"], ["--problems", tmp_path / "anchors.csv"]

    found = cli("diagnose", *who, *anchors, "--out", tmp_path / "out")

    assert (found["verdict"], found["rule"]["signals"], found["rule"]["on_plain_answers"]) == (
        "absent",
        ["reward"],
        True,
    )
    harness = [*who, "--strategy", "harness", "--diagnosis", tmp_path / "out"]
    assert [cli("solve", question, *harness)["tokens"] for question in ("#50 z", "#51 z")] == [5, 20]
    assert not cli("diagnose", *who, *anchors, "--signals", "fok", "jol")["rule"]["on_plain_answers"]
