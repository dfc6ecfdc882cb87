"""Connections to the services."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from uniorch.core.errors import InputError
from uniorch.core.host.network import is_loopback
from uniorch.rpc.errors import calling
from uniorch.rpc.state import AGENT_NAME, StateFolder
from uniorch.v1 import files_pb2_grpc, hal_pb2_grpc, hhem_pb2_grpc, tccl_pb2_grpc

MAX_MESSAGE_BYTES = 16 << 20
# Off loopback, TLS is used anyway. This marks a listener that also asks for it on loopback.
TLS_PREFIX = "tls://"
CALL_SECONDS = 30.0
# For calls that may download a config or measure devices and links.
SLOW_CALL_SECONDS = 900.0

CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # http_proxy is meant for the internet; it must never see cluster calls.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A container comes back at another address. By default gRPC tries the old one for 20 s, and keeps a name for 30 s.
    ("grpc.min_reconnect_backoff_ms", 4000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().removeprefix(TLS_PREFIX).rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise InputError(f"'{address}' is not an address; write HOST:PORT, such as 127.0.0.1:7460")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


def open_channel(
    module: Any,
    address: str,
    authority: bytes | None = None,
    *,
    name: str = "",
    options: Sequence[tuple[str, Any]] = (),
) -> Any:
    """``module`` is ``grpc`` or ``grpc.aio``. A token never leaves the machine unencrypted."""
    host, port = split_address(address)
    if is_loopback(host) and not address.startswith(TLS_PREFIX):
        return module.insecure_channel(join_address(host, port), options=(*CHANNEL_OPTIONS, *options))
    options = (*CHANNEL_OPTIONS, *options, *([("grpc.ssl_target_name_override", name)] if name else []))
    return module.secure_channel(join_address(host, port), grpc.ssl_channel_credentials(authority), options=options)


@dataclass(frozen=True)
class AgentAccess:
    """How the head calls an agent. There is no ``certificate`` on loopback."""

    address: str
    token: str = field(repr=False)
    certificate: bytes = field(default=b"", repr=False)


class Peer:
    """A stub whose calls carry the token and a deadline, and raise UniOrch's errors."""

    def __init__(self, name: str, stub: Any, token: str, *headers: tuple[str, str]) -> None:
        self._name, self._stub, self._metadata = name, stub, (*bearer(token), *headers)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = getattr(self._stub, method)
        return partial(self._stream if isinstance(call, grpc.aio.UnaryStreamMultiCallable) else self._unary, call)

    async def _unary(self, call: Any, request: Any, timeout: float = CALL_SECONDS) -> Any:
        with calling(self._name):
            return await call(request, metadata=self._metadata, timeout=timeout)

    async def _stream(self, call: Any, request: Any) -> AsyncIterator[Any]:
        responses = call(request, metadata=self._metadata)
        try:
            with calling(self._name):
                async for response in responses:
                    yield response
        finally:
            responses.cancel()


class Peers:
    """One service's channels to the others. An address is looked up for each call, so services start in any order."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self.token = state.join_token or state.token()
        self._channels: dict[tuple[str, bytes], grpc.aio.Channel] = {}
        self._peers: dict[tuple[object, ...], Peer] = {}

    def channel(self, address: str, certificate: bytes = b"") -> grpc.aio.Channel:
        if (address, certificate) not in self._channels:
            authority, name = (certificate, AGENT_NAME) if certificate else (self.state.authority(), "")
            self._channels[address, certificate] = open_channel(grpc.aio, address, authority, name=name)
        return self._channels[address, certificate]

    def hhem(self) -> Peer:
        return self._service("hhem", hhem_pb2_grpc.HhemServiceStub)

    def files(self) -> Peer:
        return self._service("hhem", files_pb2_grpc.FileServiceStub)

    def tccl(self) -> Peer:
        return self._service("tccl", tccl_pb2_grpc.TcclServiceStub)

    def agent(self, node: str, access: AgentAccess, stub: Callable[[Any], Any] = hal_pb2_grpc.HalServiceStub) -> Peer:
        return self._peer(f"the agent of node '{node}'", access, stub)

    async def aclose(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    def _service(self, name: str, stub: Callable[[Any], Any]) -> Peer:
        return self._peer(f"the {name.upper()} service", AgentAccess(self.state.address(name), self.token), stub)

    def _peer(self, name: str, access: AgentAccess, stub: Callable[[Any], Any]) -> Peer:
        if (name, access, stub) not in self._peers:
            channel = self.channel(access.address, access.certificate)
            self._peers[name, access, stub] = Peer(f"{name} at {access.address}", stub(channel), access.token)
        return self._peers[name, access, stub]
