"""Passes each call through the filters and forwards it as bytes, with its deadline, cancellation and errors."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from uniorch.core.errors import UniOrchError
from uniorch.gateway.calls import RoutedCall
from uniorch.gateway.chain import Chain, Steps
from uniorch.gateway.counts import Counts
from uniorch.gateway.filter import NOBODY, Filter, Outcome
from uniorch.gateway.routes import ROUTES, SERVICES, Route
from uniorch.gateway.upstream import Upstream
from uniorch.rpc.access import Access, current_caller
from uniorch.rpc.errors import status_of

# A client gives up a moment before the deadline that it sent.
_DEADLINE_SLACK_SECONDS = 0.02
# Stands for every path that is not routed, since callers could make up any number of them.
_OTHER = replace(ROUTES["GetJob"], name="other")
_BY_PATH = {route.path: route for route in ROUTES.values()}

log = logging.getLogger(__name__)


class Proxy:
    """The handler of every routed call.

    ``unary`` and ``stream`` serve the status page too. They raise gRPC's errors as well as UniOrch's.
    """

    def __init__(self, access: Access, chain: Chain, upstream: Upstream) -> None:
        self.access, self.chain, self.upstream, self.counts = access, chain, upstream, Counts()

    def register(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, dict[str, Any]] = {service: {} for service in SERVICES}
        for route in ROUTES.values():
            if route.streaming:
                handler = grpc.unary_stream_rpc_method_handler(partial(self._serve_stream, route))
            else:
                handler = grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, route))
            handlers[route.service][route.name] = handler
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in handlers.items()])

    async def unary(self, call: RoutedCall) -> bytes:
        steps = self._begin(call)
        try:
            await _check(call, steps)
            response = await call.forward()
            if steps.respond:
                response = await _respond(call, steps, response)
        except BaseException as error:
            self._end(call, steps, error)
            raise
        self._end(call, steps, None)
        return response

    async def stream(self, call: RoutedCall) -> AsyncGenerator[bytes, None]:
        """Reads the next message only when the last one has been taken."""
        steps, responses = self._begin(call), None
        try:
            await _check(call, steps)
            responses = call.forward()
            async for response in responses:
                yield await _respond(call, steps, response) if steps.respond else response
        except BaseException as error:
            if responses is not None:
                responses.cancel()
            self._end(call, steps, error)
            raise
        self._end(call, steps, None)

    def refused(self, path: str, metadata: Mapping[str, Any], peer: str, error: UniOrchError) -> None:
        """Tells the filters of a call that its token did not allow."""
        caller = NOBODY
        with suppress(UniOrchError):
            caller = self.access.check("/grpc.health.v1.Health/Check", metadata)  # Every role may call this.
        call = RoutedCall(self.upstream, _BY_PATH.get(path, _OTHER), caller, b"", metadata, peer, None)
        call.refused_by = "authentication"
        self._end(call, self._begin(call), error)

    def _received(self, route: Route, request: bytes, context: Any) -> RoutedCall:
        metadata, timeout_seconds = dict(context.invocation_metadata()), context.time_remaining()
        del metadata["authorization"]
        peer = context.peer()  # Asking once the call is over crashes gRPC.
        return RoutedCall(self.upstream, route, current_caller.get(), request, metadata, peer, timeout_seconds)

    async def _serve_unary(self, route: Route, request: bytes, context: Any) -> bytes:
        try:
            return await self.unary(self._received(route, request, context))
        except grpc.aio.AioRpcError as error:
            return await _pass_on(route, error, context)

    async def _serve_stream(self, route: Route, request: bytes, context: Any) -> AsyncIterator[bytes]:
        try:
            async with aclosing(self.stream(self._received(route, request, context))) as responses:
                async for response in responses:
                    yield response
        except grpc.aio.AioRpcError as error:
            await _pass_on(route, error, context)

    def _begin(self, call: RoutedCall) -> Steps:
        self.counts.open_calls[call.method] += 1
        return self.chain.steps(call.method, call.caller.team)

    def _end(self, call: RoutedCall, steps: Steps, error: BaseException | None) -> None:
        code, details = ("OK", "") if error is None else _status(call, error)
        outcome = Outcome(code, details, time.monotonic() - call.started_at, call.refused_by)
        self.counts.open_calls[call.method] -= 1
        self.counts.add(call.method, outcome)
        for each in steps.finish:
            try:
                each.finish(call, outcome)
            except Exception:
                log.exception("filter '%s' failed after a call of %s", each.name, call.method)


async def _check(call: RoutedCall, steps: Steps) -> None:
    for each in steps.check:
        try:
            await each.check(call)
        except Exception as error:
            raise _refusal(call, each, error) from None


async def _respond(call: RoutedCall, steps: Steps, response: bytes) -> bytes:
    for each in steps.respond:
        try:
            response = await each.respond(call, response)
            if not isinstance(response, bytes):
                raise TypeError(f"respond() returned {type(response).__name__}, not bytes")
        except Exception as error:
            raise _refusal(call, each, error) from None
    return response


def _refusal(call: RoutedCall, source: Filter, error: Exception) -> Exception:
    """A filter that breaks lets nothing through."""
    call.refused_by = source.name
    if isinstance(error, UniOrchError | grpc.aio.AioRpcError):
        return error
    log.error("filter '%s' failed on a call of %s", source.name, call.method, exc_info=error)
    return UniOrchError(f"the gateway's filter '{source.name}' failed; its administrator finds why in the log")


def _status(call: RoutedCall, error: BaseException) -> tuple[str, str]:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code().name, error.details() or ""
    if isinstance(error, UniOrchError):
        code, details = status_of(error)
        return code.name, details
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        left = call.seconds_left()
        return "DEADLINE_EXCEEDED" if left is not None and left < _DEADLINE_SLACK_SECONDS else "CANCELLED", ""
    return "UNKNOWN", repr(error)


async def _pass_on(route: Route, error: grpc.aio.AioRpcError, context: Any) -> Any:
    lost = error.code() == grpc.StatusCode.UNAVAILABLE
    details = f"behind it, {route.backend} is down: {error.details()}" if lost else error.details()
    await context.abort(error.code(), details or "", tuple(error.trailing_metadata() or ()))
