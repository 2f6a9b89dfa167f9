import json

from lrs.tasks.grading import Grade, Grader
from lrs.tasks.responses import LabelledTrace, grade_table, read_traces


def test_labels_as_people_write_them_and_unfinished_replies(tmp_path):
    rows = ["Q;R;0,5;", "Q;R;25%;stop", "Q;R;Incorrect;", "Q;R;1;abort", "Q;<think>R;1;", "Total;;3,75;"]
    (tmp_path / "a.csv").write_text("\n".join(["problem;response;label;finish_reason", *rows]))
    assert [trace.grade for trace in read_traces(str(tmp_path / "a.csv"), Grader())] == [
        *map(Grade.of, (0.5, 0.25, 0)),
        *[Grade("truncated")] * 2,
    ]


def test_chats_hold_the_problem_and_the_response(tmp_path):
    user, reply = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is 5."}
    rows = [{"messages": [user, reply]}, {"prompt": [user], "completion": [reply]}]
    path = tmp_path / "a.json"
    path.write_text(json.dumps([row | {"reward_model": {"ground_truth": 5}} for row in rows]))
    assert read_traces(str(path), Grader()) == [LabelledTrace("Q", "It is 5.", Grade.of(1, "5"))] * 2
    assert grade_table(str(path), Grader()) == [Grade.of(1, "5")] * 2
