"""Checksums of stored work, and a model's identity."""

import hashlib
import os
import shutil

import pytest
from huggingface_hub import constants

from lrs.engines import identity
from lrs.engines.identity import model_identity
from lrs.errors import LRSWarning
from lrs.files import Journal
from tests import tiny


@pytest.mark.filterwarnings("ignore::lrs.errors.LRSWarning")
def test_a_journal_cut_or_flipped_at_any_byte_gives_no_wrong_record_and_can_go_on(tmp_path):
    path, records = tmp_path / "journal.jsonl", {"a": [1, "x\ny"], "b": {"c": 2.5}, "d": None}
    for key, record in records.items():
        Journal(path).add(key, record)
    whole = path.read_bytes()
    for place in range(len(whole)):
        cut, flipped = whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for content, least in ((cut, cut.count(b"\n")), (flipped, 1)):
            path.write_bytes(content)
            Journal(path).add("new", 1)
            found = Journal(path)
            assert (
                found.pop("new") == 1 and least <= len(found) < 3 and all(records[key] == found[key] for key in found)
            )


def test_damage_to_a_journal_is_reported_once(tmp_path, recwarn):
    (tmp_path / "journal.jsonl").write_text('["a", 1]\n')
    assert Journal(tmp_path / "journal.jsonl") == Journal(tmp_path / "journal.jsonl") == {}
    assert [warning.category for warning in recwarn] == [LRSWarning]


@pytest.fixture
def model(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model", max_shard_size="300KB")
    return tmp_path / "model"


def test_weights_are_read_once_and_again_after_a_write_that_keeps_size_and_date(model, tmp_path, monkeypatch):
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file) or file_digest(file, kind))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(identity, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(identity, "CLOCK_TICK_NS", 0)
    before, count = model_identity(str(model)), len(read)
    assert model_identity(str(model)) == before and len(read) == count

    status = (shard := max(model.glob("model-*.safetensors"))).stat()
    while shard.stat().st_ctime_ns == status.st_ctime_ns:
        shard.write_bytes(shard.read_bytes()[:-4] + b"four")
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert model_identity(str(model)) != before and len(read) == count + 1


def test_a_hub_model_is_the_same_as_its_copy_at_any_revision_with_those_weights(model, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--tiny"
    for name in ("refs", "blobs"):
        (repository / name).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in ("a" * 40, "b" * 40):
        (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
        for file in model.iterdir():
            blob = shutil.copy(file, repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
            (snapshot / file.name).symlink_to(blob)
        (repository / "refs/main").write_text(revision)
        identity._on_hub.cache_clear()
        assert model_identity("owner/tiny") == model_identity(str(model))
