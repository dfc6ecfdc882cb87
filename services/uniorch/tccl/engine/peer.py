"""Sorts what arrives from one peer into channels, so that all groups share one link without holding each other up."""

from __future__ import annotations

import json
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from uniorch.tccl.reactor import Reactor
from uniorch.tccl.transport import ENVELOPE_BYTES, MAX_PAYLOAD_BYTES, Link, Parcel

# An envelope is a channel's key and then the call's stamp.
KEY = struct.Struct("<Qi")  # the group's id, lane
KEY_BYTES = KEY.size
WINDOW_BYTES = 4 * MAX_PAYLOAD_BYTES
MESSAGE_COST_BYTES = 512
NOTHING = memoryview(b"")

_CREDIT_KEY = KEY.pack(0, 0)
_CREDIT = struct.Struct(f"<{KEY_BYTES}s{KEY_BYTES}sQ8x")
_NOTICE = KEY.pack(0, 1).ljust(ENVELOPE_BYTES, b"\0")


class Channel:
    """One ordered stream in each direction. Credit bounds what a sender may pile up at a receiver that is late."""

    __slots__ = ("arrived", "claimed", "credit_bytes", "expected", "owed_bytes", "target")

    def __init__(self) -> None:
        self.arrived: deque[Parcel] = deque()
        self.credit_bytes = WINDOW_BYTES
        self.owed_bytes = 0
        self.claimed = False
        self.expected = b""
        self.target: memoryview | None = None


class Channels(dict[bytes, Channel]):
    def __missing__(self, key: bytes) -> Channel:
        channel = self[key] = Channel()
        return channel


class Peer:
    """Another rank. Notices are the small JSON messages by which ranks report on calls and close their links."""

    def __init__(
        self, rank: int, link: Link, reactor: Reactor, on_notice: Callable[[Peer, dict[str, Any]], None]
    ) -> None:
        self.rank = rank
        self.link = link
        self.channels = Channels()
        self.closed: str | None = None
        """Set once it has said that it is closing. It follows "rank N", like a link's failure."""
        self._reactor = reactor
        self._on_notice = on_notice
        link.start(self)

    @property
    def gone(self) -> str | None:
        return self.closed or self.link.failure

    def deliver(self, message: Parcel) -> None:
        self._reactor.moves += 1
        key = message.envelope[:KEY_BYTES]
        if key == _CREDIT_KEY:
            _, credited, amount_bytes = _CREDIT.unpack(message.envelope)
            self.channels[credited].credit_bytes += amount_bytes
        elif message.envelope == _NOTICE:
            self._on_notice(self, json.loads(bytes(message.payload)))
        else:
            self.channels[key].arrived.append(message)

    def destination(self, envelope: bytes, size_bytes: int) -> memoryview | None:
        channel = self.channels.get(envelope[:KEY_BYTES])
        if channel is None or channel.target is None or channel.arrived or envelope != channel.expected:
            return None
        return channel.target if len(channel.target) == size_bytes else None

    def credit(self, key: bytes, channel: Channel, size_bytes: int) -> None:
        channel.owed_bytes += size_bytes + MESSAGE_COST_BYTES
        if channel.owed_bytes >= WINDOW_BYTES // 2:
            self.link.send(_CREDIT.pack(_CREDIT_KEY, key, channel.owed_bytes), NOTHING, 1)
            channel.owed_bytes = 0

    def notify(self, **notice: Any) -> None:
        if not self.gone:
            self.link.send(_NOTICE, memoryview(json.dumps(notice).encode()), 1)
