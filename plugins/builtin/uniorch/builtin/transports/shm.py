"""Sets up shared memory between the ranks of one host.

A segment is a file in /dev/shm that never has a name, handed over as a descriptor. The kernel frees it when both ranks
are gone, however they end, and no job can touch another's. Its pages are reserved up front, so a small /dev/shm shows
now as an error, and never later as SIGBUS.
"""

from __future__ import annotations

import mmap
import os
import queue
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import IO

from uniorch.builtin.transports.shm_link import ShmLink
from uniorch.tccl.connect import handshake
from uniorch.tccl.connect.listener import Listener
from uniorch.tccl.errors import TcclError, name_ranks
from uniorch.tccl.transport import MAX_PAYLOAD_BYTES, Endpoint, Link, Setup, Transport, TransportUnavailableError

FOLDER = "/dev/shm"
SLOTS_PER_RANK = 32
MIN_SLOTS_PER_PAIR = 4
MAX_SLOTS_PER_PAIR = 16


class ShmTransport(Transport):
    name = "shm"

    def open(self, setup: Setup) -> Endpoint:
        if sys.platform != "linux":
            raise TransportUnavailableError("shared memory needs Linux")
        return ShmEndpoint(setup)


class ShmEndpoint(Endpoint):
    """This rank's shared-memory segments, and the socket that hands them out.

    Of each pair, the lower rank makes the segment, and the higher one calls to fetch it.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._links: dict[int, ShmLink] = {}
        self._segments: dict[int, IO[bytes]] = {}
        self._callers: queue.SimpleQueue[tuple[socket.socket, int]] = queue.SimpleQueue()
        slots = min(MAX_SLOTS_PER_PAIR, max(MIN_SLOTS_PER_PAIR, SLOTS_PER_RANK // len(setup.peers) // 2 * 2))
        try:
            for peer in setup.peers:
                if peer > setup.rank:
                    self._segments[peer] = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
                    os.posix_fallocate(self._segments[peer].fileno(), 0, slots * MAX_PAYLOAD_BYTES)
        except OSError as error:
            self._drop_segments()
            ranks = len(setup.peers) + 1
            needed_mib = ranks * (ranks - 1) // 2 * slots * MAX_PAYLOAD_BYTES >> 20
            raise TransportUnavailableError(
                f"{FOLDER} cannot hold the {needed_mib} MiB that {ranks} ranks need ({error.strerror}); "
                "enlarge it, in a container with --shm-size"
            ) from error
        self.card = f"uniorch-tccl-{secrets.token_hex(16)}"
        server = socket.socket(socket.AF_UNIX)
        server.bind("\0" + self.card)
        server.listen(socket.SOMAXCONN)
        self._listener = Listener(server, setup.secret, setup.rank, self._welcome)

    def connect(self, cards: Mapping[int, str], deadline: float) -> Mapping[int, Link]:
        setup = self._setup
        for peer in sorted(cards):
            if peer < setup.rank:
                self._call(peer, cards[peer], deadline)
        while missing := sorted(cards.keys() - self._links.keys()):
            try:
                connection, peer = self._callers.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                raise TcclError(
                    f"{name_ranks(missing)} did not connect to rank {setup.rank} in time", missing
                ) from None
            self._add(peer, connection, self._segments[peer].fileno())
        self._listener.close()
        self._drop_segments()
        return self._links

    def close(self) -> None:
        self._listener.close()
        self._drop_segments()
        self.forget()

    def forget(self) -> None:
        for link in self._links.values():
            link.close()

    def _welcome(self, connection: socket.socket, peer: int) -> None:
        if peer not in self._segments:
            raise ConnectionError(f"rank {peer} has no segment here")
        socket.send_fds(connection, [b"!"], [self._segments[peer].fileno()])
        self._callers.put((connection, peer))

    def _call(self, peer: int, card: str, deadline: float) -> None:
        setup = self._setup
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(handshake.seconds_until(deadline))
            connection.connect("\0" + card)
            handshake.introduce(connection, setup.secret, setup.rank, deadline)
            _, (descriptor,), _, _ = socket.recv_fds(connection, 1, 1)
        except (OSError, ValueError) as error:
            connection.close()
            raise TcclError(f"rank {setup.rank} cannot share memory with rank {peer}: {error}", [peer]) from error
        try:
            self._add(peer, connection, descriptor)
        finally:
            os.close(descriptor)

    def _add(self, peer: int, connection: socket.socket, descriptor: int) -> None:
        segment = mmap.mmap(descriptor, 0)
        self._links[peer] = ShmLink(connection, segment, self._setup.rank < peer, self._setup.reactor)

    def _drop_segments(self) -> None:
        while self._segments:
            self._segments.popitem()[1].close()
