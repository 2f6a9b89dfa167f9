import itertools
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrs.rl import mr_rlvr
from lrs.rl.masking import _bare, fill_reward, masked_task
from lrs.rl.reordering import order_reward, order_task
from lrs.tasks.problems import Problem, read_problems

FORMULAS = ["6 * 4 = 24", "24 - 5 = 19", "$x = \\frac{1}{2}$"]
ORDERS = st.integers(3, 12).flatmap(lambda count: st.permutations([str(n) for n in range(1, count + 1)]))


def test_fill_reward_is_the_mean_of_equivalence_or_similarity():
    # Equivalent; 3 of 5 tokens in common; absent.
    assert fill_reward("[1] 4*6 = 24\n[2] 24 - 6 = 18", FORMULAS) == pytest.approx((1 + 3 / 5 + 0) / 3)
    assert fill_reward("[3] x = 0.5\n[2]: 24-5=19.\n[1] $6*4=24$", FORMULAS) == 1
    assert fill_reward("[1] 1 + 1 = 2", FORMULAS[:1]) == pytest.approx(1 / 5)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "[1]",
        "[0] 6 * 4 = 24\n[4] 6 * 4 = 24",
        "[1] 6 * 4 = 24\n[1] 6 + 4 = 10",
        "[1] 6 * 4 = 24\n[01] 6 * 4 = 24",
        "[1] 6 * 4 = 24, 6 + 4 = 10",
        "[1] 6 * 4 = 24 or 10",
    ],
)
def test_empty_out_of_range_and_several_guesses_gain_nothing(reply):
    assert fill_reward(reply, FORMULAS) == 0


@given(st.text("[]123 =+-*x,\n", max_size=60), ORDERS)
def test_rewards_stay_in_bounds(reply, order):
    assert 0 <= fill_reward("[1] " + reply, FORMULAS) <= 1 and 0 <= order_reward(reply, order) <= 1


@given(ORDERS, st.sampled_from([", ", " ", " -> "]))
def test_the_true_order_earns_one_and_a_swap_loses_two_places(order, separator):
    assert order_reward("Let me see 1 and 2.\nOrder: " + separator.join(order), order) == 1
    assert order_reward(separator.join([order[1], order[0], *order[2:]]), order) == (len(order) - 2) / len(order)


@given(ORDERS)
def test_repeated_missing_and_out_of_range_steps_earn_nothing(order):
    for guess in ([], order[:-1], [*order[:-1], order[0]], [*order[:-1], "13"], [*order, "13"], order + order):
        assert order_reward(", ".join(guess), order) == 0
    assert order_reward(" + ".join(order[:-1]) + " = " + order[-1], order) == 0


@pytest.mark.parametrize("count", [3, 4, 6])
def test_a_random_order_earns_one_over_n(count):
    order = [str(n) for n in range(count, 0, -1)]
    rewards = [order_reward(",".join(guess), order) for guess in itertools.permutations(order)]
    assert sum(rewards) / len(rewards) == pytest.approx(1 / count)


def test_shuffled_steps_show_no_numbering_and_the_target_restores_them():
    steps = ["Take $a = 1$. Keep it.", "Add 2.5 cups to $\\frac{1}{2}.\\ B$", "It is $\\boxed{3}$."]
    solution = f"**Step 1:** {steps[0]}\n2) {steps[1]}\nFinally, {steps[2]}\n#### 3"
    for seed in range(20):
        task = order_task(Problem("Q", "3", solution), random.Random(seed))
        shown = dict(re.findall(r"^(\d)\. (.*)", task.prompt, re.MULTILINE))
        assert [shown[label] for label in task.target] == ["Take $a = 1$.", "Keep it.", steps[1], "It is ${3}$."]
        assert task.target != sorted(task.target)


def test_masks_hide_every_copy_and_the_final_answer_but_not_what_the_problem_states():
    solution = "As $a = 2$, she pays $5 + $7 = $12 and 12*2=24. Again, 12 * 2 = 24, so it is 24.\n#### 24"
    task = masked_task(Problem("Let $a=2$.", "24", solution), min_masks=2)
    assert "As $a = 2$, she pays [1] and [2]. Again, [2], so it is ?.\n" in task.prompt
    assert task.target == ["$5 + $7 = $12", "12 * 2 = 24"]


@pytest.mark.parametrize("name", ["gsm8k/train.jsonl", "math500/math500.jsonl"])
def test_public_solutions_make_tasks_that_leak_nothing_and_can_be_won(data, name):
    problems = read_problems(data / name)
    rows, skipped = mr_rlvr.process_rows(problems)
    assert len(rows) + skipped.total() == len(problems) and len(rows) > len(problems) / 2
    for row in rows:
        prompt, target = row["prompt"][-1]["content"], row["target"]
        best = ", ".join(target)
        if row["kind"] == "fill":
            best = "\n".join(f"[{number}] {formula}" for number, formula in enumerate(target, 1))
            assert not any(_bare(formula) in _bare(prompt.rpartition("\n\nSome formulas")[0]) for formula in target)
        assert mr_rlvr.process_reward([best], [row["kind"]], [target]) == [1], row
