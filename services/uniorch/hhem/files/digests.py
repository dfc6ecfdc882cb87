"""The SHA-256 of files on the head, each computed once for as long as the file stays as it is."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uniorch.core.transfer.inputs import stamp_of
from uniorch.rpc.uploads import Assembly, hash_of

MAX_REMEMBERED = 200_000


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """The descriptor of a regular file. A pipe or a device in its place neither blocks nor is read."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise FileNotFoundError(0, "Not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)


class Digests:
    def __init__(self) -> None:
        self._known: dict[tuple[int, str], str] = {}
        self._turns = Assembly()

    def known(self, status: os.stat_result) -> str | None:
        return self._known.get((status.st_dev, stamp_of(status)))

    def note(self, status: os.stat_result, digest: str) -> str:
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        self._known[status.st_dev, stamp_of(status)] = digest
        return digest

    def of(self, descriptor: int, status: os.stat_result) -> str:
        """Of the bytes that the file had at ``status``. It may have grown since."""
        with self._turns.turn((status.st_dev, status.st_ino)):
            return self.known(status) or self.note(status, hash_of(descriptor, status.st_size).hexdigest())
