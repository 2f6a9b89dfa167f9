"""What a job says while it runs, and when `fit` gives up."""

import re

import pytest

import lrs
from lrs import progress
from lrs.cli.main import main
from lrs.engines.protocol import Sampling
from lrs.engines.session import Session
from tests import tiny
from tests.jobs.test_python import QUICK, rows_of


@pytest.mark.parametrize("flags", [[], ["--recipe", "paper", "--layers", 1, 2, "--voting", "both"]])
def test_fit_counts_its_stages_fills_its_bars_and_names_the_next_command(lab, tmp_path, flags, capfd, monkeypatch):
    bars, bar = [], progress.bar
    monkeypatch.setattr(progress, "bar", lambda *given, **more: bars.append(bar(*given, **more)) or bars[-1])
    few = ["--latents", 8, "--voting-problems", 4]
    main([*map(str, ["fit", *lab.flags, *few, *flags, "--out", tmp_path / "my bundle"])])

    out, said = capfd.readouterr()
    stages = [tuple(map(int, pair)) for pair in re.findall(r"stage (\d+) of (\d+)", said)]
    assert stages == [(number + 1, len(stages)) for number in range(len(stages))]
    assert said.index("base accuracy") < said.index("stage 2 of")
    assert all(bar.n == bar.total for bar in bars if bar.unit == "answer") and bars
    verdict, following = out.splitlines()[-2:]
    assert verdict.startswith("steering: ") and following.startswith(f"next: lrs eval --bundle '{tmp_path}/my bundle'")


def test_answers_are_counted_as_they_finish_within_a_batch(lab):
    counts, chats = [], [tiny.bundle(lab.model).prompt.chat(row["problem"]) for row in rows_of(lab)[:30]]
    with Session(lab.path) as session:
        lengths = [group[0].tokens for group in session.engine().generate(chats, Sampling(40), None, counts.append)]
    assert counts[1:] == [lengths.count(length) for length in range(1, max(lengths) + 1)] and len(set(lengths)) > 5


@pytest.mark.parametrize(
    ("how", "advice"),
    [
        ({"grader": lambda *pair: True, "max_tokens": 400}, "harder problems"),
        ({"grader": lambda *pair: False}, "easier problems"),
        ({"max_tokens": 1}, "Raise `max_tokens`"),
        ({"grader": "choice"}, "`instruction`"),
    ],
)
def test_a_hopeless_fit_stops_at_the_sample_and_leaves_nothing(lab, tmp_path, how, advice):
    rows = [row | {"answer": "B"} for row in rows_of(lab)]
    with pytest.raises(lrs.LRSError, match=advice):
        lrs.fit(lab.path, rows, out=tmp_path / "bundle", **QUICK | how)
    assert not list(tmp_path.iterdir())


def test_the_sample_can_be_skipped(lab):
    with pytest.raises(lrs.LRSError, match="every trace is wrong"):
        lrs.fit(lab.path, rows_of(lab), max_tokens=1, sample_size=0)
