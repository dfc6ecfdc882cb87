"""MPI as the bridge between hosts, which brings whatever network MPI was built for: RDMA through UCX or libfabric."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from uniorch.tccl.errors import TcclError
from uniorch.tccl.transport import (
    ENVELOPE_BYTES,
    MAX_PAYLOAD_BYTES,
    SMALL_PAYLOAD_BYTES,
    Endpoint,
    Inbox,
    Link,
    Parcel,
    Setup,
    Transport,
    TransportUnavailableError,
)
from uniorch_mpi.runtime import runtime

MESSAGES_IN_FLIGHT = 4
CLOSE_SECONDS = 1.0
_MESSAGE_BYTES = ENVELOPE_BYTES + MAX_PAYLOAD_BYTES


class MpiTransport(Transport):
    name = "mpi"

    def open(self, setup: Setup) -> Endpoint:
        try:
            return MpiEndpoint(setup)
        except (ImportError, RuntimeError) as error:
            raise TransportUnavailableError(str(error)) from error


class MpiEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._links: dict[int, MpiLink] = {}
        self.card = json.dumps([runtime().world, runtime().rank])

    def connect(self, cards: Mapping[int, str], deadline: float) -> Mapping[int, Link]:
        started, rank = runtime(), self._setup.rank
        places = {peer: json.loads(card) for peer, card in sorted(cards.items())}
        for peer, (world, _) in places.items():
            if world != started.world:
                raise TcclError(
                    f"rank {rank} and rank {peer} were started by different mpiexecs; the MPI bridge needs one for all",
                    (rank, peer),
                )
        communicator = started.mpi.COMM_WORLD.Dup()
        pool: deque[np.ndarray] = deque(maxlen=4 * MESSAGES_IN_FLIGHT)
        self._links = {peer: MpiLink(communicator, place, pool, self._setup) for peer, (_, place) in places.items()}
        return self._links

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        while (busy := [link for link in self._links.values() if not link.drained]) and time.monotonic() < deadline:
            for link in busy:
                link.progress()
            time.sleep(1e-3)
        if busy:
            runtime().stuck = True
            _abandoned.append(self._links)


class _PooledParcel(Parcel):
    __slots__ = ("buffer", "pool")
    buffer: np.ndarray
    pool: deque[np.ndarray]

    def release(self) -> None:
        self.pool.append(self.buffer)


class MpiLink(Link):
    """A link over MPI's point-to-point messages.

    Large messages pass through a few reused buffers, so an RDMA library registers that memory only once.
    """

    def __init__(self, communicator: Any, place: int, pool: deque[np.ndarray], setup: Setup) -> None:
        super().__init__()
        self._communicator = communicator
        self._place = place
        self._pool = pool
        self._reactor = setup.reactor
        self._status = runtime().mpi.Status()
        self._sending: deque[tuple[Any, np.ndarray]] = deque()
        self._receiving: deque[tuple[Any, np.ndarray, int]] = deque()

    def start(self, inbox: Inbox) -> None:
        super().start(inbox)
        self._reactor.polled.append(self)

    def send(self, envelope: bytes, payload: memoryview, item_bytes: int) -> bool:
        if len(payload) > SMALL_PAYLOAD_BYTES and len(self._sending) >= MESSAGES_IN_FLIGHT:
            return False
        size_bytes = ENVELOPE_BYTES + len(payload)
        buffer = self._buffer(size_bytes)
        buffer.data[:ENVELOPE_BYTES], buffer.data[ENVELOPE_BYTES:size_bytes] = envelope, payload
        self._sending.append((self._communicator.Isend(buffer[:size_bytes], self._place), buffer))
        self._reactor.writing.add(self)
        self.counters["bytes_sent"] += len(payload)
        return True

    def progress(self) -> None:
        while self._sending and self._sending[0][0].Test():
            self._recycle(self._sending.popleft()[1])
            self._reactor.moves += 1
        if not self._sending:
            self._reactor.writing.discard(self)
        while len(self._receiving) < MESSAGES_IN_FLIGHT:
            message = self._communicator.Improbe(self._place, status=self._status)
            if message is None:
                break
            size_bytes = self._status.Get_count()
            buffer = self._buffer(size_bytes)
            self._receiving.append((message.Irecv(buffer[:size_bytes]), buffer, size_bytes))
        while self._receiving and self._receiving[0][0].Test():
            _, buffer, size_bytes = self._receiving.popleft()
            envelope, payload = bytes(buffer[:ENVELOPE_BYTES]), buffer.data[ENVELOPE_BYTES:size_bytes]
            if len(buffer) == _MESSAGE_BYTES:
                parcel = _PooledParcel(envelope, payload)
                parcel.buffer, parcel.pool = buffer, self._pool
                self.inbox.deliver(parcel)
            else:
                self.inbox.deliver(Parcel(envelope, payload))

    @property
    def drained(self) -> bool:
        return not self._sending and not self._receiving

    def _buffer(self, size_bytes: int) -> np.ndarray:
        if size_bytes <= ENVELOPE_BYTES + SMALL_PAYLOAD_BYTES:
            return np.empty(size_bytes, np.uint8)
        return self._pool.pop() if self._pool else np.empty(_MESSAGE_BYTES, np.uint8)

    def _recycle(self, buffer: np.ndarray) -> None:
        if len(buffer) == _MESSAGE_BYTES:
            self._pool.append(buffer)


# MPI may still use the buffers of requests that never finished.
_abandoned: list[object] = []
