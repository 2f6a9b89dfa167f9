import csv
import io
import itertools
import json
import re
from fractions import Fraction

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrs.errors import LRSError, LRSWarning
from lrs.tasks.numerals import as_number
from lrs.tasks.problems import PRESETS, Problem, distinct_key, problem_key, read_problems

CLEAN = [Problem('One, two; "three"?', "033"), Problem("Café\nprices?", "2.50")]
ROWS = [{"problem": problem.text, "answer": problem.answer} for problem in CLEAN]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": r"So \boxed{5}."}


def delimited(header, rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(folder, name, text, **columns):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_problems(folder / name, **columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.json", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.jsonl", LINES.replace('"2.50"', "2.50").replace('"problem"', '"Input"').replace('"answer"', '"TARGET"')),
        ("a.csv", delimited(["problem", "answer"])),
        (
            "a.CSV",
            "\ufeffMy problems;;\r\n;;\r\n" + delimited([" Question ", "Expected Answer"], delimiter=";") + ";\r\n",
        ),
        ("a.csv", "sep=;\n" + delimited(["PROMPT", "answer"], delimiter=";")),
        ("a.csv", delimited(["problem", "answer"]) + 'Total, 1234\r\nAverage:,"1,7"\r\n'),
        ("a.jsonl", LINES + '{"id": "Grand total", "problem": null, "answer": 35.5}'),
        ("a.jsonl", f"```json\n{LINES}```\n"),
        ("a.csv", delimited(["problem", "answer"], [{0: "-", 1: "(kg)"}, *ROWS])),
        ("a.tsv", delimited(["problem", "answer"], delimiter="\t")),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, name, text):
    assert read(tmp_path, name, text) == CLEAN


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read_problems(tmp_path / "a.parquet") == CLEAN


CELL = st.text(st.sampled_from('ab ,;|\t"\n7é'), min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, pairs, delimiter):
    text = delimited(["question", "answer"], [dict(enumerate(pair)) for pair in pairs], delimiter=delimiter)
    assert read(tmp_path_factory.mktemp("t"), "a.csv", text) == [Problem(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"Body": "Al has 2.", "Question": "How many?", "Answer": "2 (cats)"},
            Problem("Al has 2. How many?", "2 (cats)"),
        ),
        ({"question": "Q", "answer": "1+1=<<1+1=2>>2\n#### 2"}, Problem("Q", "2", "1+1=2\n#### 2")),
        ({"body": "Al has 2.", "question": "Al has 2 . How many?", "answer": 2}, Problem("Al has 2 . How many?", "2")),
        ({"body": "Al has 2.", "question": "Al has 20?", "answer": 2}, Problem("Al has 2. Al has 20?", "2")),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "5"}}, Problem("Q", "5")),
        ({"prompt": json.dumps([USER]), "answer": 5}, Problem("Q", "5")),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}], "answer": 5}, Problem("Q", "5")),
        ({"messages": [USER, REPLY]}, Problem("Q", "5", REPLY["content"])),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "5"}]}, Problem("Q", "5")),
        ({"question": "Q", "final_answer": ["5"], "solution": ["So 5."]}, Problem("Q", "5", "So 5.")),
        ({"problem": "Q", "solution": "2 + 3\nAnswer: 5"}, Problem("Q", "5", "2 + 3\nAnswer: 5")),
        ({"question": "Q", "final_answer": "['5']"}, Problem("Q", "5")),
        ({"instruction": "Add.", "input": "2, 3", "answer": 5}, Problem("Add.\n\n2, 3", "5")),
        ({"problem": "Q", "question": "Q", "answer": 0}, Problem("Q", "0")),
        ({"problem": "Q", "solution": r"So \boxed{x^{2}}."}, Problem("Q", "x^{2}", r"So \boxed{x^{2}}.")),
        ({"question": "Q", "choices": ["red", "blue"], "answer": "blue"}, Problem("Q\n\n(A) red\n(B) blue", "B")),
    ],
)
def test_usual_layouts(tmp_path, row, expected):
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [expected]


