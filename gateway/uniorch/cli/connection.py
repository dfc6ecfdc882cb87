"""The flags with which a command finds the gateway."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from uniorch.sdk import AsyncClient, Client
    from uniorch.sdk.calls import Endpoint

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
StateOption = Annotated[Path | None, typer.Option(metavar="DIR", help="The head's state folder, on its own machine.")]
TokenFileOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Holds the token; else UNIORCH_TOKEN.")]
CaOption = Annotated[Path | None, typer.Option(metavar="FILE", help="The head's tls/ca.pem; else UNIORCH_CA.")]


@dataclass(frozen=True)
class Connection:
    """The gateway's address and a caller's credentials, as flags."""

    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The gateway; else UNIORCH_ADDRESS.")] = None
    token_file: TokenFileOption = None
    ca: CaOption = None
    state: StateOption = None

    def client(self) -> Client:
        from uniorch.sdk import Client

        return self._opened(Client)

    def async_client(self) -> AsyncClient:
        from uniorch.sdk import AsyncClient

        return self._opened(AsyncClient)

    def _opened(self, kind: Any) -> Any:
        from uniorch.cli.transfer_progress import TransferProgress

        client = kind(self.address, token=self._token(), state=self.state, ca=self.ca, on_transfer=TransferProgress())
        if self.token_file:
            client._files.connection.endpoint.way["token_file"] = str(self.token_file.absolute())
        return client

    def or_as_submitted(self, job_id: str) -> Connection:
        """Unless the user names a gateway, the one to which this user submitted the job."""
        from uniorch.sdk.calls import ADDRESS_VARIABLE
        from uniorch.sdk.files.kept import way_to

        if self.address or self.state or os.environ.get(ADDRESS_VARIABLE):
            return self
        way = way_to(job_id)
        paths = {flag: getattr(self, flag) or Path(way[flag]) for flag in ("token_file", "ca", "state") if flag in way}
        return replace(self, address=way.get("address"), **paths)

    def endpoint(self) -> Endpoint:
        from uniorch.sdk.calls import locate

        return locate(self.address, self._token(), self.state, self.ca)

    def _token(self) -> str | None:
        from uniorch.rpc.state import read_token

        return read_token(self.token_file) if self.token_file else None


def with_flags(group: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the fields of a dataclass as flags. It receives them, as one object, before its own."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]
        flags = inspect.signature(group).parameters
        hints = inspect.get_annotations(group, eval_str=True)
        added = [each.replace(kind=each.KEYWORD_ONLY, annotation=hints[name]) for name, each in flags.items()]

        @wraps(command)
        def call(*groups: Any, **arguments: Any) -> None:
            command(group(**{name: arguments.pop(name) for name in flags}), *groups, **arguments)

        call.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return call

    return decorate


connected = with_flags(Connection)
