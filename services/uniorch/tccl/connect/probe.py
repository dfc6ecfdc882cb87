"""Measures a link's latency and bandwidth, and verifies that it carries values unchanged."""

from __future__ import annotations

import secrets
import socket
import statistics
import struct
import time

import numpy as np
from isal.isal_zlib import crc32

from uniorch.core.host import network
from uniorch.tccl.connect import handshake
from uniorch.tccl.connect.listener import Listener
from uniorch.tccl.errors import TcclError

BLOCK_BYTES = 64 << 10
MAX_BURST_BYTES = 64 << 20
ENOUGH_SECONDS = 0.04
PINGS = 9
IDLE_SECONDS = 30.0

_REQUEST = struct.Struct("<I")  # how many blocks follow
_REPLY = struct.Struct("<I")  # the CRC32 of the request and its blocks
_NO_RANK = -1


class ProbeServer:
    """The far end of a link's measurement.

    Answers :func:`measure_link` from the moment it is made until it is closed.
    """

    def __init__(self, address: str, secret: bytes) -> None:
        server = network.listen(address)
        self.port: int = server.getsockname()[1]
        self._listener = Listener(server, secret, _NO_RANK, _serve)

    def close(self) -> None:
        self._listener.close()

    def __enter__(self) -> ProbeServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def measure_link(address: str, port: int, secret: bytes, timeout_seconds: float = 10) -> tuple[float, float]:
    """Returns the one-way latency in seconds and the bandwidth in bytes per second. Raises ``TcclError``."""
    deadline = time.monotonic() + timeout_seconds
    block = np.random.default_rng(secrets.randbits(32)).bytes(BLOCK_BYTES)
    try:
        with socket.create_connection((address, port), timeout_seconds) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handshake.introduce(connection, secret, _NO_RANK, deadline)
            round_trip_seconds = statistics.median(_burst(connection, block, 0, deadline) for _ in range(PINGS))
            # The short bursts open TCP's window and use up a shaper's allowance, so only the last ones count.
            blocks = 1
            enough_seconds = max(ENOUGH_SECONDS, 4 * round_trip_seconds)
            while (seconds := _burst(connection, block, blocks, deadline)) < enough_seconds:
                if blocks * BLOCK_BYTES >= MAX_BURST_BYTES:
                    break
                blocks *= 2
            seconds = min(seconds, _burst(connection, block, blocks, deadline))
    except TimeoutError as error:
        raise TcclError(f"the link to {address}:{port} did not pass its check in {timeout_seconds:g} s") from error
    except OSError as error:
        raise TcclError(f"the link to {address}:{port} failed its check: {error}") from error
    return round_trip_seconds / 2, blocks * BLOCK_BYTES / max(seconds - round_trip_seconds, seconds / 2)


def _burst(connection: socket.socket, block: bytes, blocks: int, deadline: float) -> float:
    started = time.perf_counter()
    request = _REQUEST.pack(blocks)
    checksum = crc32(request)
    connection.sendall(request)
    for _ in range(blocks):
        connection.settimeout(handshake.seconds_until(deadline))
        connection.sendall(block)
        checksum = crc32(block, checksum)
    if handshake.read_exactly(connection, _REPLY.size, deadline) != _REPLY.pack(checksum):
        raise ConnectionError("it changed the bytes that it carried")
    return time.perf_counter() - started


def _serve(connection: socket.socket, _rank: int) -> None:
    """Ends with an ``OSError`` when the caller hangs up, on which the listener closes the connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        deadline = time.monotonic() + IDLE_SECONDS
        request = handshake.read_exactly(connection, _REQUEST.size, deadline)
        (blocks,) = _REQUEST.unpack(request)
        if blocks * BLOCK_BYTES > MAX_BURST_BYTES:
            raise ConnectionError("the burst is too long")
        checksum = crc32(request)
        for _ in range(blocks):
            checksum = crc32(handshake.read_exactly(connection, BLOCK_BYTES, deadline), checksum)
        connection.sendall(_REPLY.pack(checksum))
