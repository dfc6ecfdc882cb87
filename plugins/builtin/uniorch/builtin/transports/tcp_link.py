"""Moves frames over a TCP connection, and over its replacements.

A message is kept until the peer acknowledges it. Damage and loss have one remedy: drop the connection, make another,
tell each other what has arrived, and send the rest again.
"""

from __future__ import annotations

import logging
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from isal.isal_zlib import crc32

from uniorch.builtin.transports.compression import Codec
from uniorch.builtin.transports.dialing import DialedLink
from uniorch.builtin.transports.frame import (
    ACKNOWLEDGE,
    CHECKED,
    COMPRESSED,
    CorruptFrameError,
    FrameReader,
    Header,
    pack_header,
)
from uniorch.tccl.reactor import Reactor
from uniorch.tccl.transport import MAX_PAYLOAD_BYTES, SMALL_PAYLOAD_BYTES, Parcel

ACKNOWLEDGE_EVERY = 64
MIN_COMPRESSED_BYTES = 2 << 10

_NOTHING = memoryview(b"")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Message:
    sequence: int
    envelope: bytes
    payload: memoryview
    message_bytes: int
    item_bytes: int
    flags: int
    crc: int


class _PooledParcel(Parcel):
    __slots__ = ("buffer", "pool")
    buffer: memoryview
    pool: deque[memoryview]

    def release(self) -> None:
        self.pool.append(self.buffer)


