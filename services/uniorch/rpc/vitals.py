"""A service's vitals: what is wrong with it, for its health check."""

from __future__ import annotations

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from uniorch.core.formats.units import format_bytes
from uniorch.core.status import Problem

# A disk is nearly full with less than both of these free.
LOW_DISK_SHARE, LOW_DISK_BYTES = 0.05, 2 << 30
# A task that keeps failing is started again ever later, and shows until it has lasted for a while.
FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS, SHOWN_SECONDS = 1.0, 30.0, 120.0

log = logging.getLogger(__name__)


class Vitals:
    """``folder`` is the service's state. Each of the ``checks`` gives further problems, and must not block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.checks: list[Callable[[], Iterable[Problem]]] = [self._disk, self._tasks]
        self._failures: dict[str, tuple[float, str]] = {}

    @property
    def free_bytes(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(self._folder).free
        return 0

    def problems(self) -> list[Problem]:
        return [problem for check in self.checks for problem in check()]

    def failed(self, name: str, error: BaseException) -> None:
        log.error("%s has failed", name, exc_info=error)
        self._failures[name] = time.monotonic(), f"{type(error).__name__}: {error!s:.200}"

    async def keep_running(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        """Starts ``work`` again whenever it raises."""
        pause_seconds = FIRST_PAUSE_SECONDS
        while True:
            try:
                await work()
                return
            except Exception as error:
                self.failed(name, error)
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, LAST_PAUSE_SECONDS)

    def _disk(self) -> Iterator[Problem]:
        try:
            disk = shutil.disk_usage(self._folder)
        except OSError as error:
            yield Problem("disk", f"{self._folder} cannot be reached ({error.strerror}); restore the state folder")
            return
        if disk.free < min(LOW_DISK_SHARE * disk.total, LOW_DISK_BYTES):
            left = format_bytes(disk.free)
            yield Problem("disk", f"the disk of {self._folder} is nearly full, with {left} left; free some space")

    def _tasks(self) -> Iterator[Problem]:
        now = time.monotonic()
        self._failures = {name: each for name, each in self._failures.items() if now - each[0] < SHOWN_SECONDS}
        for name, (failed_at, error) in self._failures.items():
            yield Problem("task", f"{name} failed {now - failed_at:.0f} s ago ({error}); the service's log has more")
