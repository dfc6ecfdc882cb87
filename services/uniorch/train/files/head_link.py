"""A worker's calls about files, which its agent relays to the head."""

from __future__ import annotations

import hashlib
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from uniorch.core.data.cache import content_digest
from uniorch.core.errors import UnavailableError
from uniorch.core.formats.file_relay import CHUNK_BYTES, GREETING, frame, raise_refusal
from uniorch.core.formats.units import format_bytes

PROGRESS_SECONDS = 10.0
RETRY_SECONDS = 0.5
PARALLEL_FILES = 4

T = TypeVar("T")

# Says when a call should stop waiting for a head that is away.
impatience: ContextVar[Callable[[], bool]] = ContextVar("impatience", default=lambda: False)


@dataclass(frozen=True)
class FileEntry:
    """``name`` is relative to the run's folder, or the submitter's path of an input."""

    name: str
    size_bytes: int
    sha256: str = ""


class ChangedError(UnavailableError):
    """A file's bytes are not those that were listed."""


class Meter:
    """Tells the job's log how far a transfer is, unless it is short."""

    def __init__(self, doing: str, total_bytes: int) -> None:
        self._doing, self._total_bytes = doing, total_bytes
        self._done_bytes = 0
        self._began = self._told_at = time.monotonic()
        self._adding = threading.Lock()

    def add(self, count_bytes: int) -> None:
        with self._adding:
            self._done_bytes += count_bytes
            if time.monotonic() - self._told_at >= PROGRESS_SECONDS:
                self._told_at = time.monotonic()
                say(f"{self._doing}: {format_bytes(self._done_bytes)} of {format_bytes(self._total_bytes)}")

    def finish(self) -> None:
        if self._done_bytes >= 1 << 20:
            say(f"{self._doing}: {format_bytes(self._done_bytes)} took {time.monotonic() - self._began:.1f} s")


class HeadLink:
    """Any thread may call. While the head is away, a call waits for it.

    ``advance`` is called at least once a second during a call, and may raise to end it. Writes carry the ``attempt``.
    """

    def __init__(self, agent_socket: str, attempt: int, advance: Callable[[], None]) -> None:
        self.attempt, self.advance = attempt, advance
        self._agent_socket = agent_socket

    def call(self, method: str, data: bytes = b"", **fields: Any) -> tuple[dict[str, Any], bytes]:
        began, told = time.monotonic(), False
        while True:
            with self.connect(method, data, **fields) as connection:
                answer, received = self._answer(connection)
            try:
                raise_refusal(answer)
                return answer, received
            except UnavailableError as error:
                if impatience.get()():
                    raise
                if not told and time.monotonic() - began >= PROGRESS_SECONDS:
                    say(f"Files wait for the head: {error}")
                    told = True
                time.sleep(RETRY_SECONDS)

    def connect(self, method: str, data: bytes = b"", **fields: Any) -> socket.socket:
        """Sends a request without waiting for its answer."""
        self.advance()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._agent_socket)
            connection.sendall(GREETING + frame({"method": method, "attempt": self.attempt, **fields}, data))
        except OSError:
            connection.close()
            raise
        return connection

    def listing(self, names: Sequence[str], *, digests: bool) -> list[FileEntry]:
        """The run's files that have these names, or lie in these folders."""
        files = self.call("list", names=names, digests=digests)[0]["files"] if names else ()
        return [FileEntry(file["name"], file["bytes"], file["sha256"]) for file in files]

    def fetch(self, entry: FileEntry, partial: Path, meter: Meter | None = None, *, is_input: bool = False) -> None:
        """Completes ``partial``, which may hold the beginning of the file, and verifies it."""
        source: dict[str, Any] = {"path" if is_input else "name": entry.name}
        for _ in range(2):
            with partial.open("ab") as file:
                while (missing := entry.size_bytes - file.tell()) > 0:
                    if not (data := self.call("read", offset_bytes=file.tell(), **source)[1][:missing]):
                        break
                    file.write(data)
                    if meter:
                        meter.add(len(data))
            if content_digest(partial, self.advance) == entry.sha256:
                return
            os.truncate(partial, 0)
        raise ChangedError(
            f"{entry.name}: twice it arrived with another SHA-256 than the head has listed; if it has changed since "
            "the job was submitted, submit again, and otherwise check the disks of the head and this node"
        )

    def put(self, file: IO[bytes], name: str, meter: Meter | None = None) -> FileEntry:
        """Replaces the run's file of that name. What is appended to ``file`` meanwhile is left out."""
        size_bytes, digest = os.fstat(file.fileno()).st_size, hashlib.sha256()

        def chunk(offset: int) -> bytes:
            self.advance()
            return os.pread(file.fileno(), min(CHUNK_BYTES, size_bytes - offset), offset)

        for offset in range(0, size_bytes, CHUNK_BYTES):
            digest.update(chunk(offset))
        fields, offset = {"name": name, "sha256": digest.hexdigest(), "total_bytes": size_bytes}, 0
        while True:
            if not (data := chunk(offset)) and size_bytes:
                raise ChangedError(f"{name}: was cut short while it was sent")
            offset = self.call("write", data, offset_bytes=offset, **fields)[0]["received_bytes"]
            if meter:
                meter.add(len(data))
            if offset >= size_bytes:
                return FileEntry(name, size_bytes, digest.hexdigest())

    def append(self, name: str, offset_bytes: int, data: bytes) -> bool:
        """Whether the run's file now ends with ``data``. It does not if it had another length than ``offset_bytes``."""
        answer, _ = self.call("write", data, name=name, offset_bytes=offset_bytes, append=True)
        return bool(answer["received_bytes"] == offset_bytes + len(data))

    def _answer(self, connection: socket.socket) -> tuple[dict[str, Any], bytes]:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while not poller.poll(100):
            self.advance()
        with connection.makefile("rb") as stream:
            if (line := stream.readline()).endswith(b"\n"):
                answer = json.loads(line)
                if len(data := stream.read(answer["data_bytes"])) == answer["data_bytes"]:
                    return answer, data
        raise ConnectionResetError("the agent has hung up")


def for_each_file(work: Callable[[T], object], files: Iterable[T]) -> None:
    """Several at a time, so that small ones do not each wait for a round trip."""
    pool = ThreadPoolExecutor(PARALLEL_FILES, "files")
    try:
        for each in [pool.submit(copy_context().run, work, file) for file in files]:
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)


def say(line: str) -> None:
    """In one write, so that threads do not mix their lines."""
    print(f"{line}\n", end="", flush=True)