def test_gpqa_options_are_shuffled_and_the_letter_follows_the_right_one(tmp_path):
    wrong = {f"Incorrect Answer {number}": f"no{number}" for number in (1, 2, 3)}
    rows = [{"Question": f"Q{number}", "Correct Answer": "yes", **wrong} for number in range(30)]
    problems = read(tmp_path, "a.json", json.dumps(rows))
    assert all(f"({problem.answer}) yes" in problem.text for problem in problems)
    assert {problem.answer for problem in problems} == set("ABCD")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", LINES + '\n{"problem": "x", "answer": \n' + LINES, "line 4: this is not valid JSON"),
        ("a.jsonl", LINES + '{"problem": "x"}', "line 3: no answer column"),
        ("a.jsonl", LINES + '{"problem": "x", "answer": null}', "line 3: the answer is empty"),
        ("a.jsonl", LINES + "7", "line 3: this is not an object"),
        ("a.jsonl", '{"problem": "x", "answer": [1, 2]}', "line 1: expected one text"),
        ("a.jsonl", '{"problem": "x", "prompt": "y", "answer": 1}', "problem and prompt differ.*`problem_column`"),
        ("a.csv", "problem,answer\nx,1\n\nOne, two?,3\n", "line 4: it has more cells"),
        ("a.csv", 'problem,answer\nx,1\n"open,2\ny,3\n', "line 3: a quotation mark"),
        ("a.csv", "problem;answer\nx;1,250\n", "line 2: .*decimal comma"),
        ("a.csv", "problem;answer\nx;1.250\n", "line 2: .*write 1250 or 1.250"),
        ("a.csv", "problem;answer\nx;2,5\ny;2.5\n", "line 2: .*decimal comma"),
        ("a.tsv", "problem\tanswer\nx\t2,5\n", "line 2: .*decimal comma, or be a list"),
        ("a.csv", "problem,answer\nx,1.23457E+11\n", "line 2: a spreadsheet has rounded"),
        ("a.jsonl", json.dumps({"prompt": [USER, REPLY, USER], "answer": 1}), "one user message"),
        ("a.csv", "problem,answer\nx,(2.25)\n", "line 2: .*negative"),
        ("a.csv", "problem,answer\nx,1\ny,NaN\n", "line 3: .*missing"),
        ("a.csv", "problem,A,B,D,answer\nx,1,2,3,A\n", "line 2: .*skip C"),
        ("a.txt", "One request\nAnother\n", "no problem column"),
        ("a.csv", "problem,answer\nx,#DIV/0!\n", "line 2: .*spreadsheet"),
        ("a.csv", "text,gold\nx,1\n", "no problem column.*found text, gold"),
        ("a.csv", "problem,answer\né,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "", "has no rows"),
        ("a.parquet", "text", "not a readable Parquet"),
    ],
)
def test_malformed_input_is_reported_with_its_place(tmp_path, name, text, cause):
    with pytest.raises(LRSError, match=cause):
        read(tmp_path, name, text)


def test_a_system_message_is_not_left_out_in_silence(tmp_path):
    row = {"prompt": [{"role": "system", "content": "Be brief."}, USER], "answer": 5}
    with pytest.warns(LRSWarning, match="`system`"):
        assert read(tmp_path, "a.jsonl", json.dumps(row)) == [Problem("Q", "5")]


def test_a_last_problem_about_a_sum_is_no_totals_row(tmp_path):
    found = read(tmp_path, "a.csv", "topic,problem,answer\nsum,1+1,2\nsum,2+2,4\ntotal,3-1,2\n,Sum: 1+2,3\n")
    assert [problem.text for problem in found] == ["1+1", "2+2", "3-1", "Sum: 1+2"]


@pytest.mark.parametrize(
    ("delimiter", "written", "answers"),
    [
        (",", ["4 200", "1,250", "1.250"], ["4200", "1,250", "1.250"]),
        (";", ["1 250,5"], ["1250.5"]),
        (";", ["2,5", "1,250", "1.250", "-3,5 kg"], ["2.5", "1.250", "1250", "-3.5 kg"]),
        (";", ["2.5", "1,250", "1.250"], ["2.5", "1,250", "1.250"]),
        (",", ["1,2", r"\pi", "3,5,7"], ["1,2", r"\pi", "3,5,7"]),
        (",", ['="033"', "'033"], ["033", "033"]),
    ],
)
def test_the_whole_file_shows_what_a_comma_or_point_means(tmp_path, delimiter, written, answers):
    text = delimited(["problem", "answer"], [{0: "Q", 1: cell} for cell in written], delimiter=delimiter)
    assert [problem.answer for problem in read(tmp_path, "a.csv", text)] == answers


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-(10**8), 10**8), st.sampled_from(["", "5", "25", "125"])), min_size=1, max_size=3),
    st.sampled_from([*itertools.product(["", " ", "\u00a0", "'"], ".,"), (",", "."), (".", ",")]),
)
def test_a_number_in_any_locale_keeps_its_value_or_is_refused_as_ambiguous(tmp_path_factory, numbers, marks):
    group, point = marks
    cells = [f"{whole:,}".replace(",", group) + (point + rest if rest else "") for whole, rest in numbers]
    text = "problem;answer\n" + "".join(f"Q;{cell}\n" for cell in cells)
    try:
        found = read(tmp_path_factory.mktemp("t"), "a.csv", text)
    except LRSError as error:
        assert "decimal comma" in str(error) and any(re.fullmatch(r"-?\d{1,3}[.,]\d{3}", cell) for cell in cells)
    else:
        assert [as_number(p.answer).value for p in found] == [Fraction(f"{whole}.{rest}0") for whole, rest in numbers]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "problem,solution\nQ,So 5.\n", [Problem("Q", "", "So 5.")]),
        ("a.csv", "instruction,input,output\nAdd.,2 3,So 5.\n", [Problem("Add.\n\n2 3", "", "So 5.")]),
        ("a.jsonl", '{"instruction": "Hi", "instances": [{"input": "", "output": "x"}]}', [Problem("Hi", "")]),
        ("a.jsonl", '{"instruction": "Hi", "instances": [{"input": "you"}]}', [Problem("Hi\n\nyou", "")]),
        ("a.txt", 'Question, if I may\n\n"Hi; you\r\n', [Problem("Question, if I may", ""), Problem('"Hi; you', "")]),
        ("a.txt", "problem\tanswer\nQ\t5\n", [Problem("Q", "5")]),
    ],
)
def test_requests_and_solutions_need_no_answers(tmp_path, name, text, expected):
    assert read(tmp_path, name, text, need_answers=False) == expected


