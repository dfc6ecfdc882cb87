"""The gateway's connections to the services behind it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from uniorch.core.caller import Caller
from uniorch.core.formats.files import Watched
from uniorch.gateway.routes import AGENT_METHODS, FILE_SERVICE, ROUTES, Route
from uniorch.rpc.access import on_behalf_of
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.paging import MAX_PAGE_SIZE
from uniorch.rpc.state import StateFolder

_OPTIONS = (
    # Each kind of traffic has its own connection, so that none queues behind another.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC widens its window to many MiB on a fast link, and would fill that for each client that stops reading.
    ("grpc.http2.bdp_probe", 0),
    # Whether to try again is for the client to decide.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)


class Upstream:
    def __init__(self, state: StateFolder) -> None:
        self._state = state
        (self._token,) = bearer(state.token())
        self._announcements = {
            each.backend: Watched(state.path / f"{each.backend}.address") for each in ROUTES.values()
        }
        self._addresses: dict[str, str] = {}
        self._channels: dict[tuple[str, str], grpc.aio.Channel] = {}
        self._stubs: dict[tuple[str, Route], Any] = {}

    def start(self, route: Route, address: str, caller: Caller, request: bytes, timeout_seconds: float | None) -> Any:
        """A gRPC call of bytes. Without an ``address``, it goes to the service that owns the method."""
        address = address or self._address(route.backend)
        stub = self._stubs.get((address, route)) or self._connect(address, route)
        return stub(request, metadata=(self._token, on_behalf_of(caller)), timeout=timeout_seconds)

    async def aclose(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    def _address(self, backend: str) -> str:
        if self._announcements[backend].changed():
            self._addresses.pop(backend, None)
        if backend not in self._addresses:
            self._addresses[backend] = self._state.address(backend)
        return self._addresses[backend]

    def _connect(self, address: str, route: Route) -> Any:
        lane = "agents" if route.name in AGENT_METHODS else "streams" if route.streaming else "calls"
        options: Sequence[tuple[str, int]] = _OPTIONS
        if route.service == FILE_SERVICE:  # No stream is among them, and their pieces need a wide window.
            lane, options = "files", [each for each in _OPTIONS if each[0] != "grpc.http2.bdp_probe"]
        if (address, lane) not in self._channels:
            self._channels[address, lane] = open_channel(grpc.aio, address, self._state.authority(), options=options)
        channel = self._channels[address, lane]
        self._stubs[address, route] = (channel.unary_stream if route.streaming else channel.unary_unary)(route.path)
        return self._stubs[address, route]


async def every_page(send: Callable[[bytes], Awaitable[bytes]], route: Route, **fields: Any) -> list[Any]:
    """The entries of a ``List`` method, which are the first field of each response."""
    request, entries = route.request_type(page_size=MAX_PAGE_SIZE, **fields), []
    while True:
        page = route.response_type.FromString(await send(request.SerializeToString()))
        entries.extend(getattr(page, page.DESCRIPTOR.fields[0].name))
        if not page.next_page_token:
            return entries
        request.page_token = page.next_page_token
