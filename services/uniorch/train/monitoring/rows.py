"""The file metrics.jsonl, as one attempt appends to it."""

from __future__ import annotations

import ctypes
import json
import logging
import mmap
import os
import shutil
from contextlib import suppress
from typing import Any

from uniorch.train.fence import HeldFolder

RESERVE_BYTES = 1 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE

log = logging.getLogger(__name__)


class RowFile:
    """Rows go into space that was reserved ahead. Beyond that, they wait in memory until a full disk has room again."""

    def __init__(self, output: HeldFolder) -> None:
        self._output = output
        self._waiting = bytearray()
        self._reserved_at = -RESERVE_BYTES
        self.is_open = False

    def open(self) -> None:
        if self.is_open:
            return
        output = self._output
        try:  # An older attempt may still have the file open, and is left with one that has no name.
            with output.staged(output.metrics) as copy:
                with suppress(FileNotFoundError):
                    shutil.copyfile(output.metrics, copy)
                self._file = copy.open("a+b", buffering=0)
        except OSError:
            self._file = output.metrics.open("a+b", buffering=0)
        self._size = os.fstat(self._file.fileno()).st_size
        self.is_open = True

    def cut(self, step: int) -> int:
        """Drops the rows after ``step``, reading only those. Returns the last step that has a row, or 0."""
        end, last = 0, 0
        if self._size:
            with mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_READ) as rows:
                end = rows.rfind(b"\n") + 1
                while end:
                    start = rows.rfind(b"\n", 0, end - 1) + 1
                    if 0 < (last := _step_of(rows[start:end])) <= step:
                        break
                    end = start
        if end < self._size:
            self._output.check()
            self._file.truncate(end)
            self._size = end
        self._reserve()
        return last if end else 0

    def add(self, row: dict[str, Any]) -> None:
        first_to_wait = not self._waiting
        self._waiting += json.dumps(row).encode() + b"\n"
        try:
            self.flush()
        except OSError as error:
            if first_to_wait:
                log.warning(
                    "%s: %s; its rows wait in memory, and training goes on", self._output.metrics, error.strerror
                )

    def flush(self) -> None:
        """Raises if some rows still wait. The file never ends in half of one."""
        self._output.check()
        while self._waiting:
            row = self._waiting[: self._waiting.index(b"\n") + 1]
            try:
                rest = memoryview(row)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self._file.truncate(self._size)
                raise
            self._size += len(row)
            del self._waiting[: len(row)]
        self._reserve()

    def finish(self) -> None:
        """For the end of the run: gives the reserve back, and restores a file that somebody has deleted."""
        self.flush()
        self._file.truncate(self._size)
        if not self._output.metrics.exists():
            with self._output.staged(self._output.metrics) as path, path.open("wb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)

    def close(self) -> None:
        if self.is_open:
            self._file.close()

    def _reserve(self) -> None:
        """Not every file system can."""
        if abs(self._size - self._reserved_at) > RESERVE_BYTES // 8:
            self._reserved_at = self._size
            allocate, start = ctypes.CDLL(None).fallocate, ctypes.c_int64(self._size)
            for length in (RESERVE_BYTES, RESERVE_BYTES // 2, RESERVE_BYTES // 8):
                if allocate(self._file.fileno(), _KEEP_SIZE, start, ctypes.c_int64(length)) == 0:
                    break


def _step_of(row: bytes) -> int:
    """0 for a row that is damaged."""
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(row)["step"])
    return 0
