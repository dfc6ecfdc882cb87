"""The rendezvous store of one attempt, which a newer attempt can take away from under any call."""

from __future__ import annotations

import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from uniorch.core.worker_protocol import Assignment
from uniorch.tccl.errors import TcclError

if TYPE_CHECKING:
    import torch.distributed as dist

# How long rank 0's machine may be out of reach, by the plan's recovery. Its kernel answers while it is busy or frozen.
_CUT_SECONDS = {"peers": 15, "checkpoint": 60}


class AttemptStore:
    """Rank 0 serves it on the ``listener`` that its agent has bound to the job's own address.

    torch can interrupt neither a connect nor a wait. So it connects on a thread that can be left behind, and closing
    shuts its sockets down.
    """

    def __init__(self, assignment: Assignment, listener: int | None) -> None:
        self._address, self._port = assignment.store_address, assignment.store_port
        self._listener = listener
        self._cut_seconds = _CUT_SECONDS[assignment.plan.recovery]
        self._changed = threading.Condition()
        self._started = self._closed = False
        self._outcome: dist.Store | Exception | None = None

    def open(self, timeout: timedelta) -> dist.Store | None:
        """None if it was closed meanwhile."""
        with self._changed:
            if not (self._started or self._closed):
                self._started = True
                threading.Thread(target=self._connect, args=(timeout,), name="store", daemon=True).start()
            self._changed.wait_for(lambda: self._closed or self._outcome is not None)
            if isinstance(self._outcome, Exception):
                reason = str(self._outcome).partition("\n")[0]
                raise TcclError(f"cannot reach rank 0 at {self._address}, port {self._port}: {reason}", [0])
            return self._outcome

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._outcome = None
            if self._started:
                for connection in _connections_to(self._address, self._port):
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            elif self._listener is not None:
                os.close(self._listener)
            self._changed.notify_all()

    def _connect(self, timeout: timedelta) -> None:
        outcome: dist.Store | Exception
        try:
            outcome = self._create(timeout)
        except Exception as error:
            outcome = error
        with self._changed:
            if not self._closed:
                self._outcome = outcome
            self._changed.notify_all()

    def _create(self, timeout: timedelta) -> dist.Store:
        if self._listener is None:
            self._wait_until_served(timeout)
        import torch
        import torch.distributed as dist

        store = dist.TCPStore(
            self._address,
            self._port,
            is_master=self._listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=self._listener,
            use_libuv=torch.__version__ >= "2.8",  # In older releases that server may refuse a socket.
        )
        for connection in _connections_to(self._address, self._port):
            self._notice_cuts(connection)
        return store

    def _notice_cuts(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, self._cut_seconds // 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, self._cut_seconds * 1000)

    def _wait_until_served(self, timeout: timedelta) -> None:
        """Raises at once if rank 0 is gone, where torch would try again until its timeout, and fill the log.

        The port accepts connections before rank 0 serves it. Only a running server answers an end with its own.
        """
        deadline = time.monotonic() + timeout.total_seconds()
        with socket.create_connection((self._address, self._port), self._cut_seconds) as probe:
            self._notice_cuts(probe)
            probe.shutdown(socket.SHUT_WR)
            selector = select.poll()
            selector.register(probe, select.POLLIN)
            while not self._closed and time.monotonic() < deadline:
                if selector.poll(1000):
                    probe.recv(1)
                    break
            else:
                raise TimeoutError("it did not open its store in time")
        if self._closed:
            raise ConnectionAbortedError


def _connections_to(address: str, port: int) -> Iterator[socket.socket]:
    """Copies of this process's sockets, which torch does not hand out."""
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    peer = connection.getpeername()
                    if isinstance(peer, tuple) and (peer[0].removeprefix("::ffff:"), peer[1]) == (address, port):
                        yield connection
