"""Makes the TCP bridge's connections, and makes them again when they drop."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping

from uniorch.builtin.transports.tcp_link import TcpLink
from uniorch.core.host import network
from uniorch.tccl.connect import handshake
from uniorch.tccl.connect.listener import Listener
from uniorch.tccl.errors import TcclError, name_ranks
from uniorch.tccl.topology import compression_pays
from uniorch.tccl.transport import Endpoint, Link, Setup, Transport

KEPT_BUFFERS = 16
ATTEMPT_SECONDS = 5.0
FIRST_RETRY_SECONDS = 0.01
LAST_RETRY_SECONDS = 0.5
# A connection that has gone silent without a reset is made again after a quarter of the deadline, within these bounds.
MIN_SILENCE_SECONDS = 2
MAX_SILENCE_SECONDS = 15


class TcpTransport(Transport):
    name = "tcp"

    def open(self, setup: Setup) -> Endpoint:
        return TcpEndpoint(setup)


class TcpEndpoint(Endpoint):
    """This rank's TCP port and connections.

    Of each pair, the higher rank calls. The port stays open for the whole job, so a refusal means a dead rank.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._closed = threading.Event()
        self._called = threading.Condition()
        self._addresses: dict[int, tuple[str, int]] = {}
        self._mending: set[int] = set()
        pool: deque[memoryview] = deque(maxlen=KEPT_BUFFERS)
        self._links = {
            peer: TcpLink(
                peer,
                setup.reactor,
                setup.settings.crc,
                self._compresses(peer),
                pool,
                functools.partial(self._lost, peer),
            )
            for peer in setup.peers
        }
        server = network.listen(setup.topology.ranks[setup.rank].address)
        self.card = str(server.getsockname()[1])
        self._listener = Listener(server, setup.secret, setup.rank, self._welcome)

    def connect(self, cards: Mapping[int, str], deadline: float) -> Mapping[int, Link]:
        setup = self._setup
        self._addresses = {peer: (setup.topology.ranks[peer].address, int(port)) for peer, port in cards.items()}
        for peer in sorted(cards, reverse=True):
            if peer < setup.rank:
                self._first_call(peer, deadline)

        def missing() -> list[int]:
            return sorted(peer for peer in cards if not self._links[peer].connected)

        with self._called:
            if not self._called.wait_for(lambda: not missing(), deadline - time.monotonic()):
                raise TcclError(
                    f"{name_ranks(missing())} did not connect to rank {setup.rank} at "
                    f"{setup.topology.ranks[setup.rank].address}:{self.card} in time. "
                    f"If that is the wrong address, set {network.INTERFACE_SETTING}",
                    missing(),
                )
        return {peer: self._links[peer] for peer in cards}

    def close(self) -> None:
        self._closed.set()
        self._listener.close()
        self.forget()

    def forget(self) -> None:
        self._listener.server.close()
        for link in self._links.values():
            link.close()

    def _compresses(self, peer: int) -> bool:
        compression = self._setup.settings.compression
        return self._is_slow(peer) if compression == "auto" else compression == "on"

    def _is_slow(self, peer: int) -> bool:
        measured = self._setup.topology.link(self._setup.rank, peer)
        return measured is not None and compression_pays(measured.bytes_per_second)

    def _welcome(self, connection: socket.socket, peer: int) -> None:
        if peer not in self._links or peer < self._setup.rank or self._closed.is_set():
            raise ConnectionError(f"rank {peer} is not expected to call")
        with self._called:
            self._links[peer].offer(self._tuned(connection, peer))
            self._called.notify_all()

    def _first_call(self, peer: int, deadline: float) -> None:
        while True:
            try:
                return self._call(peer, min(deadline, time.monotonic() + ATTEMPT_SECONDS))
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) or time.monotonic() + LAST_RETRY_SECONDS >= deadline:
                    host, port = self._addresses[peer]
                    raise TcclError(
                        f"rank {self._setup.rank} cannot reach rank {peer} at {host}:{port}: {error}. "
                        f"If that is the wrong address, set {network.INTERFACE_SETTING}",
                        (self._setup.rank, peer),
                    ) from error
                time.sleep(LAST_RETRY_SECONDS / 5)

    def _call(self, peer: int, deadline: float) -> None:
        connection = socket.create_connection(self._addresses[peer], handshake.seconds_until(deadline))
        try:
            if (
                handshake.introduce(self._tuned(connection, peer), self._setup.secret, self._setup.rank, deadline)
                != peer
            ):
                raise handshake.HandshakeError("another rank answered")
        except OSError:
            connection.close()
            raise
        self._links[peer].offer(connection)

    def _lost(self, peer: int) -> None:
        with self._called:
            if peer not in self._mending:
                self._mending.add(peer)
                try:
                    threading.Thread(target=self._mend, args=(peer,), name="tccl-reconnect", daemon=True).start()
                except RuntimeError:  # From 3.12, Python starts no thread while it is exiting.
                    self._links[peer].give_up("dropped the connection")

    def _mend(self, peer: int) -> None:
        """The caller calls again. The other end only knocks, to learn whether there is still anyone to wait for."""
        link, pause_seconds = self._links[peer], FIRST_RETRY_SECONDS
        while True:
            with self._called:
                if link.connected or self._closed.is_set():
                    self._mending.discard(peer)
                    return
            try:
                if peer < self._setup.rank:
                    self._call(peer, time.monotonic() + ATTEMPT_SECONDS)
                    continue
                socket.create_connection(self._addresses[peer], ATTEMPT_SECONDS).close()
            except ConnectionRefusedError:
                link.give_up("has exited or was killed")
                return
            except OSError:
                pass
            self._closed.wait(pause_seconds)
            pause_seconds = min(2 * pause_seconds, LAST_RETRY_SECONDS)

    def _tuned(self, connection: socket.socket, peer: int) -> socket.socket:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        seconds = int(min(max(self._setup.timeout_seconds / 4, MIN_SILENCE_SECONDS), MAX_SILENCE_SECONDS))
        options = {"TCP_KEEPIDLE": seconds // 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": seconds * 1000}
        for name, value in options.items():
            with contextlib.suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if not self._is_slow(peer):
            _avoid_pacing(connection)
        return connection


def _avoid_pacing(connection: socket.socket) -> None:
    """BBR spreads out the bursts that a collective is made of, which costs a fast link about a fifth of its rate."""
    for algorithm in (b"cubic", b"reno"):  # Without privileges, Linux may allow only the second.
        with contextlib.suppress(AttributeError, OSError):
            if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm)
