"""The commands that look after a head: ``usage``, ``prune``, ``backup`` and ``restore``."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from uniorch.cli.connection import Connection, JsonOption, StateOption, connected
from uniorch.cli.fleet.flags import age_seconds
from uniorch.cli.output.terminal import print_json, printable
from uniorch.core.errors import InputError
from uniorch.core.formats.units import format_bytes
from uniorch.core.host.folders import state_folder


@connected
def usage(
    connection: Connection,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Such as 2026-03-01, or 30d for so long ago.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Without it: now. A day is left out.")] = None,
    by: Annotated[str, typer.Option(metavar="KEYS", help="Some of team, user and chip.")] = "team,user,chip",
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="For a spreadsheet.")] = False,
) -> None:
    """Show the device-hours of teams and users, and the time that their jobs waited or lost to faults."""
    from uniorch.cli.fleet import usage_report

    if as_json and as_csv:
        raise InputError("give only one of --json and --csv")
    keys, period = usage_report.keys_of(by), usage_report.period_of(since, until)
    with connection.client() as client:
        rows = usage_report.summed(client.usage(**period), keys)
    usage_report.show(rows, keys, period, as_json=as_json, as_csv=as_csv)


@connected
def prune(
    connection: Connection,
    logs: Annotated[str | None, typer.Option(metavar="AGE", help="The logs of jobs that ended that long ago.")] = None,
    jobs: Annotated[str | None, typer.Option(metavar="AGE", help="Such jobs altogether.")] = None,
    uploads: Annotated[str | None, typer.Option(metavar="AGE", help="Those that no job has needed since.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old logs, jobs and uploads from the head. An age such as 30d overrules the head's own retention."""
    ages = {"logs": logs, "jobs": jobs, "uploads": uploads}
    seconds = {f"{name}_seconds": age_seconds(f"--{name}", age) for name, age in ages.items()}
    with connection.client() as client:
        pruned = client.prune(**seconds, dry_run=dry_run)
    if as_json:
        print_json({**asdict(pruned), "dry_run": dry_run})
        return
    what = f"{pruned.jobs:,} jobs, the logs of {pruned.logs:,} more, and {pruned.uploads:,} uploads"
    print(f"{'Would remove' if dry_run else 'Removed'} {what}: {format_bytes(pruned.bytes)}.")
    if not (logs or jobs or pruned.logs or pruned.jobs):
        print("Jobs and logs go only by --jobs or --logs, or by the head's --keep-jobs or --keep-logs.")


def backup(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder.", show_default=False)],
    state: StateOption = None,
    files: Annotated[bool, typer.Option(help="With the models, data and runs that the head keeps for teams.")] = True,
) -> None:
    """Copy the head's state, on its machine. The head may go on running."""
    from uniorch.hhem.state.backup import back_up

    count = back_up((state or state_folder()).absolute(), folder.absolute(), with_files=files)
    print(printable(f"{folder} holds {count:,} jobs, and the head's tokens and keys; keep it private."))


def restore(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A backup.", show_default=False)],
    state: StateOption = None,
) -> None:
    """Bring a backup into the state folder of a head that is stopped."""
    from uniorch.hhem.state import backup as backups
    from uniorch.rpc.state import StateFolder

    earlier = backups.restore(folder.absolute(), target := StateFolder((state or state_folder()).absolute()))
    moved = f" The database that it had is in {earlier}." if earlier else ""
    print(printable(f"{target.path} is restored; start the head.{moved}"))


def register(app: typer.Typer) -> None:
    for command in (usage, prune, backup, restore):
        app.command()(command)
