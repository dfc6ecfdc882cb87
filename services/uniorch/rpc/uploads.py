"""Files that arrive in pieces, kept by team and content. The head and the agents store them alike."""

from __future__ import annotations

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from uniorch.core.caller import TEAM_NAME
from uniorch.core.errors import InputError, LimitError, UniOrchError
from uniorch.core.formats import archive
from uniorch.core.formats.files import sync
from uniorch.core.formats.units import format_bytes
from uniorch.rpc.tasks import Lanes
from uniorch.v1 import job_pb2

CHUNK_BYTES = 2 << 20
MAX_TEAM_BYTES = 4 << 30
MAX_TEAM_FILES = 20_000
# An archive that no job needs is kept this long, for the submission that follows it.
KEEP_SECONDS = 3600.0

_MAX_RUNNING_DIGESTS = 4096
_THREADS_PER_TEAM = 4


def chunk_of(data: bytes, digest: str, team: str, offset_bytes: int | None) -> job_pb2.UploadChunk:
    """Without an offset, the empty piece that asks how much the receiver has."""
    piece = b"" if offset_bytes is None else data[offset_bytes : offset_bytes + CHUNK_BYTES]
    return job_pb2.UploadChunk(id=digest, total_bytes=len(data), offset_bytes=offset_bytes, data=piece, team=team)


def is_digest(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


def hash_of(descriptor: int, size: int) -> Any:
    """The SHA-256 object of a file's first ``size`` bytes."""
    digest = hashlib.sha256()
    for offset in range(0, size, CHUNK_BYTES):
        digest.update(os.pread(descriptor, min(CHUNK_BYTES, size - offset), offset))
    return digest


class Assembly:
    """Puts files together from their pieces, in any thread. Each is hashed as it comes, and resumes after a restart."""

    def __init__(self) -> None:
        self._running: dict[object, tuple[int, Any]] = {}
        self._locks: WeakValueDictionary[object, threading.Semaphore] = WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def turn(self, key: object) -> Iterator[None]:
        """A call that is repeated may overtake the first, whose thread cannot be cancelled."""
        with self._guard:
            lock = self._locks.setdefault(key, threading.Semaphore())
        with lock:
            yield

    def add(self, key: object, partial: Path, digest: str, piece: Any, finish: Callable[[], None]) -> int:
        """Returns where the next piece starts. One that does not start where the last ended changes nothing.

        ``piece`` has total_bytes, offset_bytes and data. ``finish`` takes the file once it is verified and on the disk.
        """
        if not 0 <= piece.offset_bytes <= piece.total_bytes - len(piece.data):
            raise InputError("the piece ends beyond total_bytes; send the file again")
        try:
            with open(partial, "a+b", opener=_own_file) as file:
                size = file.tell()
                hashed, running = self._running.pop(key, (-1, None))
                if hashed != size:
                    running = hash_of(file.fileno(), size)
                if size == piece.offset_bytes:
                    size += file.write(piece.data)
                    running.update(piece.data)
                file.flush()
                if size < piece.total_bytes:
                    if len(self._running) < _MAX_RUNNING_DIGESTS:
                        self._running[key] = size, running
                    return size
                if size > piece.total_bytes or running.hexdigest() != digest:
                    raise InputError("the upload does not match its id; send it again")
                os.fsync(file.fileno())
            finish()
        except (OSError, UniOrchError):
            with suppress(OSError):
                partial.unlink()
            raise
        return size


def _own_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


class Uploads:
    """The working folders of scripts, as archives. A subclass keeps other files, under other limits."""

    suffix = ".tar.gz"

    def __init__(self, folder: Path) -> None:
        self._folder, self._assembly, self._lanes = folder, Assembly(), Lanes(_THREADS_PER_TEAM)

    def path(self, team: str, digest: str) -> Path:
        if not (re.fullmatch(TEAM_NAME, team) and is_digest(digest)):
            raise InputError("an upload's id is its SHA-256 in lower-case hex, and its team a team's name")
        return self._folder / team / f"{digest}{self.suffix}"

    async def put(self, team: str, chunk: job_pb2.UploadChunk) -> job_pb2.UploadProgress:
        try:
            received_bytes = await self._lanes.in_thread(team, lambda: self._append(team, chunk))
            return job_pb2.UploadProgress(received_bytes=received_bytes)
        except OSError as error:
            raise UniOrchError(f"the upload cannot be stored ({error.strerror}); free some space") from None

    def sweep(
        self, needed: Collection[Path] = (), seconds: float = KEEP_SECONDS, *, dry_run: bool = False
    ) -> list[int]:
        """Removes the others that are older. Returns their sizes."""
        sizes = []
        for path in self._folder.glob("*/*"):
            with suppress(OSError):
                if path not in needed and time.time() - (status := path.stat()).st_mtime > seconds:
                    if not dry_run:
                        path.unlink()
                    sizes.append(status.st_size)
        return sizes

    def _admit(self, team: str, size: int) -> None:
        """Raises unless the team may begin a file of this size."""
        if not 0 < size <= archive.MAX_ARCHIVE_BYTES:
            raise LimitError(f"an upload holds a folder of at most {format_bytes(archive.MAX_FOLDER_BYTES)}; send less")
        sizes = []
        for each in (self._folder / team).glob("*"):
            with suppress(FileNotFoundError):
                sizes.append(each.stat().st_size)
        if sum(sizes) + size > MAX_TEAM_BYTES or len(sizes) >= MAX_TEAM_FILES:
            raise LimitError(
                f"a team keeps at most {format_bytes(MAX_TEAM_BYTES)} in {MAX_TEAM_FILES:,} uploads; "
                "each goes within two hours of its job's end"
            )

    def _check(self, whole: Path) -> None:
        with whole.open("rb") as file:
            archive.check(file)

    def _append(self, team: str, chunk: job_pb2.UploadChunk) -> int:
        path = self.path(team, chunk.id)
        partial = path.with_name(f"{chunk.id}.{chunk.total_bytes}.partial")  # It was admitted for this size.

        def finish() -> None:
            self._check(partial)
            partial.rename(path)
            sync(path.parent)

        with self._assembly.turn(path):
            if path.exists():
                path.touch()
                return chunk.total_bytes
            if not partial.exists():
                self._admit(team, chunk.total_bytes)
                path.parent.mkdir(parents=True, exist_ok=True)
            return self._assembly.add(partial, partial, chunk.id, chunk, finish)
