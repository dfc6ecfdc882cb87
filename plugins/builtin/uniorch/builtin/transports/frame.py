"""The TCP bridge's frame. Pure: it turns messages into bytes, and bytes from anywhere into messages or an error."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from isal.isal_zlib import crc32

from uniorch.tccl.connect.handshake import MAGIC, PROTOCOL_VERSION
from uniorch.tccl.transport import ENVELOPE_BYTES, MAX_PAYLOAD_BYTES

CHECKED = 1
"""``payload_crc`` is valid."""
COMPRESSED = 2
"""The payload is zstd of the message's byte planes."""
ACKNOWLEDGE = 4
"""The sender would like its acknowledgement soon."""
_ALL_FLAGS = CHECKED | COMPRESSED | ACKNOWLEDGE

_FIELDS = struct.Struct(f"<4sHBBIIQQI{ENVELOPE_BYTES}s")
_CRC = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CRC.size


class CorruptFrameError(Exception):
    """The stream is damaged. Nothing after this point can be trusted."""


class Header(NamedTuple):
    flags: int
    item_bytes: int
    wire_bytes: int
    message_bytes: int
    sequence: int
    """Counts messages from 1. A frame with 0 only acknowledges."""
    acknowledged: int
    payload_crc: int
    envelope: bytes


def pack_header(header: Header) -> bytes:
    fields = _FIELDS.pack(MAGIC, PROTOCOL_VERSION, *header)
    return fields + _CRC.pack(crc32(fields))


def parse_header(data: bytes | bytearray) -> Header:
    """The header has a checksum of its own, always, so a damaged length is never acted on."""
    if _CRC.unpack_from(data, _FIELDS.size)[0] != crc32(data[: _FIELDS.size]):
        raise CorruptFrameError("the header's checksum is wrong")
    magic, version, *fields = _FIELDS.unpack_from(data)
    header = Header._make(fields)
    if magic != MAGIC or version != PROTOCOL_VERSION:
        raise CorruptFrameError(f"the frame is not of TCCL protocol {PROTOCOL_VERSION}")
    if header.flags & ~_ALL_FLAGS or not header.wire_bytes <= header.message_bytes <= MAX_PAYLOAD_BYTES:
        raise CorruptFrameError("the frame's flags or sizes are out of bounds")
    if header.flags & COMPRESSED:
        if not header.wire_bytes or not header.item_bytes or header.message_bytes % header.item_bytes:
            raise CorruptFrameError("the compressed frame does not hold whole elements")
    elif header.wire_bytes != header.message_bytes:
        raise CorruptFrameError("the frame's two sizes differ although it is not compressed")
    return header


class FrameReader:
    """The parser of a stream of frames.

    Reads without copying: the caller fills ``space`` from its start, and reports how much with :meth:`filled`.

    ``place`` is asked where each payload should go.
    """

    def __init__(self, place: Callable[[Header], memoryview]) -> None:
        self._place = place
        self._header_bytes = bytearray(HEADER_BYTES)
        self._header: Header | None = None
        self._payload = memoryview(b"")
        self._crc = 0
        self.space = memoryview(self._header_bytes)

    def filled(self, count: int) -> tuple[Header, memoryview] | None:
        """Returns the frame that these bytes complete. Raises :class:`CorruptFrameError`."""
        header = self._header
        if header is not None and header.flags & CHECKED:
            self._crc = crc32(self.space[:count], self._crc)
        self.space = self.space[count:]
        if self.space:
            return None
        if header is None:
            header = self._header = parse_header(self._header_bytes)
            self._crc = 0
            self.space = self._payload = self._place(header)
            if self.space:
                return None
        if header.flags & CHECKED and self._crc != header.payload_crc:
            raise CorruptFrameError("the payload's checksum is wrong")
        payload, self._payload = self._payload, memoryview(b"")
        self._header, self.space = None, memoryview(self._header_bytes)
        return header, payload

    def move_payload(self) -> None:
        """Goes on with the current payload in a private copy."""
        if self._header is not None:
            self._payload = memoryview(bytearray(self._payload))
            self.space = self._payload[len(self._payload) - len(self.space) :]
