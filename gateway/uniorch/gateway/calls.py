"""A call on its way through the gateway."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from uniorch.core.caller import Caller
from uniorch.core.errors import InputError
from uniorch.core.job import Job
from uniorch.core.resources import Script
from uniorch.gateway.filter import Call
from uniorch.gateway.routes import ROUTES, Route
from uniorch.gateway.upstream import Upstream, every_page
from uniorch.rpc.channels import CALL_SECONDS
from uniorch.rpc.convert import work_from_message


class RoutedCall(Call):
    """A call with its route, which can be forwarded."""

    refused_by = ""

    def __init__(
        self,
        upstream: Upstream,
        route: Route,
        caller: Caller,
        request: bytes,
        metadata: Mapping[str, Any],
        peer: str,
        timeout_seconds: float | None,
    ) -> None:
        self.route, self.method, self.caller, self.request, self.metadata = route, route.name, caller, request, metadata
        self._upstream, self._peer, self._timeout_seconds = upstream, peer, timeout_seconds
        self.started_at = time.monotonic()

    @property
    def peer(self) -> str:
        return unquote(self._peer).removeprefix("ipv4:").removeprefix("ipv6:")

    def seconds_left(self) -> float | None:
        return None if self._timeout_seconds is None else self.started_at + self._timeout_seconds - time.monotonic()

    def forward(self) -> Any:
        return self._upstream.start(self.route, self.address, self.caller, self.request, self.seconds_left())

    def message(self) -> Any:
        try:
            return self.route.request_type.FromString(self.request)
        except DecodeError:
            raise InputError(f"the request is not a {self.route.request_type.DESCRIPTOR.full_name}") from None

    def work(self) -> Job | Script:
        return work_from_message(self.message())

    async def listed(self, method: str, team: str, **fields: Any) -> list[Any]:
        route, viewer = ROUTES[method], Caller(self.caller.user, team, "viewer")
        return await every_page(
            lambda request: self._upstream.start(route, self.address, viewer, request, CALL_SECONDS), route, **fields
        )
