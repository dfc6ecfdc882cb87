"""The cache of tokenized data. It is bounded in size, and the entry that was used longest ago goes first."""

from __future__ import annotations

import fcntl
import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import explained, read_json, write_json
from uniorch.core.host.folders import cache_folder

LIMIT_VARIABLE = "UNIORCH_DATA_CACHE_GB"
DEFAULT_LIMIT_GB = 20
MAX_ENTRIES = 1000
MAX_NOTES = 10_000

# A smaller file is read sooner than a note about it. One that was just written may change within its clock's tick.
_NOTED_BYTES = 4 << 20
_SETTLED_SECONDS = 2.0


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tokens_folder() -> Path:
    return (cache_folder() / "tokens").absolute()


def recall(subject: Any) -> dict[str, Any] | None:
    """What ``note`` was last told about ``subject``."""
    with suppress(InputError):
        return read_json(tokens_folder() / ".notes" / digest_of(subject))
    return None


def note(subject: Any, facts: dict[str, Any]) -> None:
    """Keeps what was slow to find out, if the cache can be written."""
    with suppress(OSError):
        tokens_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := tokens_folder() / ".notes").mkdir(exist_ok=True)
        write_json(folder / digest_of(subject), facts)


def known_digest(path: Path) -> str | None:
    """The file's digest, if it has not changed since that was computed."""
    if path.stat().st_size < _NOTED_BYTES:
        return None
    noted = recall(str(path))
    return noted["digest"] if noted and noted.get("state") == _state(path) else None


def file_digest(path: Path, advance: Callable[[], None] | None = None) -> str:
    """The SHA-256 of the file's content, which is read only if it has changed."""
    with explained(path):
        if known := known_digest(path):
            return known
        status, state = path.stat(), _state(path)
        settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        digest = content_digest(path, advance)
    if settled and status.st_size >= _NOTED_BYTES:
        note(str(path), {"state": state, "digest": digest})
    return digest


def content_digest(path: Path, advance: Callable[[], None] | None = None) -> str:
    """``advance`` is called after each block."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            if advance:
                advance()
    return digest.hexdigest()


def _state(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def limit_bytes(variable: str, default_gb: int) -> float:
    written = os.environ.get(variable) or str(default_gb)
    try:
        limit = float(written) * (1 << 30)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"{variable}: '{written:.40}' is not a size; give a number of GiB, such as 50")
    return limit


class TokenCache:
    """A folder for each key. Whoever makes, reads or removes one holds its lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes(LIMIT_VARIABLE, DEFAULT_LIMIT_GB)

    def is_writable(self) -> bool:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(self._folder, os.W_OK | os.X_OK)

    @contextmanager
    def entry(self, key: str, *, spare: bool = False) -> Iterator[Path]:
        """The key's folder, which may be empty. With ``spare`` it outlasts this use even if it exceeds the limit."""
        folder = self._folder / key
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder, wait=True) as held:
                if held:  # Otherwise it was evicted while we waited.
                    os.utime(folder)
                    self._evict()
                    yield folder
                    if spare:
                        self._evict()
                        return
                    break
        self._evict()

    def _evict(self) -> None:
        with suppress(OSError):
            for path in newest_first(self._folder / ".notes")[MAX_NOTES:]:
                path.unlink()
        kept_bytes = 0
        for count, folder in enumerate(newest_first(self._folder)):
            with suppress(OSError):
                size = sum({(each := file.stat()).st_ino: each.st_size for file in folder.rglob("*")}.values())
                if kept_bytes + size > self._limit_bytes or count >= MAX_ENTRIES:
                    with locked(folder, wait=False) as held:
                        if held:
                            shutil.rmtree(folder)
                            continue
                kept_bytes += size


def newest_first(folder: Path) -> list[Path]:
    times = {}
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


@contextmanager
def locked(folder: Path, *, wait: bool, while_waiting: Callable[[], None] | None = None) -> Iterator[bool]:
    """Yields whether we hold the lock of the folder that now has this name."""
    try:
        file = (lock := folder / ".lock").open("ab")
    except FileNotFoundError:
        yield False
        return
    with file:
        try:
            while while_waiting and not _try_lock(file.fileno()):
                while_waiting()
                time.sleep(0.05)
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(file.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        except OSError:
            held = True  # Some cluster file systems are mounted without locks.
        yield held


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
