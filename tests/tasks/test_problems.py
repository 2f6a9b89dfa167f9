import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrs.errors import LRSError
from lrs.tasks.problems import PRESETS, Problem, problem_key, read_problems

CLEAN = [Problem('One, two; "three"?', "033"), Problem("Café\nprices?", "2.50")]
ROWS = [{"problem": problem.text, "answer": problem.answer} for problem in CLEAN]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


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
        ("a.jsonl", '{"problem": "x", "answer": [1]}', "line 1: expected text"),
        ("a.jsonl", '{"problem": "x", "prompt": "y", "answer": 1}', "problem and prompt differ.*--problem-column"),
        ("a.jsonl", '{"question": "x", "choices": ["a", "b"], "answer": 1}', "a choice's letter or text"),
        ("a.csv", "problem,answer\nx,1\n\nOne, two?,3\n", "line 4: it has more cells"),
        ("a.csv", 'problem,answer\nx,1\n"open,2\ny,3\n', "line 3: a quotation mark"),
        ("a.csv", "problem;answer\nx;1,250\n", "line 2: .*decimal comma"),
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