class TcpLink(DialedLink):
    """A link over TCP, with checksums and retransmission."""

    def __init__(
        self,
        peer: int,
        reactor: Reactor,
        checked: bool,
        compressing: bool,
        pool: deque[memoryview],
        dial: Callable[[], None],
    ) -> None:
        super().__init__(reactor, dial)
        self.ever_connected = False
        self.unreachable_since: float | None = None
        self._peer = peer
        self._flags = CHECKED if checked else 0
        self._compressing = compressing
        self._codec: Codec | None = None
        self._pool = pool
        self._reader = FrameReader(self._place)
        self._buffer: memoryview | None = None
        self._resuming = self._watching_writes = False
        self._sent = self._received = self._told = 0
        self._unacknowledged: deque[_Message] = deque()
        self._waiting: deque[_Message] = deque()
        self._writing: list[memoryview] = []

    def send(self, envelope: bytes, payload: memoryview, item_bytes: int) -> bool:
        size_bytes, flags = len(payload), self._flags
        small = size_bytes <= SMALL_PAYLOAD_BYTES
        if not small and (self._waiting or self._socket is None):
            return False
        self._sent += 1
        packed = None
        if self._compressing and size_bytes >= MIN_COMPRESSED_BYTES:
            packed = self._get_codec().compress(payload, item_bytes)
        if packed is not None:
            payload, flags = memoryview(packed), flags | COMPRESSED | ACKNOWLEDGE
            self.counters["bytes_saved"] += size_bytes - len(packed)
        elif small:
            payload = memoryview(bytes(payload))
            if not self.ever_connected:  # The call then lasts until the message has left this process.
                self.lent, flags = self._sent, flags | ACKNOWLEDGE
        else:
            self.lent, flags = self._sent, flags | ACKNOWLEDGE
        self.counters["bytes_sent"] += len(payload)
        crc = crc32(payload) if flags & CHECKED else 0
        message = _Message(self._sent, envelope, payload, size_bytes, item_bytes, flags, crc)
        self._unacknowledged.append(message)
        self._waiting.append(message)
        if not self._writing:
            self._write()
        return True

    def progress(self) -> None:
        if self._offers or self._socket is None:
            self._take_offers()
        if self._socket is None:
            return
        if self._writing:
            self._write()
        try:
            self._read(self._socket)
        except BlockingIOError:
            pass
        except CorruptFrameError as error:
            self.counters["corrupt_frames"] += 1
            if self.counters["corrupt_frames"] == 1:
                log.warning("a frame from rank %d was corrupt and will be sent again: %s", self._peer, error)
            self._lose()
        except OSError:
            self._lose()

    def flush(self) -> None:
        if self._told < self._received and self._socket is not None and not self._writing:
            self._acknowledge()

    def detach(self) -> None:
        for message in self._unacknowledged:
            message.payload = memoryview(bytes(message.payload))
        self._writing = [memoryview(bytes(part)) for part in self._writing]
        self._reader.move_payload()

    @property
    def drained(self) -> bool:
        return not self._unacknowledged

    def _get_codec(self) -> Codec:
        self._codec = self._codec or Codec()
        return self._codec

    def _adopt(self, connection: socket.socket) -> None:
        self._disconnect()
        if self._received:
            self.counters["reconnections"] += 1
        self._socket, self._resuming = connection, self.ever_connected
        self.connected = self.ever_connected = True
        self.unreachable_since = None
        self._reactor.watch(self, connection.fileno())
        self._acknowledge()

    def _disconnect(self) -> None:
        if self._socket is not None:
            self._reactor.unwatch(self._socket.fileno())
            self._socket.close()
        self._socket, self._watching_writes, self._writing = None, False, []
        self._reader = FrameReader(self._place)

    def _lose(self) -> None:
        self._disconnect()
        self.connected = bool(self._offers)
        self._dial()

    def _acknowledge(self) -> None:
        self._told = self._received
        self._writing = [memoryview(pack_header(Header(0, 0, 0, 0, 0, self._received, 0, b"")))]
        self._write()

    def _write(self) -> None:
        connection = self._socket
        if connection is None:
            return
        while self._writing or (self._waiting and not self._resuming):
            if not self._writing:
                self._writing = self._frame(self._waiting.popleft())
            try:
                count = connection.sendmsg(self._writing, (), _NO_SIGPIPE)
            except BlockingIOError:
                break
            except OSError:  # Reading reports it, once everything that did arrive has been read.
                break
            while self._writing and count >= len(self._writing[0]):
                count -= len(self._writing.pop(0))
            if self._writing:
                self._writing[0] = self._writing[0][count:]
                break
        if self._watching_writes != bool(self._writing):
            self._watching_writes = bool(self._writing)
            self._reactor.watch(self, connection.fileno(), writing=self._watching_writes)
            if self._told < self._received:
                self._reactor.owing.add(self)

    def _frame(self, message: _Message) -> list[memoryview]:
        payload = message.payload
        self._told = self._received
        header = Header(
            message.flags,
            message.item_bytes,
            len(payload),
            message.message_bytes,
            message.sequence,
            self._received,
            message.crc,
            message.envelope,
        )
        return [memoryview(pack_header(header)), payload]

    def _read(self, connection: socket.socket) -> None:
        """Stops after one frame, so that it is used while it is in the cache and the next one's place is known."""
        reader, frame = self._reader, None
        while frame is None:
            count = connection.recv_into(reader.space)
            if not count:
                raise ConnectionResetError
            frame = reader.filled(count)
        header, payload = frame
        if header.sequence not in (0, self._received + 1) or not self.returned <= header.acknowledged <= self._sent:
            raise CorruptFrameError("the frame is out of sequence")
        message = self._message(header, payload) if header.sequence else None
        self.returned = header.acknowledged
        while self._unacknowledged and self._unacknowledged[0].sequence <= header.acknowledged:
            self._unacknowledged.popleft()
        if self._resuming:
            self.counters["frames_resent"] += len(self._unacknowledged) - min(
                len(self._waiting), len(self._unacknowledged)
            )
            self._resuming, self._waiting = False, self._unacknowledged.copy()
            self._write()
        if message is not None:
            self._received += 1
            if header.flags & ACKNOWLEDGE or self._received - self._told >= ACKNOWLEDGE_EVERY:
                self._reactor.owing.add(self)
            self.inbox.deliver(message)

    def _place(self, header: Header) -> memoryview:
        self._buffer = None
        if not header.wire_bytes:
            return _NOTHING
        if not header.flags & COMPRESSED:
            destination = self.inbox.destination(header.envelope, header.wire_bytes)
            if destination is not None:
                return destination
        if header.wire_bytes <= SMALL_PAYLOAD_BYTES:
            return memoryview(bytearray(header.wire_bytes))
        self._buffer = self._take_buffer()
        return self._buffer[: header.wire_bytes]

    def _message(self, header: Header, payload: memoryview) -> Parcel:
        buffer = self._buffer
        if header.flags & COMPRESSED:
            packed, payload = payload, memoryview(bytearray(header.message_bytes))
            self._get_codec().expand(packed, header.item_bytes, payload)
            if buffer is not None:
                self._pool.append(buffer)
        elif buffer is not None:
            message = _PooledParcel(header.envelope, payload)
            message.buffer, message.pool = buffer, self._pool
            return message
        return Parcel(header.envelope, payload)

    def _take_buffer(self) -> memoryview:
        return self._pool.pop() if self._pool else memoryview(bytearray(MAX_PAYLOAD_BYTES))
