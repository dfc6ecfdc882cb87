"""Accepts connections in the background and passes on those that prove the job's secret."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable

from uniorch.tccl.connect import handshake

HANDSHAKE_SECONDS = 10.0
MAX_OPEN_HANDSHAKES = 64

log = logging.getLogger(__name__)


class Listener:
    """A listening socket that admits only the job's ranks.

    Calls ``welcome(connection, rank)`` on a thread per connection, so a silent stranger holds nobody up.

    ``welcome`` owns the connection, unless it raises ``OSError``.
    """

    def __init__(
        self, server: socket.socket, secret: bytes, rank: int, welcome: Callable[[socket.socket, int], None]
    ) -> None:
        self.server = server
        self._secret = secret
        self._rank = rank
        self._welcome = welcome
        self._room = threading.Semaphore(MAX_OPEN_HANDSHAKES)
        self._closed = False
        threading.Thread(target=self._accept, name="tccl-listener", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self.server.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the thread in accept.
        self.server.close()

    def _accept(self) -> None:
        while self._room.acquire() and not self._closed:
            try:
                connection, _ = self.server.accept()
            except OSError:
                self._room.release()
                time.sleep(0.05)
            else:
                threading.Thread(target=self._greet, args=(connection,), name="tccl-handshake", daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            deadline = time.monotonic() + HANDSHAKE_SECONDS
            self._welcome(connection, handshake.answer(connection, self._secret, self._rank, deadline))
        except OSError as error:
            log.debug("dropped a connection: %s", error)
            connection.close()
        finally:
            self._room.release()
