"""One of FRR's daemons, as a child that cannot outlive the agent."""

from __future__ import annotations

import os
import pwd
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from uniorch.builtin.frr.commands import COMMAND_SECONDS, program
from uniorch.core.errors import UniOrchError
from uniorch.core.host.namespaces import Namespace, inside

GRACE_SECONDS = 3.0

# Removes the folder and ends the daemon when standard input closes, as it does however the agent ends. The kernel's
# parent-death signal would be lost when the daemon changes its user. FRR 10 gives the pathspace a second folder.
_TETHER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0" "/var/lib/frr/${0##*/}"; kill 0) & exec "$@" </dev/null 3<&-'


def frr_user() -> pwd.struct_passwd:
    try:
        return pwd.getpwnam("frr")
    except KeyError:
        raise UniOrchError("the Unix user 'frr' is missing; install the package frr on this node") from None


class Daemon:
    """A running zebra or bgpd.

    It reads no file of the host's FRR, opens no vty port, and has its sockets and its log in ``folder``.

    That folder goes when the daemon is stopped. Its name is the daemon's pathspace, which moves whatever has no flag
    of its own: from FRR 10 on, zebra would otherwise find the host's mgmtd, and take the place of the host's zebra.
    """

    def __init__(self, name: str, folder: Path, options: Sequence[str], namespace: Namespace | None) -> None:
        self._name, self._socket, self._log = name, folder / f"{name}.vty", folder / f"{name}.log"
        command = [
            *(program(name), "--config_file", os.devnull, "--pid_file", f"{folder}/{name}.pid", "--vty_port", "0"),
            *("--socket", f"{folder}/zserv.api", "--vty_socket", str(folder), "--log", "stdout"),
            *("--log-level", "warnings", "--pathspace", folder.name, *options),
        ]
        with self._log.open("wb") as log:
            start = partial(
                subprocess.Popen,
                ["/bin/sh", "-c", _TETHER, str(folder), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env={},
                start_new_session=True,
            )
            self._process = inside(namespace.path, start) if namespace else start()
        try:
            self._await_socket()
        except UniOrchError:
            self.stop()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _await_socket(self) -> None:
        deadline = time.monotonic() + COMMAND_SECONDS
        while self.alive and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if not probe.connect_ex(str(self._socket)):
                    return
            time.sleep(0.02)
        said = " ".join(self._log.read_text(errors="replace").split())[-300:]
        raise UniOrchError(f"{self._name} did not start: {said or 'it gave no reason'}")
