"""A worker's line to its agent. Under a user's own torchrun there is no agent, and progress is printed."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

from uniorch.core.worker_protocol import (
    HEARTBEAT_SECONDS,
    SOCKET_VARIABLE,
    Directive,
    Heartbeat,
    Hello,
    Message,
    Ready,
    Saved,
    StepReport,
    decode,
    encode,
    progress_line,
)


class AgentLink:
    """``directive`` is always the newest that has arrived."""

    def __init__(self) -> None:
        self.directive = Directive()
        self._sending = threading.Lock()
        self._socket: socket.socket | None = None
        if path := os.environ.get(SOCKET_VARIABLE):
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(path)

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def join(self, rank: int) -> None:
        """From now on this process sends heartbeats, and ends if its agent does."""
        if self._socket:
            self.send(Hello(rank, os.getpid()))
            threading.Thread(target=self._listen, args=(self._socket,), daemon=True).start()
            threading.Thread(target=self._beat, args=(rank,), daemon=True).start()

    def ready(self, rank: int) -> None:
        self.send(Ready(rank, os.getpid()))

    def send(self, message: Message) -> None:
        if self._socket:
            with self._sending, suppress(OSError):
                self._socket.sendall(encode(message))
        elif isinstance(message, StepReport | Saved):
            with suppress(OSError):  # A closed terminal must not keep the job from saving.
                print(progress_line(message), flush=True)

    def _listen(self, connection: socket.socket) -> None:
        with suppress(OSError):
            for line in connection.makefile("rb"):
                if isinstance(message := decode(line), Directive):
                    self.directive = message
        os._exit(1)

    def _beat(self, rank: int) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS / 2)
            self.send(Heartbeat(rank))
