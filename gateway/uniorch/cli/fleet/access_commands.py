"""``uniorch token`` and ``uniorch certs``. They work on the head's state folder, as its owner."""

from __future__ import annotations

import os
import socket
import sys
import time
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uniorch.cli.connection import JsonOption, StateOption
from uniorch.cli.output.terminal import make_console, make_table, print_json
from uniorch.core.errors import InputError
from uniorch.core.host.folders import state_folder

if TYPE_CHECKING:
    from uniorch.rpc.state import StateFolder
    from uniorch.rpc.tokens import TokenRecord, Tokens

tokens = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Create, list and revoke tokens, on the head.")


class Role(str, Enum):
    viewer = "viewer"
    member = "member"
    admin = "admin"
    agent = "agent"


@tokens.command()
def create(
    user: Annotated[str, typer.Argument(metavar="USER", help="Who it is for.", show_default=False)],
    team: Annotated[str, typer.Option("--team", metavar="TEAM")] = "default",
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.member,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file for it, in place of printing.")] = None,
    state: StateOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a new token. Only its hash is kept, so it cannot be shown again."""
    from uniorch.core.formats.files import explained

    store = _tokens(state)
    record, token = store.create(user, team, role.value)
    if to:
        try:
            with explained(to), os.fdopen(os.open(to, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(token, file=file)
        except InputError:
            store.revoke(record.id)
            raise
    if as_json:
        print_json({**_public(record), **({} if to else {"token": token})})
    elif to:
        print(f"token {record.id} for {user} is in {to}", file=sys.stderr)
    else:
        print(token)


@tokens.command("list")
def list_tokens(state: StateOption = None, as_json: JsonOption = False) -> None:
    """List the tokens that are valid."""
    records = _tokens(state).records()
    if as_json:
        print_json({"tokens": list(map(_public, records))})
    else:
        rows = ((r.id, r.user, r.team, r.role, time.strftime("%F %R", time.localtime(r.created_at))) for r in records)
        make_console().print(make_table(("id", "user", "team", "role", "created"), rows, left_columns=5))


@tokens.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="ID_OR_USER", show_default=False)],
    state: StateOption = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke a token, or all of a user's. Jobs that were submitted with it go on."""
    revoked = _tokens(state).revoke(which)
    if as_json:
        print_json({"tokens": list(map(_public, revoked))})
    else:
        print("\n".join(f"token {record.id} of {record.user} is revoked" for record in revoked))


def certs(
    host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further name or address of the head. May be repeated.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Make or renew the head's TLS certificate, for this machine's names and addresses."""
    import psutil

    from uniorch.rpc.certificates import make_head_certificates

    entries = (entry for each in psutil.net_if_addrs().values() for entry in each if "%" not in entry.address)
    own = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    names = list(dict.fromkeys([*(host or ()), socket.gethostname(), "localhost", "127.0.0.1", "::1", *own]))
    folder = _folder(state)
    make_head_certificates(folder, names)
    print(f"The certificate is for {', '.join(names)}. Running services use it once they are restarted.")
    print(f"Give {folder.tls / 'ca.pem'} to users and agents.")


def _folder(state: Path | None) -> StateFolder:
    from uniorch.rpc.state import StateFolder

    (folder := StateFolder((state or state_folder()).absolute())).create()
    return folder


def _tokens(state: Path | None) -> Tokens:
    from uniorch.rpc.tokens import Tokens

    return Tokens(_folder(state).path)


def _public(record: TokenRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if key != "sha256"}
