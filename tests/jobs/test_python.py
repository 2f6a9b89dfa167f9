"""`lrs.fit`, `tune`, `evaluate` and `grade`, called as a notebook would."""

import copy
import json
import re
import runpy
from pathlib import Path

import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedModel

import lrs
from tests import tiny

QUICK = {"max_tokens": 40, "latents": 16}


def has_capitals(text, answer):
    return sum(map(str.isupper, text)) > 2


def rows_of(lab, name="problems"):
    return [json.loads(line) for line in (lab.folder / f"{name}.jsonl").read_text().splitlines()]


@pytest.fixture
def loads(monkeypatch):
    """The name of each model that Transformers loads."""
    names, load = [], PreTrainedModel.from_pretrained.__func__
    counted = classmethod(lambda kind, name, *rest, **more: names.append(name) or load(kind, name, *rest, **more))
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", counted)
    return names


def test_a_loaded_model_and_a_list_give_the_commands_results_and_each_command_loads_once(cli, lab, loads, tmp_path):
    printed = cli("fit", *lab.flags, "--latents", 16, "--out", tmp_path / "bundle")
    figures = cli("eval", "--bundle", tmp_path / "bundle", *lab.flags[2:-2], "--problems", lab.folder / "others.jsonl")
    assert len(loads) == 2

    model = copy.deepcopy(lab.model).train().requires_grad_()
    weights, chance = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    own = {"tokenizer": tiny.tokenizer(), "grader": has_capitals}
    bundle = lrs.fit(model, rows_of(lab), shard_size=20, **own, **QUICK)
    report = lrs.evaluate(bundle, pandas.DataFrame(rows_of(lab, "others")), model=model, max_tokens=40, **own)

    assert bundle.network.digest() == lrs.load(tmp_path / "bundle").network.digest() and len(loads) == 2
    assert json.loads(json.dumps(bundle.validation)) == printed["validation"] and bundle.verdict() in str(bundle)
    assert json.loads(json.dumps(report.to_dict()["arms"])) == figures["arms"]
    assert report.arms["steered"].gain == figures["arms"]["steered"]["gain"] and report.arms["base"].gain is None
    assert "random" in str(report) and report._repr_html_().startswith("<iframe")
    assert all(module.training for module in model.modules()) and all(p.requires_grad for p in model.parameters())
    assert all(torch.equal(weights[name], weight) for name, weight in model.state_dict().items())
    assert torch.equal(chance, torch.get_rng_state())


def test_tune_writes_only_where_it_is_told(lab, tmp_path):
    lrs.save(tiny.gated(lab.model, tiny.bundle(lab.model)), folder := tmp_path / "bundle")
    how = {"grader": has_capitals, "max_tokens": 20, "voting": "none"}
    assert lrs.tune(lrs.load(folder), rows_of(lab)[:8], **how).steering and not lrs.load(folder).steering
    assert lrs.tune(folder, rows_of(lab)[:8], **how).steering["gain"] == lrs.load(folder).steering["gain"]


def test_kept_answers_do_not_outlive_a_change_to_a_loaded_model(lab, tmp_path):
    model, bundle = copy.deepcopy(lab.model), tiny.bundle(lab.model)

    def tokens():
        how = {"tokenizer": tiny.tokenizer(), "arms": "base", "max_tokens": 30, "out": tmp_path}
        return lrs.evaluate(bundle, rows_of(lab)[:8], model=model, **how).arms["base"].tokens

    before = tokens()
    model.lm_head.weight.data[tiny.EOS] = 0
    assert tokens() != before


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda lab: lrs.fit(lab.path), "`problems` or `labelled`"),
        (lambda lab: lrs.fit(lab.path, [{"text_": "1+1?", "answer": 2}]), "the list: record 1: .* `problem_column`"),
        (lambda lab: lrs.fit(lab.path, rows_of(lab), layer=1, layers=[2]), "`layer` or `layers`"),
        (lambda lab: lrs.fit(lab.path, rows_of(lab), max_new_tokens=5), "unknown argument 'max_new_tokens'"),
        (lambda lab: lrs.fit(lab.path, []), "the list has no rows"),
        (lambda lab: lrs.fit(lab.model, rows_of(lab), engine="vllm"), "drop `engine`"),
        (lambda lab: lrs.evaluate(tiny.bundle(lab.model), rows_of(lab), arms=["few-shot"]), "needs `examples`"),
        (lambda lab: lrs.tune(tiny.bundle(lab.model)), "`problems` or `traces`"),
        (lambda lab: lrs.grade(["1", "2"], "12"), "`answer` must be a list"),
    ],
)
def test_errors_name_arguments(lab, call, named):
    with pytest.raises(lrs.LRSError, match=named) as raised:
        call(lab)
    assert "--" not in str(raised.value)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4))
def test_grade_gives_the_same_for_one_response_for_lists_and_for_rows(pairs):
    rows = [{"response": f"So it is {said}.", "answer": gold} for said, gold in pairs]
    alone = [lrs.grade(row["response"], row["answer"]) for row in rows]
    assert [grade.correct for grade in alone] == [said == gold for said, gold in pairs]
    assert alone == lrs.grade(rows) == lrs.grade(*zip(*(row.values() for row in rows), strict=True))


@pytest.mark.slow
def test_the_example_fits_evaluates_and_steers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = Path(__file__).parents[2] / "examples/fit_evaluate_steer.py"
    found = runpy.run_path(example)
    assert found["report"].arms["steered"].p < 0.01 and found["report"].arms["steered"].gain > 0
    assert re.search(r"= 42\b", capsys.readouterr().out) and len(example.read_text().splitlines()) < 25
