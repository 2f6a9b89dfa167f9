"""Starting real vLLM processes on a CPU, on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
MODEL_FACTS = ROOT / ".pytest_cache" / "vllm-models"
"""vLLM starts a whole process to learn each model class's facts, and caches them by a hash of its source"""
BLOCK, CHUNK = 32, 24
# Room for six blocks, so that a few requests at once force preemption.
ENGINE = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_seqs": 16,
    "max_num_batched_tokens": CHUNK,
    "block_size": BLOCK,
    "num_gpu_blocks_override": 13,
    "compilation_config": {"custom_ops": ["none"]},
}


def environment(folder, like_gpu=False, **extra):
    """The shim is found as a plugin through a metadata folder that only these processes have on their path."""
    metadata = Path(folder) / "shim" / "cpu_shim-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-shim\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_shim = tests.vllm.cpu_shim:register\n")
    if not (facts := Path(folder) / "cache" / "modelinfos").is_symlink():
        MODEL_FACTS.mkdir(parents=True, exist_ok=True)
        facts.parent.mkdir(exist_ok=True)
        facts.symlink_to(MODEL_FACTS)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels"), str(metadata.parent)]),
        "SHIM_LIKE_GPU": "1" if like_gpu else "",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "VLLM_CACHE_ROOT": str(Path(folder) / "cache"),
        **extra,
    }


@contextmanager
def process_group(command, env, log):
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve(model, folder, *flags, **env):
    """`vllm serve`; yields its address. Its log is `server-PORT.log` in `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", str(model), "--served-model-name", "tiny"]
    for name, value in (ENGINE | {"host": "127.0.0.1", "port": port}).items():
        command += ["--" + name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else str(value)]
    url, log = f"http://127.0.0.1:{port}", Path(folder) / f"server-{port}.log"
    with process_group([*command, *flags], environment(folder, **env), log) as process:
        deadline = time.monotonic() + 400
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health").is_success:
                    break
            time.sleep(0.5)
        yield url


def run_offline(folder, scenario, *arguments, **env):
    """Run a function of `tests.vllm.scenarios` in a process of its own, and return its result."""
    result, log = Path(folder) / "result.json", Path(folder) / "offline.log"
    command = [sys.executable, "-m", "tests.vllm.scenarios", scenario, json.dumps(arguments), str(result)]
    with process_group(command, environment(folder, **env), log) as process:
        assert process.wait(500) == 0, log.read_text()[-6000:]
    return json.loads(result.read_text())
