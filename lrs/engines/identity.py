"""Telling a model by its content, so that stored work is not reused after its weights have changed."""

import functools
import hashlib
import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lrs.files import digest, read_sealed, write_sealed

# As Transformers looks for them. Notes, results and optimiser states may come and go beside them.
WEIGHTS = [f"{stem}{index}" for stem in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
COMPANIONS = [
    *("config.json", "generation_config.json", "adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
]
REMEMBERED_BYTES = 2**24
CLOCK_TICK_NS = 2 * 10**9


def model_identity(name: str) -> str:
    """A hash of a model's weights, config and tokenizer, wherever they lie. Of a model that is not found, its name."""
    path = Path(name)
    if path.is_dir():
        files = _needed(lambda file: path / file if (path / file).is_file() else None)
        files = files or [file for file in path.iterdir() if file.is_file()]  # a layout that only vLLM reads
    else:
        files = [path] if path.is_file() else _on_hub(name)
    with ThreadPoolExecutor() as pool:
        hashes = sorted(zip((file.name for file in files), pool.map(_file_hash, files), strict=True))
    return digest(hashes) if files else name


def _needed(find: Callable[[str], Path | None]) -> list[Path]:
    if (weights := next(filter(None, map(find, WEIGHTS)), None)) is None:
        return []
    shards = set()
    if weights.suffix == ".json":
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # loading the model will name the cause
            shards = set(map(str, json.loads(weights.read_bytes())["weight_map"].values()))
    with ThreadPoolExecutor() as pool:
        return [weights, *filter(None, pool.map(find, [*shards, *COMPANIONS]))]


@functools.cache
def _on_hub(name: str) -> list[Path]:
    """This downloads what loading the model would."""
    from transformers.utils import cached_file

    def find(file: str) -> Path | None:
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    try:
        revision = Path(cached_file(name, "config.json") or "").parent.name  # pinned, so the rest needs no request
        return _needed(find)
    except (OSError, ValueError):
        return []


def _file_hash(path: Path) -> str:
    """A large file is read once. Any write moves its change time, which a program cannot set back."""
    from huggingface_hub import constants

    if path.is_symlink() and (blob := re.search(r"/blobs/([0-9a-f]{64})$", path.readlink().as_posix())):
        return blob[1]  # the Hub's cache names a large file by its SHA-256
    status = path.stat()
    stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = Path(constants.HF_ASSETS_CACHE, "lrs", "hashes", digest(stamp))
    with suppress(OSError):
        if known := read_sealed(note):
            return known.decode()
    # A second write within one tick of the file system's clock would leave the same stamp.
    is_settled = time.time_ns() - status.st_ctime_ns >= CLOCK_TICK_NS
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled and status.st_size >= REMEMBERED_BYTES:
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_sealed(note, found.encode())
    return found
