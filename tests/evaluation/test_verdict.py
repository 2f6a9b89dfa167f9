import numpy as np
import pytest

from lrs.engines.protocol import Completion
from lrs.evaluation.arms import Answers, is_looping
from lrs.evaluation.verdict import judge
from lrs.tasks.grading import Grade

OUTCOMES = {"r": "correct", "w": "wrong", "c": "truncated", "l": "truncated"}
COMPLETIONS = {
    letter: Completion("and " * (99 if letter == "l" else 1), letter in "cl", 99, steering={"in_scope": True})
    for letter in OUTCOMES
}


def arm(answers):
    """One letter a problem: right, wrong, cut off, or looping."""
    return Answers([[COMPLETIONS[letter]] for letter in answers], [[Grade(OUTCOMES[letter])] for letter in answers])


@pytest.mark.parametrize(
    ("base", "steered", "verdict", "reason"),
    [
        ("w" * 30 + "r" * 70, "r" * 100, "gain shown", ""),
        ("c" * 29 + "r" * 71, "r" * 100, "no gain shown", "29 base answers were cut off"),
        ("c" * 29 + "w" + "r" * 70, "r" * 100, "no gain shown", "cut off"),
        ("c" * 100, "r" * 100, "no gain shown", "cut off"),
        ("w" * 30 + "r" * 70, "r" * 99 + "l", "no gain shown", "1 steered answers loop, against 0"),
        ("l" * 2 + "w" * 28 + "r" * 70, "r" * 99 + "l", "gain shown", ""),
        ("r" * 11 + "w" * 49, "r" * 5 + "w" * 6 + "rr" + "w" * 47, "no gain shown", "too few problems"),
        ("r" * 2000, "r" * 2000, "no gain shown", ""),
        ("r" * 100, "w" * 10 + "r" * 90, "harmful", ""),
    ],
    ids=range(9),
)
def test_a_gain_must_hold_where_both_finish_and_bring_no_loops(base, steered, verdict, reason):
    found = judge(arm(base), arm(steered), 4)
    assert (found["verdict"], "reason" in found) == (verdict, bool(reason)) and reason in found.get("reason", "")


def test_the_problems_asked_for_are_enough_four_times_in_five():
    asked = judge(arm("w" * 14 + "r" * 86), arm("r" * 14 + "w" * 8 + "r" * 78), 4)["problems_needed"]
    chance, shown = np.random.default_rng(0), []
    for _ in range(300):
        pairs = chance.choice(["wr", "rw", "rr"], asked, p=[0.14, 0.08, 0.78])
        shown.append(judge(*map(arm, zip(*pairs, strict=True)), 4)["verdict"] == "gain shown")
    assert 0.7 < np.mean(shown) < 0.9


def test_a_loop_is_a_cut_off_answer_that_repeats_itself():
    counting = "".join(f"Then {number} + 1 = {number + 1}. " for number in range(10, 40))
    prose = "A long answer may be cut off at the limit while it is still saying something new in each of its lines."
    cases = [(counting, True), ("It is 315." + "0" * 200, True), (counting, False), (prose, True)]
    assert [is_looping(Completion(*case, 99)) for case in cases] == [True, True, False, False]
