import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrs.errors import LRSError
from lrs.tasks.grading import Grader
from lrs.tasks.problems import read_problems
from tests.tasks.cases import CASES

grade = Grader()
PROBLEM_SETS = [
    "aime24/test",
    "aime25/test",
    "amc23/test",
    "gsm8k/test",
    "gsm8k/train",
    "math500/math500",
    "mawps/test",
]


@pytest.mark.parametrize(
    ("response", "gold", "is_right"),
    [
        (r"First \boxed{5}. No, it is \boxed{7}.", "7", True),
        (r"First \boxed{5}. No, it is \boxed{7}.", "5, 7", False),
        (r"\boxed{7} and then \boxed{8", "7", True),
        (r"<think>\boxed{3}</think> It is 4.", "4", True),
        (r"\boxed{3}</think> It is 4.", "3", False),
        (r"\boxed{3}", "3, 4", False),
        (r"\boxed{4, 3}", "3, 4", True),
        (r"\boxed{3, 4}", "4", False),
        (r"\boxed{72.}", "72", True),
        (r"\boxed{Charlie has 50 snowballs}", "50 (snowballs)", True),
        (r"\boxed{2 + 4 = 6 are left.}", "6", True),
        (r"\boxed{6 or 7}", "6", False),
        (r"\boxed{6pi}", "6", False),
        (r"\boxed{6x}", "6", False),
        (r"From \boxed{E = mc^2} we get it. Answer: D", "D", True),
        (r"From \boxed{E = mc^2} we get it. Answer: D", "E", False),
        (r"\boxed{\text{E}}", "E", True),
        ("The answer is **(B)** 12 cm.", "B", True),
        ("The answer is A or B", "A", False),
        ("A good guess is (C).", "C", True),
        ("The answer is a tie.", "A", False),
        ("The answer is 33.", "033", True),
        ("#### 1250", "1,250", True),
        ("She has 9 apples.", "9 (apples)", True),
        ("The answer is 12 eggs in 3 boxes.", "12", True),
        ("Answer: 5 + 3 = 8", "8", True),
        ("**Answer:** $1,250.00", "1250", True),
        ("#### Step 2\nSo 10-3 is 7.", "7", True),
        ("It fell to -3 degrees.", "3", False),
        ("It is 1000001.", "1000000", False),
        (r"So it is $2\sqrt{3}$.", "3", False),
        (r"So it is $\frac{1}{2}$.", "0.5", True),
        (r"\boxed{x = 27}", "27.0", True),
        (r"The answer is $\dfrac{\sqrt 2}{2}$.", r"\frac{1}{\sqrt{2}}", True),
        ("", "0", False),
    ],
)
def test_final_answer_is_found_and_compared(response, gold, is_right):
    assert grade(response, gold).outcome == ("correct" if is_right else "wrong")


@pytest.mark.parametrize(("response", "right", "wrong"), CASES)
def test_a_response_equals_only_the_one_answer_that_it_commits_to(response, right, wrong):
    outcomes = {gold: grade(response, gold).outcome for gold in right + wrong}
    assert outcomes == dict.fromkeys(right, "correct") | dict.fromkeys(wrong, "wrong")


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("analysis", "assistantfinal"),
    ],
)
def test_reasoning_is_never_graded_and_is_truncated_if_it_never_ends(opening, closing):
    reasoning = opening + r"Perhaps \boxed{3}"
    assert grade(f"{reasoning}{closing}Paris<|return|>", "Paris").correct
    assert grade(f"{reasoning}{closing}No idea.", "3").outcome == "wrong"
    assert grade(reasoning, "3").outcome == Grader(lambda *_: True)(reasoning, "3").outcome == "truncated"
    assert grade.stated_answer(reasoning, "") is None


@pytest.mark.parametrize(
    ("response", "question", "vote"),
    [
        ("Paris, home to 2 million", "", "Paris"),
        ("The capital is Paris, home to 2 million people.", "", "Paris"),
        ("Answer: Apollo 11", "", "Apollo 11"),
        ("Answer: blue, like 2 of the others", "", "blue"),
        ("Therefore, Tom has 2 million.", "", "2000000"),
        ("Monday, he had 5.", "How many had he?", "5"),
        ("Answer: 3 1/2", "", "3.5"),
        ("Answer: 6 or 7", "", None),
        (r"x is \boxed{2} and y is \boxed{3}", "", "2, 3"),
        ("The answer is $(1, 2)$.", "", "(1, 2)"),
        ("Answer: I cannot tell", "Which?\n(A) 1\n(B) 2", None),
    ],
)
def test_a_vote_is_for_the_committed_answer(response, question, vote):
    assert grade.stated_answer(response, question) == vote


def test_a_gold_may_be_a_python_number():
    assert grade("It is 8.", 8).correct and grade("It is 0.000000002.", 2e-9).correct


@pytest.mark.parametrize("unit", ["1 ", "(", r"\boxed{", "<answer>", "answer is ", "$", "(A) ", " ", "1"])
def test_a_response_that_loops_does_not_hide_its_last_answer(unit):
    assert grade(unit * 20_000 + "\n<answer>7</answer>", "7").correct


