import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrs.errors import LRSError
from lrs.tasks.grading import Grader
from lrs.tasks.options import LETTERS
from lrs.tasks.problems import Problem, read_problems
from lrs.tasks.responses import grade_table, read_traces

LAYOUTS = [
    lambda by_letter: {"choices": list(by_letter.values())},
    lambda by_letter: {"options": json.dumps(list(by_letter.values()))},
    lambda by_letter: {"options": repr(list(by_letter.values()))},
    lambda by_letter: {"choices": {"text": list(by_letter.values()), "label": list(by_letter)}},
    lambda by_letter: {"choices": [{"label": letter, "text": text} for letter, text in by_letter.items()]},
    lambda by_letter: {"options": dict(reversed(by_letter.items()))},
    lambda by_letter: {"options": [f"{letter}){text}" for letter, text in by_letter.items()]},
    lambda by_letter: {"options": " , ".join(f"{letter.lower()} ) {text}" for letter, text in by_letter.items())},
    lambda by_letter: {"options": "\n".join(f"({letter}) {text}" for letter, text in by_letter.items())},
    lambda by_letter: {"choices": " | ".join(by_letter.values())},
    lambda by_letter: dict.fromkeys(LETTERS, "") | by_letter,
    lambda by_letter: by_letter,
    lambda by_letter: {f"({letter})": text for letter, text in by_letter.items()},
    lambda by_letter: {"choices": repr({"text": list(by_letter.values()), "label": list(by_letter)})},
    lambda by_letter: {f"Option {letter}": text for letter, text in by_letter.items()},
]
NAMINGS = [
    lambda index, text: LETTERS[index],
    lambda index, text: f"({LETTERS[index].lower()})",
    lambda index, text: f"{LETTERS[index]}. {text}",
    lambda index, text: text,
    lambda index, text: index,
    lambda index, text: index + 1,
]
TEXTS = ["pea", "fig, ripe", "1,250", "12.5", "-3", "it's (x)", r"$\frac{1}{2}$", "Vitamin C", "none of these", "é"]


def saved(folder, *rows):
    (folder / "a.jsonl").write_text("\n".join(json.dumps({"question": "Q"} | row) for row in rows))
    return str(folder / "a.jsonl")


@settings(derandomize=True, max_examples=250, deadline=None)
@given(
    st.lists(st.sampled_from(TEXTS), min_size=2, unique=True),
    st.sampled_from(LAYOUTS),
    st.sampled_from(NAMINGS),
    st.sampled_from(["answer", "answerKey", "label"]),
)
def test_every_layout_of_options_and_answers_gives_the_same_problems(tmp_path_factory, texts, layout, naming, column):
    by_letter = dict(zip(LETTERS, texts, strict=False))
    rows = [layout(by_letter) | {column: naming(index, text)} for index, text in enumerate(texts)]
    shown = "Q\n\n" + "\n".join(f"({letter}) {text}" for letter, text in by_letter.items())
    assert read_problems(saved(tmp_path_factory.mktemp("t"), *rows)) == [Problem(shown, letter) for letter in by_letter]


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (["1", "2", "3", "4"], [3, 0], "DA"),
        (["1", "2", "3", "4"], [3, 4], "CD"),
        (["2", "3", "4", "9"], [3, 9], "BD"),
        (["x", "y"], ["x", "B"], "AB"),
        (["1. x", "2. y"], ["2. y"], "B"),
        (["5", "1.5"], ["1.5"], "B"),
        ({"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, [2], "B"),
        (["1", "2", "3", "4"], [3], r"line 1: .*text \(C\) or a position from 0 \(D\)"),
        (["x", "y", "z"], [1, 2], r"line 1: .*position from 0 \(B\) or a position from 1 \(A\)"),
        (["x", "y", "z"], [0, 3], "line 1: .*counted alike"),
        (["x", "y"], ["x", "z"], "line 2: .*letter or text"),
        ("x, y", ["A"], "line 1: cannot find 2 to 10 options"),
        (list("abcdefghijk"), ["A"], "line 1: .*2 to 10 options"),
        ([{"name": "x"}, {"name": "y"}], ["A"], "line 1: expected one text"),
    ],
)
def test_the_whole_file_shows_what_an_answer_names_or_the_doubt_is_named(tmp_path, choices, answers, expected):
    path = saved(tmp_path, *({"choices": choices, "answer": answer} for answer in answers))
    if expected.isupper():
        assert "".join(problem.answer for problem in read_problems(path)) == expected
    else:
        with pytest.raises(LRSError, match=expected):
            read_problems(path)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"a": 3, "b": 4, "answer": 7}, Problem("Q", "7")),
        ({"choices": "NaN", "answer": 7}, Problem("Q", "7")),
        ({"question": "Q A. x B. y", "choices": ["x", "y"], "answer": "y"}, Problem("Q A. x B. y", "B")),
        ({"question": {"stem": "Q", "choices": ["x", "y"]}, "answerKey": "B"}, Problem("Q\n\n(A) x\n(B) y", "B")),
        ({"option1": "x", "option2": "y", "answer": "1"}, Problem("Q\n\n(A) x\n(B) y", "A")),
    ],
)
def test_options_are_listed_once_and_only_where_there_are_some(tmp_path, row, expected):
    assert read_problems(saved(tmp_path, row)) == [expected]


def test_saved_responses_have_their_options_too(tmp_path):
    replies = [("Answer: A", 0), ("Answer: fig", 1), ("Answer: A", 1)]
    path = saved(tmp_path, *({"choices": ["pea", "fig"], "response": text, "answer": n} for text, n in replies))
    traces = read_traces(path, Grader())
    assert {trace.problem for trace in traces} == {"Q\n\n(A) pea\n(B) fig"}
    assert [trace.grade for trace in traces] == grade_table(path, Grader())
    assert [trace.grade.correct for trace in traces] == [True, True, False]
