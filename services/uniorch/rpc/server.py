"""A gRPC server with health and reflection, on which every call needs a token, and TLS unless it is on loopback."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from uniorch.core.caller import Caller
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.host.network import is_loopback
from uniorch.rpc.access import Access, current_caller
from uniorch.rpc.channels import MAX_MESSAGE_BYTES, TLS_PREFIX, join_address, split_address
from uniorch.rpc.errors import status_of
from uniorch.rpc.state import Identity, StateFolder

# Given a call's method and metadata, names the caller or raises.
Check = Callable[[str, Mapping[str, Any]], Caller]
# Told of a call that the check has refused: its method, its metadata, the peer's address and the reason.
Refused = Callable[[str, Mapping[str, Any], str, UniOrchError], None]

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Else a second server would share the port silently, and take half of the calls.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Guard(grpc.aio.ServerInterceptor):
    """Checks the token before a request is read, and turns UniOrch's errors into status codes."""

    def __init__(self, check: Check, refused: Refused | None) -> None:
        self._check, self._refused = check, refused

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        check = partial(self._check, details.method, dict(details.invocation_metadata or ()))
        try:
            caller = check()
        except UniOrchError as error:
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, details, error))
        handler = await continuation(details)
        if handler is None or details.method.startswith("/grpc."):
            return handler
        if handler.unary_unary:
            return handler._replace(unary_unary=partial(_unary, handler.unary_unary, caller))
        return handler._replace(unary_stream=partial(_stream, handler.unary_stream, caller, check))

    async def _refuse(self, details: Any, error: UniOrchError, _requests: Any, context: Any) -> None:
        if self._refused:
            self._refused(details.method, dict(details.invocation_metadata or ()), context.peer(), error)
        await context.abort(*status_of(error))


async def _unary(method: Callable[..., Awaitable[Any]], caller: Caller, request: Any, context: Any) -> Any:
    current_caller.set(caller)
    try:
        return await method(request, context)
    except UniOrchError as error:
        await context.abort(*status_of(error))


async def _stream(
    method: Callable[..., Any], caller: Caller, check: Callable[[], Caller], request: Any, context: Any
) -> AsyncIterator[Any]:
    current_caller.set(caller)
    try:
        async with aclosing(method(request, context)) as responses:
            async for response in responses:
                check()  # The token may have been revoked since.
                yield response
    except UniOrchError as error:
        await context.abort(*status_of(error))


def required_identity(state: StateFolder, listen: str) -> Identity | None:
    """What a listener of the head presents: nothing on loopback, and beyond it the state folder's certificate."""
    if is_loopback(split_address(listen)[0]):
        return None
    if identity := state.identity():
        return identity
    raise InputError(f"{listen} is open to the network, so it needs TLS; run 'uniorch certs --state {state.path}'")


@asynccontextmanager
async def serving(
    listen: str,
    state: StateFolder,
    services: Sequence[str],
    register: Callable[[grpc.aio.Server], None],
    *,
    check: Check | None = None,
    refused: Refused | None = None,
    identity: Identity | None = None,
    options: Sequence[tuple[str, int]] = (),
) -> AsyncIterator[str]:
    """Serves what ``register`` adds, and yields the address at which this machine reaches it."""
    host, port = split_address(listen)
    host = "127.0.0.1" if host == "localhost" else host  # With two addresses, getting either would count as success.
    identity = identity or required_identity(state, listen)
    server = grpc.aio.server(
        interceptors=[_Guard(check or Access(state).check, refused)], options=list(dict([*_OPTIONS, *options]).items())
    )
    register(server)
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        if identity:
            port = server.add_secure_port(join_address(host, port), grpc.ssl_server_credentials([identity]))
        else:
            port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        problem = _why_not(host, port) or f"its certificate or key is unusable; make {state.tls} anew"
        raise UniOrchError(f"cannot listen on {listen}: {problem}") from None
    for name in ("", *services):
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    try:
        yield (TLS_PREFIX if identity else "") + join_address(_ANY_ADDRESS.get(host, host), port)
    finally:
        await checker.enter_graceful_shutdown()
        await server.stop(grace=0.5)


def _why_not(host: str, port: int) -> str:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return str(error.strerror).partition(" (while")[0].lower() + "; choose another with --listen"
    return ""
