"""Crashes, full disks, changed settings and several ranks."""

import errno
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import lrs
from lrs.training.store import TraceStore
from tests.training.common import SMALL, shards

# Runs `lrs`, and sends itself SIGKILL halfway through the first write to a path that matches.
KILLED = """
import os, re, signal, sys
import lrs.files
from lrs.cli.main import main

write, add = lrs.files._write_synced, lrs.files.Journal.add

def write_then_die(path, content):
    is_last = re.search(sys.argv[1], str(path)) and not seen.append(path) and len(seen) == int(sys.argv[2])
    write(path, content[: len(content) // 2] if is_last else content)
    if is_last:
        os.kill(os.getpid(), signal.SIGKILL)

def add_then_die(journal, key, record):
    add(journal, key, record)
    write_then_die(journal._path, journal._path.read_bytes())

seen = []
lrs.files._write_synced, lrs.files.Journal.add = write_then_die, add_then_die
main(sys.argv[3:])
"""


def test_kill_9_in_each_stage_loses_no_shard_and_gives_the_same_bundle(cli, lab, tmp_path):
    cli("fit", *lab.flags, *SMALL, "--guide-passes", 40, "--out", tmp_path / "unbroken")
    command = [*map(str, ["fit", *lab.flags, *SMALL, "--guide-passes", 40, "--out", tmp_path / "broken"])]
    store, finished = tmp_path / "broken.traces", {}
    for stage, write in (
        ("shard-", 3),
        ("SAE-", 4),
        ("guide-", 2),
        ("reward-model-", 2),
        ("answers/", 3),
        ("weights", 1),
    ):
        killed = subprocess.run([sys.executable, "-c", KILLED, stage, str(write), *command], capture_output=True)
        assert killed.returncode == -signal.SIGKILL, (stage, killed.stderr[-2000:])
        now = {path: path.stat().st_mtime_ns for path in store.rglob("shard-*.safetensors")}
        assert finished.items() <= now.items() and len(now) >= 2 and not (tmp_path / "broken").exists()
        finished = now

    cli(*command)

    for name in ("config.json", "weights.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.lock")]


def test_a_write_that_fails_midway_loses_no_shard(cli, lab, collected, traces):
    """A file size limit makes the kernel refuse the write, as a full disk does."""
    TraceStore(traces).path(2).unlink()
    before, limits = shards(traces), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=f"{os.strerror(errno.EFBIG)}.*shard-00002"):
            cli("collect", *lab.flags, "--out", traces)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shards(traces) == before and not list(traces.glob("*.partial"))
    with pytest.raises(SystemExit, match="lacks 1 of its 4 shards"):
        cli("train", "--traces", traces, "--out", traces.parent / "bundle")
    cli("collect", *lab.flags, "--out", traces)
    assert shards(traces) == shards(collected)


def test_a_job_too_big_for_the_disk_is_refused_at_once(cli, lab, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit, match="may not fit"):
        cli("collect", *lab.flags, "--out", tmp_path / "traces")


@pytest.mark.parametrize(("flags", "cause"), [(["--layer", 1], "layer was 2"), (["--system", "Hi"], "prompt was")])
def test_a_rerun_with_other_settings_mixes_nothing(cli, lab, collected, traces, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        cli("collect", *lab.flags, *flags, "--out", traces)
    assert shards(traces) == shards(collected)


def test_two_ranks_collect_each_problem_once_and_train_the_same_sae(cli, lab, collected, traces, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, *launch, "-m", "lrs", "fit", *lab.flags, *SMALL, "--out", tmp_path / "two", "--json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    cli("train", "--traces", traces, "--grader", lab.grader, *SMALL, "--device", "cpu", "--out", tmp_path / "one")

    assert json.loads(done.stdout)["bundle"] == str(tmp_path / "two")
    assert shards(tmp_path / "two.traces") == shards(collected)
    one, two = (lrs.load(tmp_path / name).network for name in ("one", "two"))
    assert torch.allclose(one.sae.encoder, two.sae.encoder, atol=1e-4)
    assert torch.allclose(one.directions, two.directions, atol=1e-3)
