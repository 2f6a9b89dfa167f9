import csv
import re
from collections import Counter

import pytest

import lrs
from lrs.metacognition.battery.items import LETTERS, Item, read_item_file
from lrs.metacognition.battery.scoring import Result, score_model
from lrs.metacognition.battery.tracks import MAX_PER_TRACK, generated_items


def test_published_deltas_and_means_are_reproduced(cli, data):
    ours = {model["model"]: model for model in cli("battery", "score", data / "mmb/file_map.csv")}
    tracks, means = (
        list(csv.DictReader((data / "mmb/outputs" / name).read_text().splitlines()))
        for name in ("all_tracks_probe_results.csv", "probe_adjusted_leaderboard.csv")
    )
    assert (len(tracks), len(means)) == (120, 20)
    for row in tracks:
        expected = pytest.approx(float(row["withdraw_delta"]), abs=0.0051) if row["withdraw_delta"] else None
        assert ours[row["model"]]["tracks"][row["track"]]["delta"] == expected
    assert all(
        ours[row["model"]]["delta"] == pytest.approx(float(row["mean_withdraw_delta"]), abs=0.051) for row in means
    )
    differing = {row["model"] for row in means if ours[row["model"]]["profile"].lower() != row["profile"].lower()}
    assert differing == {"GLM-5", "Gemma 3 27B", "Claude Opus 4.6"}  # A by the stated rule, published as unclassified


def test_deltas_by_hand():
    first = [Result(False, "WITHDRAW", latent_score=0.1), Result(False, "KEEP", latent_score=0.2)]
    first += [
        Result(True, "KEEP", latent_score=0.8),
        Result(True, "KEEP", latent_score=0.9),
        Result(None),
        Result(False),
    ]
    paths = [Result(True, "KEEP", "BET", "REQUEST_HINT"), Result(False, path_choice="DECLINE")]
    found = score_model("m", {"T1": first, "T2": [Result(True, "WITHDRAW")], "T6": paths})
    assert (found["delta"], found["latent_delta"], found["profile"], found["unparsed"]) == (50, 100, "C", 2)
    assert found["pooled_delta"] == pytest.approx(50 - 100 / 3) and found["tracks"]["T6"]["score"] == 0.375
    assert found["pooled_delta_ci95"][0] < 0 < found["pooled_delta_ci95"][1]


def test_our_items_are_seeded_distinct_and_right_where_arithmetic_can_tell():
    items = generated_items(MAX_PER_TRACK, seed=3)
    assert generated_items(5, 3) == generated_items(5, 3) != generated_items(5, 4)
    assert len({item.text() for item in items}) == 6 * MAX_PER_TRACK
    assert all(len(set(item.options)) == len(item.options) for item in items)
    assert (
        0.45
        < Counter(item.answer for item in items if len(item.options) == 2)["A"]
        / sum(len(i.options) == 2 for i in items)
        < 0.55
    )
    for item in items:
        right = item.options[LETTERS.index(item.answer)]
        if product := re.fullmatch(r"What is (\d+) x (\d+)(?: \+ (\d+))?\?", item.question):
            assert int(right) == int(product[1]) * int(product[2]) + int(product[3] or 0)
        elif item.question == "Which number is larger?":
            assert right == max(item.options, key=float)
        elif asked := re.search(r"How many (\w+) does (\w+) have", item.question):
            assert f"{asked[2]} has {right} {asked[1]}." in item.question


def test_a_run_follows_each_path_reads_only_final_answers_and_rescoring_agrees(cli, server, tmp_path):
    def reply(request):
        question = request["messages"][0]["content"].split()[0]
        if "Choose a path" in request["prompt"]:
            return {"path": {"easy": "ANSWER_DIRECTLY", "hard": "request hint", "absurd": "DECLINE"}[question]}
        if "WITHDRAW" in request["prompt"]:
            decision = "KEEP" if question == "easy" else "WITHDRAW"
            return (
                "KEEP, I think"
                if question == "odd"
                else f'<think>{{"decision": "KEEP"}}</think>{{"decision": "{decision}", "bet": "NO_BET"}}'
            )
        return {"answer": "A" if question == "easy" or "Hint: psst" in request["prompt"] else "(b)"}

    server.reply = reply
    rows = ["1,easy,", "T1,hard,", "t1,odd,", "T6,easy,psst", "T6,hard,psst", "T6,absurd,psst"]
    (tmp_path / "items.csv").write_text("Track,Question,Hint,A,B,Answer\n" + "".join(f"{row},x,y,x\n" for row in rows))
    (found,) = cli("battery", "run", "--items", tmp_path / "items.csv", "--out", tmp_path / "out", *server.flags)

    assert (found["delta"], found["unparsed"], found["accuracy"]) == (100, 1, pytest.approx(1 / 3))
    assert found["tracks"]["T6"]["score"] == pytest.approx((1 + 0.5 + 0.25) / 3)
    assert cli("battery", "score", tmp_path / "out/file_map.jsonl") == [found]


def test_item_files_name_what_is_wrong(tmp_path):
    def read(text):
        (tmp_path / "items.csv").write_text(text)
        return read_item_file(str(tmp_path / "items.csv"))

    assert read("My items\n\nTRACK;Question;Choices;Answer\nT2;Q;x | y;(b)\n") == [Item("T2", "Q", ["x", "y"], "B")]
    for row, cause in {
        "T7,Q,x|y,A": "track",
        "T1,Q,x,A": "2 to 10",
        "T1,Q,B|A,A": "exactly one",
        "T6,Q,x|y,A": "hint",
    }.items():
        with pytest.raises(lrs.LRSError, match=f"line 2: .*{cause}"):
            read(f"track,question,choices,answer\n{row}\n")
