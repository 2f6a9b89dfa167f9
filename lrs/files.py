"""Writes that a crash or a full disk cannot leave half done, and reads that notice damage."""

import glob
import hashlib
import json
import os
import shutil
import threading
import uuid
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lrs.errors import LRSWarning

PARTIAL, COMMITTED = ".partial", ".committed"


def _write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _staging_path(path: Path) -> Path:
    """A fresh name beside `path`. What a killed writer left there is cleared first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.????????{PARTIAL}"):
        shutil.rmtree(abandoned) if abandoned.is_dir() else abandoned.unlink()
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def write_file(path: Path, content: bytes) -> None:
    staged = _staging_path(path)
    try:
        _write_synced(staged, content)
        staged.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        staged.unlink(missing_ok=True)


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    write_file(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write all of `files` or none, as `read_folder` sees them. Other files in an existing folder stay.

    One rename commits them to a hidden folder inside it, from which they then move out one by one.
    """
    folder = folder.resolve()
    target = folder / COMMITTED if folder.is_dir() else folder
    settle(folder)
    staged = _staging_path(target)
    try:
        staged.mkdir()
        for name, content in files.items():
            _write_synced(staged / name, content)
        staged.rename(target)
        settle(folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def settle(folder: Path) -> None:
    """Move the files of a committed write into place."""
    if (committed := folder / COMMITTED).is_dir() and not committed.is_symlink():
        for path in committed.iterdir():
            path.replace(folder / path.name)
        committed.rmdir()


def read_folder(folder: Path, name: str) -> bytes:
    """A file as the last committed write left it."""
    try:
        return (folder / COMMITTED / name).read_bytes()
    except FileNotFoundError:
        return (folder / name).read_bytes()


def digest(job: Any) -> str:
    """A name for whatever JSON value a stored result depends on."""
    return hashlib.sha256(json.dumps(job).encode()).hexdigest()[:24]


def _sealed(content: bytes, path: Path) -> bytes:
    """Framed with a checksum, which covers the file's name too. JSON stays JSON."""
    hasher = hashlib.sha256(os.fsencode(path.name))
    hasher.update(content)
    return b'["%s",%s]' % (hasher.hexdigest().encode(), content)


def _unsealed(sealed: bytes, path: Path) -> bytes | None:
    content = sealed.partition(b",")[2][:-1]
    return content if _sealed(content, path) == sealed else None


def warn_of_damage(path: Path) -> None:
    warnings.warn(f"{path} is damaged, so that work is done again", LRSWarning, stacklevel=2)


def write_sealed(path: Path, content: bytes) -> None:
    write_file(path, _sealed(content, path))


def read_sealed(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    if not path.exists():
        return None
    if (content := _unsealed(path.read_bytes(), path)) is None:
        warn_of_damage(path)
    return content


class Journal(dict[str, Any]):
    """Records by key, each appended to a file as it is added. Without a path, they are only held."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._turn = path, threading.Lock()
        if path is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        *lines, unfinished = path.read_bytes().split(b"\n")  # a crash may have cut the last line short
        sound = [content for line in lines if (content := _unsealed(line, path))]
        self.update(map(json.loads, sound))
        if len(sound) < len(lines):
            warn_of_damage(path)
        if len(sound) < len(lines) or unfinished:
            write_file(path, b"".join(_sealed(content, path) + b"\n" for content in sound))

    def add(self, key: str, record: Any) -> None:
        with self._turn:
            self[key] = record
            if self._path:
                with self._path.open("ab") as file:
                    file.write(_sealed(json.dumps([key, record]).encode(), self._path) + b"\n")
