"""Runs one command and sees to it that none of its descendants outlives it, or the agent.

The keeper is a process of its own, so it still cleans up when the agent is killed: it notices that its standard input
has closed. It holds the devices' locks until the last descendant is gone. Its input is lines of JSON: first what to
run, then ``{"throttle": pid, "fraction": f}``, ``{"warn": true}`` or ``{"stop": true}``.
"""

from __future__ import annotations

import ctypes
import json
import os
import pwd
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from uniorch.core.host.namespaces import enter
from uniorch.hal.throttle import Throttle, throttle

GRACE_SECONDS = 3.0

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class Keeper:
    """The parent of a command, and of its orphans."""

    def __init__(self, orders: dict[str, Any]) -> None:
        # Orphans become our children instead of init's, so not even a daemon can slip away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._orders = orders
        self._throttles: list[Throttle] = []
        self._status: int | None = None
        self._orphaned = False
        self._child = subprocess.Popen(orders["command"], stdin=subprocess.DEVNULL, pass_fds=orders["pass_fds"])
        for descriptor in orders["pass_fds"]:
            os.close(descriptor)

    def run(self) -> int:
        try:
            self._supervise()
        finally:
            for each in self._throttles:
                each.release()
            self._end_descendants()
            shutil.rmtree(self._orders["folder"], ignore_errors=True)
        if self._orphaned and self._orders["output"]:  # Otherwise the head says what became of the job.
            from uniorch.core.formats.run_folder import OutputFolder  # Slow to import, and seldom needed.

            OutputFolder(Path(self._orders["output"])).mark(self._orders["job_id"], "failed")
        return 1 if self._status is None or self._status < 0 else self._status

    def _supervise(self) -> None:
        while self._status is None:
            timeout = min([3600.0, *(each.tick() for each in self._throttles)])
            ready, _, _ = select.select([0, self._signals], [], [], timeout)
            if self._signals in ready:
                if _ENDING_SIGNALS.intersection(os.read(self._signals, 256)):
                    return
                self._reap()
            if 0 in ready:
                order = read_order()
                if order is None or "stop" in order:
                    self._orphaned = order is None
                    return
                if "warn" in order:
                    if self._status is None:  # Popen.terminate would reap the child behind our back.
                        os.kill(self._child.pid, signal.SIGTERM)
                elif any(process.pid == order["throttle"] for process in psutil.Process().children(recursive=True)):
                    self._throttles.append(throttle(order["throttle"], order["fraction"]))

    def _reap(self) -> bool:
        """Collects the children that have ended, and says whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._child.pid:
                self._status = self._child.returncode = os.waitstatus_to_exitcode(status)

    def _end_descendants(self) -> None:
        _signal_descendants(signal.SIGTERM)
        _signal_descendants(signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._reap():
            if time.monotonic() > deadline:
                _signal_descendants(signal.SIGKILL)
            time.sleep(0.01)


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def read_order() -> dict[str, Any] | None:
    """Unbuffered, so that select sees every order that has not been read. None once the agent is gone."""
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := os.read(0, 1)):
            return None
        line += byte
    return json.loads(line)


def settle_in(orders: dict[str, Any]) -> None:
    """Enters the team's network, becomes its Unix user, and only then unpacks what that user uploaded."""
    if namespace := orders.get("namespace"):
        enter(namespace)
    if user := orders.get("user"):
        account = pwd.getpwnam(user)
        os.initgroups(user, account.pw_gid)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
    if (folder := orders.get("work_folder")) and not Path(folder).exists():
        if orders["archive_fd"] is None:
            Path(folder).mkdir(mode=0o700, parents=True)
        else:
            from uniorch.core.formats.archive import unpack

            with os.fdopen(orders["archive_fd"], "rb") as archive:
                unpack(archive, Path(folder))


def main() -> int:
    if not (orders := read_order()):
        return 1
    try:
        settle_in(orders)
        keeper = Keeper(orders)
    except OSError as error:
        print(f"cannot start: {error.filename}: {error.strerror}")
        return 1
    return keeper.run()


if __name__ == "__main__":
    sys.exit(main())
