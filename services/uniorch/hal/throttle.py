"""Slows a process from outside, so that one CPU core stands in for a weaker chip."""

from __future__ import annotations

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from uniorch.core.host import cgroups

METHOD_VARIABLE = "UNIORCH_THROTTLE"

_PERIOD_MICROSECONDS = 10_000
_MIN_QUOTA_MICROSECONDS = 1_000  # The kernel's limit.
_DUTY_PERIOD_SECONDS = 0.03


class Throttle(Protocol):
    def tick(self) -> float:
        """Does what is due, and returns the seconds until more is."""

    def release(self) -> None:
        """Lets the process run at full speed again."""


class CgroupQuota:
    """A CPU quota, in a control group below our own."""

    def __init__(self, pid: int, fraction: float) -> None:
        parent = cgroups.own_group("cpu")
        if parent is None:
            raise FileNotFoundError("no control group for the CPU")
        self._group = parent / f"uniorch-{pid}"
        self._group.mkdir(exist_ok=True)
        period = max(_PERIOD_MICROSECONDS, math.ceil(_MIN_QUOTA_MICROSECONDS / fraction))
        quota = max(_MIN_QUOTA_MICROSECONDS, round(period * fraction))
        try:
            if (self._group / "cpu.max").exists():
                _write(self._group / "cpu.max", f"{quota} {period}")
            else:
                _write(self._group / "cpu.cfs_period_us", period)
                _write(self._group / "cpu.cfs_quota_us", quota)
            _write(self._group / "cgroup.procs", pid)
        except OSError:
            self._group.rmdir()
            raise

    def tick(self) -> float:
        return math.inf

    def release(self) -> None:
        for _ in range(50):  # A process that is just exiting cannot be moved, and still keeps the group busy.
            with suppress(OSError):
                for pid in (self._group / "cgroup.procs").read_text().split():
                    _write(self._group.parent / "cgroup.procs", pid)
                self._group.rmdir()
            if not self._group.exists():
                return
            time.sleep(0.02)


class DutyCycle:
    """A throttle by signals. Stops and continues the process in turn. It needs no privilege."""

    def __init__(self, pid: int, fraction: float) -> None:
        self._pid, self._fraction = pid, fraction
        self._running = True
        self._since = time.monotonic()
        self._due = self._since + _DUTY_PERIOD_SECONDS * fraction

    def tick(self) -> float:
        now = time.monotonic()
        if now >= self._due:
            try:
                os.kill(self._pid, signal.SIGSTOP if self._running else signal.SIGCONT)
            except ProcessLookupError:
                self._due = math.inf
                return math.inf
            # The pause follows from how long the process really ran, so a late wake-up does not add to its share.
            ran = min(now - self._since, 10 * _DUTY_PERIOD_SECONDS)
            length = ran * (1 / self._fraction - 1) if self._running else _DUTY_PERIOD_SECONDS * self._fraction
            self._running, self._since, self._due = not self._running, now, now + length
        return self._due - now

    def release(self) -> None:
        if self._due != math.inf:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGCONT)


def throttle(pid: int, fraction: float) -> Throttle:
    """A quota where this user may set one, else a duty cycle. ``UNIORCH_THROTTLE=duty`` forces the latter."""
    if os.environ.get(METHOD_VARIABLE) != "duty":
        with suppress(OSError):
            return CgroupQuota(pid, fraction)
    return DutyCycle(pid, fraction)


def _write(path: Path, value: object) -> None:
    with path.open("r+") as file:  # Never creates: in a folder that is no control group, this must fail.
        file.write(str(value))