def test_public_instructions_read_as_requests(data):
    requests = read_problems(data / "instructions/seed_tasks.jsonl", need_answers=False)
    assert len(requests) == 175 and 100 < sum("\n\n" in request.text for request in requests) < 175


def test_a_huge_line_is_refused_but_a_long_one_line_array_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("lrs.tasks.formats.MAX_LINE", 100)
    huge = {"problem": "x" * 101, "answer": 1}
    for name, text in {"a.csv": "problem,answer\n" + "x," * 51, "a.jsonl": "\n" + json.dumps(huge)}.items():
        with pytest.raises(LRSError, match="line 2 is longer than the limit of 100"):
            read(tmp_path, name, text)
    with pytest.raises(LRSError, match="record 1 is longer"):
        read(tmp_path, "a.json", json.dumps([huge]))
    assert read(tmp_path, "a.json", json.dumps(ROWS * 5)) == CLEAN * 5


def test_flags_choose_the_columns(cli, tmp_path):
    (tmp_path / "a.csv").write_text("problem,Task,gold,answer\nx,y,1,2\n")
    found = cli("problems", tmp_path / "a.csv", "--problem-column", "task", "--answer-column", "GOLD")
    assert found == [{"problem": "y", "answer": "1"}]


def test_presets_and_dataset_ids_choose_a_split(tmp_path, monkeypatch):
    """The real `datasets` library, on a local folder in place of the Hub."""
    datasets = pytest.importorskip("datasets")
    (tmp_path / "test.jsonl").write_text(LINES)
    (tmp_path / "train.jsonl").write_text(LINES * 2)
    load, asked = datasets.load_dataset, []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *name: asked.append(name) or load(str(tmp_path), cache_dir=tmp_path / ".cache")
    )
    assert read_problems("MATH500") == CLEAN and read_problems("owner/set:main:train") == CLEAN * 2
    assert asked == [(PRESETS["math500"].split(":")[0],), ("owner/set", "main")]
    with pytest.raises(LRSError, match="choose a split"):
        read_problems("owner/set")
    with pytest.raises(LRSError, match="no such file"):
        read_problems("data/missing.jsonl")


def test_problem_key_ignores_form_but_not_content():
    assert problem_key("What is 1.5 + 2 ?") == problem_key("what  is 1.5+2.")
    assert len({problem_key(text) for text in ("1.5 + 2", "15 + 2", "1.5 - 2")}) == 3


@pytest.mark.parametrize(
    "pair",
    [
        ("What is 5!", "What is 5?"),
        ("Is 5! even?", "Is 5 even?"),
        ("Find gcd(1,23).", "Find gcd(12,3)."),
        ("Sort 1 23", "Sort 12 3"),
        ("Find f'(2)", "Find f(2)"),
        ("It is 1:30", "It is 130"),
        ("Plot (1,-2)", "Plot (1-2)"),
    ],
)
def test_punctuation_among_symbols_makes_another_problem_and_stored_keys_still_cover_both(pair):
    assert len(set(map(distinct_key, pair))) == 2 and len(set(map(problem_key, pair))) == 1


def test_a_repeat_may_differ_in_case_spacing_and_sentence_punctuation():
    assert distinct_key("Al has 1.5 + 2, and Bo's gone! How many ?") == distinct_key(
        "al has 1.5+2 and bo 's gone. how many"
    )
