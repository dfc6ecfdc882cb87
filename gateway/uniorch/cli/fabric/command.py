"""The commands of ``uniorch fabric`` and their flags."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from uniorch.cli.connection import Connection, JsonOption, connected

app = typer.Typer(help="Give each team a network of its own, with BGP EVPN and VXLAN.", no_args_is_help=True)

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="List the changes, and make none.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Go ahead although it cuts off running jobs.")]


@app.command()
@connected
def apply(
    connection: Connection,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The spines, leaves and teams.", show_default=False)],
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    wait: Annotated[int, typer.Option(min=0, max=3600, metavar="SECONDS", help="For sessions and routes.")] = 30,
    as_json: JsonOption = False,
) -> None:
    """Make the nodes match a fabric file, and keep them so."""
    from uniorch.cli.fabric.calls import run_apply

    run_apply(connection, file, wait, dry_run=dry_run, force=force, as_json=as_json)


@app.command()
@connected
def status(connection: Connection, as_json: JsonOption = False) -> None:
    """Show the teams' networks, each node's state and its BGP sessions."""
    from uniorch.cli.fabric.calls import run_status

    run_status(connection, "", as_json=as_json)


@app.command()
@connected
def routes(
    connection: Connection,
    node: Annotated[str, typer.Argument(metavar="NODE", help="A spine or a leaf.", show_default=False)],
    as_json: JsonOption = False,
) -> None:
    """Show a node's EVPN routes."""
    from uniorch.cli.fabric.calls import run_status

    run_status(connection, node, as_json=as_json)


@app.command()
@connected
def down(
    connection: Connection, dry_run: DryRunOption = False, force: ForceOption = False, as_json: JsonOption = False
) -> None:
    """Remove all that the fabric made. Later jobs run on the ordinary network."""
    from uniorch.cli.fabric.calls import run_down

    run_down(connection, dry_run=dry_run, force=force, as_json=as_json)
