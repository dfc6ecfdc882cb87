"""The page's calls, which pass the same checks and filters as their caller's own."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from uniorch.core.caller import Caller
from uniorch.core.errors import UniOrchError
from uniorch.gateway.calls import RoutedCall
from uniorch.gateway.proxy import Proxy
from uniorch.gateway.routes import ROUTES, Route
from uniorch.gateway.upstream import every_page
from uniorch.rpc.channels import CALL_SECONDS
from uniorch.rpc.errors import calling


class Reader:
    def __init__(self, proxy: Proxy, authorization: str, peer: str) -> None:
        self._proxy, self._metadata, self._peer = proxy, {"authorization": authorization}, peer

    def caller(self, method: str = "ListJobs") -> Caller:
        try:
            return self._proxy.access.check(ROUTES[method].path, self._metadata)
        except UniOrchError as error:
            if self._metadata["authorization"]:  # Every visit starts without one.
                self._proxy.refused(ROUTES[method].path, self._metadata, self._peer, error)
            raise

    async def get(self, method: str, **fields: Any) -> Any:
        route = ROUTES[method]
        return route.response_type.FromString(await self._send(route, route.request_type(**fields).SerializeToString()))

    async def listed(self, method: str, **fields: Any) -> list[Any]:
        return await every_page(lambda request: self._send(ROUTES[method], request), ROUTES[method], **fields)

    async def past_events(self, job_id: str, **fields: int) -> AsyncGenerator[Any, None]:
        route = ROUTES["WatchJob"]
        request = route.request_type(job_id=job_id, past_only=True, **fields)
        with calling("HHEM"):
            async with aclosing(self._proxy.stream(self._call(route, request.SerializeToString()))) as responses:
                async for response in responses:
                    yield route.response_type.FromString(response)

    async def _send(self, route: Route, request: bytes) -> bytes:
        with calling("HHEM"):
            return await self._proxy.unary(self._call(route, request))

    def _call(self, route: Route, request: bytes) -> RoutedCall:
        caller = self.caller(route.name)
        return RoutedCall(self._proxy.upstream, route, caller, request, {}, self._peer, CALL_SECONDS)
