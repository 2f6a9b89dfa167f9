"""Stored work is used only if it is whole, and was made from the same model and grader."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch

import lrs
from lrs.engines.hf.engine import HFEngine
from lrs.engines.options import EngineOptions
from lrs.engines.session import Session
from lrs.locks import locked
from lrs.training.store import TraceStore
from tests import tiny
from tests.training.common import SMALL, contents, shards, write_rows

UNGUIDED = [*SMALL, "--guide-passes", 0]


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def zero_states(path):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors | {"states": torch.zeros_like(tensors["states"])}, path)


def swap(path):
    shutil.copy(path.with_name("shard-00000.safetensors"), path)


def nudge(model):
    """Too small a change for the reference states to show."""
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    tensors["lm_head.weight"][5] *= 2
    safetensors.torch.save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.mark.filterwarnings("ignore::lrs.errors.LRSWarning")
@pytest.mark.parametrize(
    ("name", "damage"), [*(("shard-00001", damage) for damage in (cut, flip, zero_states, swap)), ("signature", flip)]
)
def test_train_names_a_damaged_file_and_collect_redoes_it(cli, lab, collected, traces, tmp_path, name, damage):
    damage(traces / f"{name}.safetensors")
    with pytest.raises(SystemExit, match=f"{name}.safetensors is damaged"):
        cli("train", "--traces", traces, *UNGUIDED, "--out", tmp_path / "bundle")
    sound = (traces / "shard-00002.safetensors").stat().st_ino
    cli("collect", *lab.flags, "--out", traces)
    assert contents(traces) == contents(collected) and (traces / "shard-00002.safetensors").stat().st_ino == sound


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(format_version=3), "newer format"),
        (lambda manifest: manifest["settings"].update(shards="4"), "shards must be a whole number"),
        (lambda manifest: manifest["settings"].update(sampling=[]), "damaged"),
        (lambda manifest: manifest["settings"].update(layer=1), "damaged, and 3 more"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(cli, traces, tmp_path, change, cause):
    change(manifest := json.loads((traces / "store.json").read_text()))
    (traces / "store.json").write_text(json.dumps(manifest))
    with pytest.raises(SystemExit, match=cause):
        cli("train", "--traces", traces, *UNGUIDED, "--out", tmp_path / "bundle")


def test_fit_redoes_every_kind_of_damaged_work_and_ends_with_the_same_bundle(cli, lab, fitted, done):
    store = done.with_suffix(".traces")
    patterns = [
        "checkpoints/SAE-*",
        "checkpoints/reward-*",
        "steered-*/shard-*",
        "answers/answers-*",
        "answers/scope-*",
    ]
    damaged = [min(store.glob(pattern)) for pattern in patterns]
    for path, damage in zip(damaged, (cut, flip, flip, flip, flip), strict=True):
        damage(path)
    flip(done / "weights.safetensors")
    with pytest.warns(lrs.LRSWarning) as warned:
        cli("fit", *lab.flags, *SMALL, "--out", done)
    assert all(any(f"{path} is damaged" in str(warning.message) for warning in warned) for path in damaged)
    assert contents(done)["weights.safetensors"] == contents(fitted)["weights.safetensors"]


def test_damaged_text_from_another_engine_is_generated_again(cli, lab, collected, tmp_path, monkeypatch):
    opened, open_engine = [], EngineOptions.open
    monkeypatch.setattr(
        EngineOptions, "open", lambda _, *rest: opened.append(1) or open_engine(EngineOptions(device="cpu"), *rest)
    )
    monkeypatch.setattr(HFEngine, "serves", lambda *arguments: True, raising=False)
    command = ["collect", *lab.flags, "--engine", "vllm", "--out", tmp_path / "traces"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TraceStore, "write", lambda *arguments: 1 / 0)
        cli(*command)
    flip(next(tmp_path.glob("traces/shard-00001/*")))
    with pytest.warns(lrs.LRSWarning, match="shard-00001/.* is damaged"):
        cli(*command)
    assert list(TraceStore(tmp_path / "traces").traces()) == list(TraceStore(collected).traces()) and len(opened) == 2


def test_a_model_and_a_grader_may_move_but_not_change(cli, lab, collected, traces, tmp_path):
    model, grader = shutil.copytree(lab.path, tmp_path / "moved"), Path(shutil.copy(lab.folder / "grader.py", tmp_path))
    named = ["--grader", f"{grader}:has_capitals"]
    collect = ["collect", *lab.flags, "--model", model, *named, "--out", traces]
    train = ["train", "--traces", traces, *SMALL, "--out", tmp_path / "bundle"]
    (model / "notes.json").write_text("{}")
    cli(*collect)
    assert TraceStore(traces).model.id == str(model)

    grader.write_text(grader.read_text().replace("> 2", "> 3"))
    for command, cause in ((collect, "grader_code was"), ([*train, *named], "were graded by")):
        with pytest.raises(SystemExit, match=cause):
            cli(*command)
    nudge(model)
    for command in (collect, train):
        with pytest.raises(SystemExit, match="weights, config or tokenizer"):
            cli(*command, "--grader", lab.grader)
    assert shards(traces) == shards(collected) and not TraceStore(traces).missing()


@pytest.mark.parametrize("command", ["eval", "solve"])
def test_kept_answers_serve_only_the_same_weights(cli, lab, fitted, tmp_path, monkeypatch, command):
    model = shutil.copytree(lab.path, tmp_path / "model")
    problems = ["--problems", lab.folder / "others.jsonl", "--limit", 2, *lab.flags[4:-2]]
    arguments = [command, "--bundle", fitted, "--model", model, *problems, "--out", tmp_path / "out"]
    first = cli(*arguments)
    monkeypatch.setattr(Session, "engine", lambda *arguments: pytest.fail("generates again"))
    assert cli(*arguments) == first
    nudge(model)
    with pytest.raises(pytest.fail.Exception, match="generates again"):
        cli(*arguments)


def test_checkpoints_serve_only_the_shards_that_they_were_trained_on(cli, done, tmp_path):
    store = TraceStore(done.with_suffix(".traces"))
    shard, before = store.read(0), set(store.folder.glob("checkpoints/SAE-*"))
    # The same rows in another order leave the SAE's starting point as it was.
    store.write(0, shard._replace(states=shard.states.index_put((torch.tensor([0, 1]),), shard.states[[1, 0]])))
    cli("train", "--traces", store.folder, *UNGUIDED, "--out", tmp_path / "bundle")
    assert set(store.folder.glob("checkpoints/SAE-*")) > before


@contextmanager
def held_by_another_job(folder):
    with ThreadPoolExecutor(1) as thread:
        thread.submit((lock := locked(folder)).__enter__).result()
        try:
            yield
        finally:
            thread.submit(lock.__exit__, None, None, None).result()


def test_a_second_job_on_a_folder_is_refused(cli, lab, fitted, done, tmp_path):
    store, link = done.with_suffix(".traces"), tmp_path / "link"
    link.symlink_to(store)
    fit, tune = ["fit", *lab.flags, *SMALL, "--out", done], ["tune", "--bundle", done, "--traces", store]
    train, report = ["train", "--traces", store, "--out"], [*lab.flags[2:-2], "--bundle", fitted, "--out", done]
    jobs = {
        store: [fit, tune, ["collect", *lab.flags, "--out", link], [*train, tmp_path / "new"]],
        done: [fit, tune, [*train, done], *([name, *report] for name in ("eval", "solve", "diagnose"))],
    }
    for folder, commands in jobs.items():
        with held_by_another_job(folder):
            for command in commands:
                with pytest.raises(SystemExit, match="in use by another job"):
                    cli(*command)
    with held_by_another_job(done):
        with pytest.raises(lrs.LRSError, match="in use"):
            lrs.save(lrs.load(done), done)
        with pytest.raises(lrs.LRSError, match="in use"):
            lrs.solve("Why?", lrs.Respondent(done, out=done))
    assert contents(done) == contents(fitted) and not list(tmp_path.glob("*.lock"))


def test_a_released_version_1_store_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.saved_model(tmp_path / "tiny")
    store = TraceStore(shutil.copytree(Path(__file__).parents[1] / "released/1/traces", tmp_path / "traces"))
    before, manifest = store.read(0), (store.folder / "store.json").read_bytes()
    rows = [{"problem": trace.problem, "response": trace.response, "label": trace.label} for trace in before.traces]
    states = before.states.clone()
    zero_states(store.path(0))
    assert TraceStore(store.folder).missing() == [0]
    cli("collect", "--model", "tiny", "--labelled", write_rows(tmp_path / "rows.jsonl", rows), "--out", store.folder)
    after = TraceStore(store.folder).read(0)
    assert after.traces == before.traces and torch.allclose(after.states, states, rtol=0.02, atol=0.02)
    assert (store.folder / "store.json").read_bytes() == manifest


def test_a_version_1_store_trains_the_same_network(cli, lab, fitted, traces, tmp_path):
    settings = TraceStore(traces).settings
    del settings["model_files"], settings["grader_code"]
    (traces / "store.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    (traces / "signature.safetensors").unlink()
    for path in traces.glob("shard-*"):
        path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes())))

    cli("train", "--traces", traces, "--grader", lab.grader, *SMALL, "--device", "cpu", "--out", tmp_path / "bundle")

    bundle = lrs.load(tmp_path / "bundle")
    assert bundle.network.digest() == lrs.load(fitted).network.digest() and bundle.signature is None
