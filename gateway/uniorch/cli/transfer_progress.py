"""The progress of files on their way to or from the head, on standard error."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from uniorch.core.formats.units import format_bytes

REDRAW_SECONDS, LINE_SECONDS = 0.2, 10.0


class TransferProgress:
    """One line that is redrawn on a terminal. A log gets a line now and then, and one at the end."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._told_at: float | None = None
        self._ended: tuple[str, int] | None = None

    def __call__(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        now, ended = time.monotonic(), done_bytes >= total_bytes
        self._told_at = self._told_at or now
        due = now - self._told_at >= (REDRAW_SECONDS if self._on_terminal else LINE_SECONDS)
        line = f"{doing} files: {done_bytes / total_bytes:.0%} of {format_bytes(total_bytes)}"
        if ended:
            if self._ended != (doing, total_bytes):
                self._write("" if doing == "Reading" else f"{line}\n")
            self._told_at = None
        elif due:
            self._write(line if self._on_terminal else f"{line}\n")
            self._told_at = now
        self._ended = (doing, total_bytes) if ended else None

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A closed terminal must not stop the transfer.
            print(f"\r\x1b[K{text}" if self._on_terminal else text, end="", file=sys.stderr, flush=True)
