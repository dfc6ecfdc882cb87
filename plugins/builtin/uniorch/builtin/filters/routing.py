"""Sends some calls to another instance of their service."""

from __future__ import annotations

import re

from pydantic import field_validator

from uniorch.gateway.filter import Call, Filter, FilterOptions

_FILE_METHODS = ("OfferFiles", "PutFile", "ListKeptRun", "ReadKeptRun", "DropKeptRun")


class RouteOptions(FilterOptions):
    to: str

    @field_validator("methods")
    @classmethod
    def _with_the_jobs_files(cls, methods: tuple[str, ...]) -> tuple[str, ...]:
        """They must be on the head that gets the job."""
        return (*methods, *_FILE_METHODS) if "submitjob" in map(str.lower, methods) else methods

    @field_validator("to")
    @classmethod
    def _is_an_address(cls, address: str) -> str:
        found = re.fullmatch(r"(?:tls://)?(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", address, re.ASCII)
        if not found or not 0 < int(found[1]) < 1 << 16:
            raise ValueError(f"'{address:.80}' is not an address; write HOST:PORT, such as 127.0.0.1:7471")
        return address


class Routing(Filter):
    """The filter that changes a call's address. Of several that match, the first holds."""

    name = "route"
    Options = RouteOptions

    async def check(self, call: Call) -> None:
        call.address = call.address or self.options.to
