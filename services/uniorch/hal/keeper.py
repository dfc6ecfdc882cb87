"""Runs one command and sees to it that none of its descendants outlives it, or the agent.

The keeper is a process of its own, so it still cleans up when the agent is killed: it notices that its standard input
has closed. It holds the devices' locks until the last descendant is gone. Its input is lines of JSON: first what to
run, then ``{"pid": p, "throttle": fraction}``, ``{"pid": p, "signal": n}``, ``{"warn": true}``, ``{"stop": true}``,
or the ``output``, ``job_id`` and ``attempt`` to mark as failed if the agent dies. It writes the command's pid, and
later its status, to the descriptor ``news_fd``.

A command that is a training ``worker`` gets no SIGTERM and no grace, so that a frozen one never runs again.
"""

from __future__ import annotations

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
from uniorch.core.host.parentage import adopt_orphans, die_with_parent
from uniorch.hal.throttle import Throttle, throttle

GRACE_SECONDS = 3.0

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class Keeper:
    """The parent of a command, and of its orphans."""

    def __init__(self, orders: dict[str, Any]) -> None:
        # Orphans become our children instead of init's, so not even a daemon can slip away.
        adopt_orphans()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._orders = orders
        self._throttles: list[Throttle] = []
        self._status: int | None = None
        self._orphaned = False
        self._run: dict[str, Any] = {}
        self._child = subprocess.Popen(
            orders["command"], stdin=subprocess.DEVNULL, pass_fds=orders["pass_fds"], preexec_fn=self._prepare_child
        )
        self._tell(self._child.pid)
        for descriptor in orders["pass_fds"]:
            os.close(descriptor)

    def run(self) -> int:
        try:
            self._supervise()
        finally:
            if self._orders.get("worker") and self._status is None:
                os.kill(self._child.pid, signal.SIGKILL)
            for each in self._throttles:
                each.release()
            self._end_descendants()
            shutil.rmtree(self._orders["folder"], ignore_errors=True)
        if self._orphaned and self._run.get("output"):  # Otherwise the head says what became of the job.
            from uniorch.core.formats.run_folder import OutputFolder  # Slow to import, and seldom needed.

            OutputFolder(Path(self._run["output"])).mark(self._run["job_id"], "failed", attempt=self._run["attempt"])
        return 1 if self._status is None or self._status < 0 else self._status

    def _prepare_child(self) -> None:
        die_with_parent()
        if cores := self._orders.get("cores"):
            with suppress(OSError):  # The job's control group may have lost them meanwhile.
                os.sched_setaffinity(0, cores)

    def _tell(self, number: int) -> None:
        with suppress(OSError):
            os.write(self._orders["news_fd"], b"%d\n" % number)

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
                self._obey(order)

    def _obey(self, order: dict[str, Any]) -> None:
        if "output" in order:
            self._run = order
        elif "warn" in order:
            if self._status is None:  # Popen.terminate would reap the child behind our back.
                os.kill(self._child.pid, signal.SIGTERM)
        elif any(process.pid == order["pid"] for process in psutil.Process().children(recursive=True)):
            if "throttle" in order:
                self._throttles.append(throttle(order["pid"], order["throttle"]))
            else:
                with suppress(ProcessLookupError):
                    os.kill(order["pid"], order["signal"])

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
                self._tell(self._status)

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
