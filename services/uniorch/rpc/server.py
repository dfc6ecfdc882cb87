"""A gRPC server with health and reflection, on which every call needs a token, and TLS unless it is on loopback."""

from __future__ import annotations

import asyncio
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
from uniorch.rpc.tasks import in_background
from uniorch.rpc.vitals import Vitals

# The trailer in which a health check tells an admin of each problem.
PROBLEM_TRAILER = "uniorch-problem-bin"
HEALTH_SECONDS = 5.0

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
# gRPC drops trailers beyond 8 KiB.
_MAX_PROBLEMS, _MAX_PROBLEM_BYTES = 8, 600


class _Health(health.aio.HealthServicer):
    """gRPC's health service, which serves only while the vitals show no problem."""

    def __init__(self, vitals: Vitals, services: Sequence[str], is_admin: Callable[[Any], bool]) -> None:
        super().__init__()
        self._vitals, self._names, self._is_admin = vitals, ("", *services), is_admin

    async def Check(self, request: Any, context: Any) -> Any:
        problems = await self._refresh()
        if problems and self._is_admin(context):
            texts = (each.encode(errors="replace")[:_MAX_PROBLEM_BYTES] for each in problems[:_MAX_PROBLEMS])
            context.set_trailing_metadata([(PROBLEM_TRAILER, text) for text in texts])
        return await super().Check(request, context)

    async def keep_fresh(self) -> None:
        """For those who watch."""
        while True:
            await self._refresh()
            await asyncio.sleep(HEALTH_SECONDS)

    async def _refresh(self) -> list[str]:
        problems, answer = [each.text for each in self._vitals.problems()], health_pb2.HealthCheckResponse
        for name in self._names:
            await self.set(name, answer.NOT_SERVING if problems else answer.SERVING)
        return problems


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
    vitals: Vitals | None = None,
    check: Check | None = None,
    refused: Refused | None = None,
    identity: Identity | None = None,
    options: Sequence[tuple[str, int]] = (),
) -> AsyncIterator[str]:
    """Serves what ``register`` adds, and yields the address at which this machine reaches it."""
    host, port = split_address(listen)
    host = "127.0.0.1" if host == "localhost" else host  # With two addresses, getting either would count as success.
    identity = identity or required_identity(state, listen)
    caller_of = check or Access(state).check

    def is_admin(context: Any) -> bool:
        return caller_of(f"/{health.SERVICE_NAME}/Check", dict(context.invocation_metadata())).is_admin

    server = grpc.aio.server(
        interceptors=[_Guard(caller_of, refused)], options=list(dict([*_OPTIONS, *options]).items())
    )
    register(server)
    checker = _Health(vitals or Vitals(state.path), services, is_admin)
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
    await server.start()
    try:
        async with in_background(checker.keep_fresh()):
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