def test_a_worker_thread_grades_as_the_main_thread_does():
    cases = [(r"\boxed{2}", "2"), (r"\boxed{\sqrt{4}}", "2"), (r"\boxed{\sqrt{5}}", "2")]
    with ThreadPoolExecutor(3) as pool:
        assert [found.correct for found in pool.map(lambda case: grade(*case), cases)] == [True, True, False]


def test_a_huge_power_is_a_time_out_and_grading_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lrs.tasks.symbolic.TIME_LIMIT", 1.0)
        assert grade(r"\boxed{9^{9^{9^{9}}}}", "1").outcome == "timeout"
    assert grade(r"\boxed{2^{3}}", "8").correct


def test_a_cut_off_answer_is_counted_apart():
    assert grade(r"\boxed{2}", "2", truncated=True).outcome == "truncated"


@given(st.integers(-(10**12), 10**12), st.sampled_from(["So it is {:,}.", r"\boxed{{{}}}", "#### {}", "Answer: {}.00"]))
def test_a_number_matches_itself_and_not_its_neighbour(number, form):
    assert grade(form.format(number), str(number)).correct
    assert not grade(form.format(number + 1), str(number)).correct


@st.composite
def spellings(draw, thousandths):
    """Of `thousandths` / 1000."""
    sign = draw(st.sampled_from(["-", "\u2212"])) if thousandths < 0 else ""
    whole, rest = divmod(size := abs(thousandths), 1000)
    separator = draw(st.sampled_from(["", ",", " ", r"\,", "{,}", r",\!", "\u00a0", "\u202f", "'"]))
    forms = [
        f"{whole:,}".replace(",", separator) + (f".{rest:03}" if rest else ""),
        f"{size}/1000",
        rf"\dfrac{{{size}}}{{1000}}",
        f"{size}e-3",
        rf"{size} \times 10^{{-3}}",
        f"{size // 10**6}.{size % 10**6:06} thousand",
        *([f"{whole} {rest}/1000", rf"{whole}\frac{{{rest}}}{{1000}}"] if rest else []),
    ]
    return sign + draw(st.sampled_from(["", "$", r"\$"])) + draw(st.sampled_from(forms))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.data(),
    st.integers(-(10**10), 10**10),
    st.sampled_from(["So it is {} apples.", r"\boxed{{{}}}", "Answer: **{}**", "<answer>{}</answer> in 2 steps"]),
)
def test_every_spelling_of_a_number_equals_every_other_and_casts_the_same_vote(data, value, form):
    response, gold = form.format(data.draw(spellings(value))), data.draw(spellings(value))
    assert grade(response, gold).correct
    assert not grade(response, data.draw(spellings(value + 1))).correct
    assert grade.stated_answer(response, "") == grade.stated_answer(gold, "")


def test_exact_match_and_the_users_own_function(tmp_path):
    assert Grader("exact")("Let me see.\nAnswer: New  York.", "new york").correct
    assert not Grader("exact")("1.0", "1").correct
    (tmp_path / "own.py").write_text("def share(response, answer):\n    return len(response) / int(answer)\n")
    own = Grader(f"{tmp_path / 'own.py'}:share")
    assert own("abc", "4")[::2] == ("correct", 0.75)
    for response, gold, cause in (("abc", "2", r"in \[0, 1\]"), ("abc", "0", "ZeroDivisionError")):
        with pytest.raises(LRSError, match=cause):
            own(response, gold)
    with pytest.raises(LRSError, match="cannot load"):
        Grader("no_such_module:f")


def test_grade_command(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("Response,Answer,Truncated\nIt is 5,5,\n,5,\nIt is 5,5,TRUE\n")
    found = cli("grade", tmp_path / "rows.csv")
    assert [(row["correct"], row["outcome"]) for row in found] == [
        (True, "correct"),
        (False, "wrong"),
        (False, "truncated"),
    ]


@pytest.mark.parametrize("name", PROBLEM_SETS)
def test_public_sets_read_with_no_flags_and_each_gold_answer_grades_itself(data, name):
    path = data / f"{name}.jsonl"
    problems = read_problems(path)
    assert len(problems) == len(path.read_bytes().splitlines())
    for form in ("{}", r"So we get \boxed{{{}}}.", "The answer is ${}$."):
        assert [p.answer for p in problems if not grade(form.format(p.answer), p.answer).correct] == []


def test_each_of_math500s_solutions_gives_its_answer_and_not_the_next_problems(data):
    problems = read_problems(data / "math500/math500.jsonl")
    assert [p.answer for p in problems if not grade(p.solution, p.answer).correct] == []
    pairs = [(p, other) for p, other in itertools.pairwise(problems) if p.answer != other.answer]
    equal = [(p.answer, other.answer) for p, other in pairs if grade(p.solution, other.answer).correct]
    assert equal == [("5", "x=5")]


def test_grader_agrees_with_gsm8ks_published_labels(data):
    path = data / "gsm8k/example_model_solutions.jsonl"
    disagreements, total = [], 0
    for problem, line in zip(read_problems(path), path.read_bytes().splitlines(), strict=True):
        for solved in (value for value in json.loads(line).values() if isinstance(value, dict)):
            total += 1
            if grade(solved["solution"], problem.answer).correct != solved["is_correct"]:
                disagreements.append((solved["solution"][-60:], problem.answer))
    assert total == 5276 and disagreements == []
