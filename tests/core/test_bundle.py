import json
import math
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch

import lrs
from lrs.core.bundle import Bundle, ModelInfo
from lrs.core.bundle_files import SHIPPED
from lrs.core.prompt import PromptStyle
from lrs.core.trace import Scorer
from tests.synthetic import default_network, paper_network, sparse_network

MODEL = ModelInfo("owner/model", "llama", 48, 4)


@pytest.fixture
def bundle():
    network = default_network(48, 9, 12)
    return Bundle(MODEL, 2, replace(network, directions=network.sae.decoder * 2), seen_problems=frozenset({-5, 2**62}))


@pytest.fixture
def folder(bundle, tmp_path):
    lrs.save(bundle, tmp_path / "bundle")
    return tmp_path / "bundle"


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_both_recipes_survive_saving(bundle, tmp_path):
    paper = Bundle(
        MODEL, 0, paper_network(48)[0], lrs.Settings(steps=3), Scorer(0.5, 1, -1), PromptStyle("<b>|`", None, True)
    )
    for original in (bundle, paper):
        lrs.save(original, tmp_path)
        loaded = lrs.load(tmp_path)
        assert loaded.network.description() == original.network.description()
        assert loaded.network.digest() == original.network.digest()
        apart = dict.fromkeys(("network", "name", "folder"))
        assert vars(loaded) | apart == vars(original) | apart
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "config.json", "weights.safetensors"]


def test_an_older_release_refuses_sparse_codes_and_still_reads_the_rest(folder, tmp_path, monkeypatch):
    lrs.save(Bundle(MODEL, 2, sparse_network(48, 9, 12, most_active=3)), tmp_path / "sparse")
    assert lrs.load(tmp_path / "sparse").network.sae.most_active == 3
    monkeypatch.setattr("lrs.core.bundle_files.FORMAT_VERSION", 2)
    assert lrs.load(folder).network.sae.most_active is None
    assert "most_active" not in (folder / "config.json").read_text()
    with pytest.raises(lrs.LRSError, match=r"version 3.*Upgrade"):
        lrs.load(tmp_path / "sparse")


def test_an_older_release_refuses_a_token_gate(bundle, folder, monkeypatch):
    assert "least_gradient" not in (folder / "config.json").read_text()
    lrs.save(replace(bundle, network=replace(bundle.network, least_gradient=0.25)), folder)
    assert lrs.load(folder).network.least_gradient == 0.25
    monkeypatch.setattr("lrs.core.bundle_files.FORMAT_VERSION", 2)
    with pytest.raises(lrs.LRSError, match=r"version 3.*Upgrade"):
        lrs.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config.update(format_version=4), "version 4.*Upgrade"),
        (lambda config: config["sae"].update(most_active=0), "most_active must be .* at least 1"),
        (lambda config: config["sae"].update(most_active=2.5), "sae.most_active must be a whole number"),
        (lambda config: config.update(layer=4), "layer 4 is out of range"),
        (lambda config: config.update(validation=None), "validation must be an object; got null"),
        (lambda config: config.update(validation={"steering": {}}), "validation.steering lacks 'verdict'"),
        (lambda config: config.update(training={"loss": math.nan}), "damaged"),
        (lambda config: config["sae"].pop("unit_norm"), "sae lacks 'unit_norm'"),
        (lambda config: config.pop("sae"), "damaged.*lacks 'sae'"),
        (lambda config: config["settings"].update(step_size=math.nan), "step_size must be a finite number"),
        (lambda config: config["model"].update(hidden_size=64), "has shape"),
        (lambda config: config["reward"]["layers"][0].update(activation="tanh"), "unknown activation"),
        (lambda config: config["step"].update(gradient_floor=0), "gradient_floor"),
        (lambda config: config["step"].update(least_gradient=-1), "least_gradient"),
        (lambda config: config["score"].update(bias=math.inf), "must be finite"),
    ],
)
def test_a_wrong_config_gets_one_clear_error(folder, change, cause):
    edit(folder, change)
    with pytest.raises(lrs.LRSError, match=cause):
        lrs.load(folder)


@pytest.mark.parametrize("name", ["config.json", "weights.safetensors"])
def test_a_cut_flipped_or_missing_file_is_damage(folder, name):
    content = (folder / name).read_bytes()
    for damaged in (content[:-20], content[:-2] + b"\xff" + content[-1:], None):
        (folder / name).write_bytes(damaged) if damaged else (folder / name).unlink()
        with pytest.raises(lrs.LRSError, match="damaged"):
            lrs.load(folder)


def test_weights_that_are_not_finite_are_refused(bundle):
    with pytest.raises(lrs.LRSError, match="not finite"):
        replace(bundle, network=replace(bundle.network, directions=torch.full((9, 48), math.nan)))


