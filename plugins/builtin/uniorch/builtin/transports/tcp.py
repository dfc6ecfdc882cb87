"""Makes the TCP bridge's connections, and makes them again when they drop."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable

from uniorch.builtin.transports.dialing import ACCEPTED, DialingEndpoint, closed_on_error
from uniorch.builtin.transports.tcp_link import TcpLink
from uniorch.core.host import network
from uniorch.tccl.connect import handshake
from uniorch.tccl.topology import compression_pays
from uniorch.tccl.transport import Endpoint, Setup, Transport

KEPT_BUFFERS = 16
ATTEMPT_SECONDS = 5.0
# A connection that has gone silent without a reset is made again after a quarter of the deadline, within these bounds.
MIN_SILENCE_SECONDS = 2
MAX_SILENCE_SECONDS = 15


class TcpTransport(Transport):
    name = "tcp"

    def open(self, setup: Setup) -> Endpoint:
        return TcpEndpoint(setup)


class TcpEndpoint(DialingEndpoint[TcpLink]):
    """This rank's TCP port and connections."""

    def __init__(self, setup: Setup) -> None:
        server = network.listen(setup.topology.ranks[setup.rank].address)
        super().__init__(setup, server)
        self.card = str(server.getsockname()[1])
        self._pool: deque[memoryview] = deque(maxlen=KEPT_BUFFERS)

    def _new_link(self, peer: int, dial: Callable[[], None]) -> TcpLink:
        return TcpLink(peer, self._setup.reactor, self._setup.settings.crc, self._compresses(peer), self._pool, dial)

    def _call(self, peer: int, link: TcpLink) -> socket.socket:
        setup, deadline = self._setup, time.monotonic() + ATTEMPT_SECONDS
        with closed_on_error(self._reach(peer, link)) as connection:
            if handshake.introduce(self._tuned(connection, peer), setup.secret, setup.rank, deadline) != peer:
                raise handshake.HandshakeError("another rank answered")
            handshake.read_exactly(connection, len(ACCEPTED), deadline)
        return connection

    def _reach(self, peer: int, link: TcpLink) -> socket.socket:
        """The peer's kernel answers however busy the peer is, so only a network that is cut keeps this failing."""
        cut_seconds = self._setup.settings.cut_seconds
        since = link.unreachable_since = link.unreachable_since or time.monotonic()
        try:
            connection = socket.create_connection(self._address(peer), min(ATTEMPT_SECONDS, cut_seconds / 2))
        except OSError as error:
            if time.monotonic() - since >= cut_seconds and not link.connected:
                link.give_up(f"is cut off from rank {self._setup.rank}: {error}{self._advice(peer)}")
            raise
        link.unreachable_since = None
        return connection

    def _accept(self, peer: int, link: TcpLink, connection: socket.socket) -> None:
        self._tuned(connection, peer).sendall(ACCEPTED)

    def _advice(self, peer: int) -> str:
        if self._links[peer].ever_connected:
            return ""
        host, port = self._address(peer)
        return f"; it was called at {host}:{port}, and if that is the wrong address, set {network.INTERFACE_SETTING}"

    def _address(self, peer: int) -> tuple[str, int]:
        return self._setup.topology.ranks[peer].address, int(self._cards[peer])

    def _compresses(self, peer: int) -> bool:
        compression = self._setup.settings.compression
        return self._is_slow(peer) if compression == "auto" else compression == "on"

    def _is_slow(self, peer: int) -> bool:
        measured = self._setup.topology.link(self._setup.rank, peer)
        return measured is not None and compression_pays(measured.bytes_per_second)

    def _tuned(self, connection: socket.socket, peer: int) -> socket.socket:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        patience_seconds = min(self._setup.timeout_seconds / 4, self._setup.settings.cut_seconds / 2)
        seconds = int(min(max(patience_seconds, MIN_SILENCE_SECONDS), MAX_SILENCE_SECONDS))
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