@pytest.mark.parametrize(
    "change",
    [
        {"step_size": math.inf},
        {"step_size": "1"},
        {"steps": 0},
        {"steps": True},
        {"reward_threshold": math.nan},
        {"alpha": 1},
    ],
)
def test_bad_settings_are_refused_by_name(bundle, change):
    with pytest.raises(lrs.LRSError, match=next(iter(change))):
        bundle.with_settings(**change)


def fields(value, path=()):
    yield path, value
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from fields(inner, (*path, key))


def test_a_field_of_another_type_is_refused_unless_nothing_reads_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/1/bundle", tmp_path / "bundle")
    text, accepted = (folder / "config.json").read_text(), set()
    for path, value in list(fields(json.loads(text)))[1:]:
        for wrong in (other for other in (None, "1", True, [], {}) if type(other) is not type(value)):
            config = parent = json.loads(text)
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = wrong
            (folder / "config.json").write_text(json.dumps(config))
            try:
                lrs.load(folder)
                accepted.add(path[-1] if path[-1] in ("signal_used", "candidates") else (path[-1], wrong))
            except lrs.LRSError as error:
                assert str(path[0]) in str(error)
    nullable = {("system", None), ("instruction", "1"), ("thinking", True), ("auroc", None)}
    assert accepted == nullable | {"signal_used", "candidates"}


class Crash(BaseException):
    pass


@pytest.mark.parametrize("failure", [Crash(), OSError(28, "No space left on device")])
def test_a_save_that_stops_at_any_step_leaves_the_old_bundle_or_the_new_one(bundle, tmp_path, monkeypatch, failure):
    new, found = replace(bundle, layer=1, network=default_network(48, 9, 12, seed=1)), []
    whole = {(either.layer, either.network.digest()) for either in (bundle, new)}

    def save_until(last, bundle, folder):
        """Whether the save ended. After a crash, nothing more reaches the disk."""
        steps = count()

        def failing(call):
            def step(*arguments, **options):
                done = next(steps)
                if done == last or (done > last and isinstance(failure, Crash)):
                    raise failure
                return call(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace", "rmdir", "mkdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            with suppress(type(failure)):
                lrs.save(bundle, folder)
        return next(steps) <= last

    for last in count():
        lrs.save(bundle, folder := tmp_path / f"old-{last}")
        (folder / "notes.txt").write_text("mine")
        has_ended = save_until(last, new, folder)
        found.append((lrs.load(folder).layer, lrs.load(folder).network.digest()))
        save_until(last, bundle, folder)
        assert {found[-1], (lrs.load(folder).layer, lrs.load(folder).network.digest())} <= whole
        lrs.save(bundle, folder)
        assert sorted(os.listdir(folder)) == ["README.md", "config.json", "notes.txt", "weights.safetensors"]
        save_until(last, new, fresh := tmp_path / f"new-{last}")
        assert not fresh.exists() or lrs.load(fresh).layer == 1
        if has_ended:
            break
    assert set(found[:-1]) == whole


def test_another_programs_files_and_a_newer_bundle_are_not_written_over(bundle, folder):
    edit(folder, lambda config: config.update(format_version=4))
    with pytest.raises(lrs.LRSError, match="version 4"):
        lrs.save(bundle, folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(lrs.LRSError, match="not a bundle's"):
        lrs.save(bundle, folder)


def test_a_mistyped_folder_is_not_reported_as_a_hub_error(monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("a long story")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(lrs.LRSError, match="'runs/bundel': no such folder, and not on the Hub"):
        lrs.load("runs/bundel")


def test_saving_again_renews_the_card_and_keeps_the_sections_that_a_user_added(bundle, folder):
    card, notes = folder / "README.md", "\n## Data\n\nOur own, with thanks to Zoë.\n"
    card.write_text(card.read_text() + notes, "utf-8")
    for _ in range(2):
        lrs.save(bundle.with_settings(steps=7), folder)
    text = card.read_text("utf-8")
    assert text.endswith(notes) and text.count("## Data") == text.count("| steps |") == 1 and "| steps | `7`" in text


def test_loading_says_the_verdict(bundle, tmp_path, caplog):
    figures = {"verdict": "harmful", "gain": -0.05, "problems": 400, "p": 0.001}
    lrs.save(replace(bundle.with_settings(mode="score"), validation={"steering": figures}), tmp_path)
    lrs.load(tmp_path)
    assert "harmful (-5.0 points on 400 validation problems, p = 0.001); its default mode is score" in caplog.text


def test_shipped_bundles_open_by_name_and_are_small():
    assert lrs.load("smollm2-360m").model.id == "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert sum(path.stat().st_size for path in (SHIPPED / "smollm2-360m").iterdir()) <= 5_000_000
    with pytest.raises(lrs.LRSError, match=r"no bundle 'smol'.*smollm2-360m"):
        lrs.load("smol")
