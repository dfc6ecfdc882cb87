"""The commands for a shared fleet, and their flags."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from uniorch.cli.connection import Connection, JsonOption, connected, with_flags
from uniorch.core.errors import InputError

JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file, YAML or JSON.", show_default=False)]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="As 'uniorch queue' shows it.", show_default=False)]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Overrules a key of the job, such as optimizer.lr. May be repeated."
    ),
]
Switch = bool | None


@dataclass(frozen=True)
class Request:
    """What a job or a script asks of the fleet."""

    name: Annotated[str | None, typer.Option("--name", metavar="TEXT", help="Shown in the queue.")] = None
    devices: Annotated[int | None, typer.Option("--devices", "-n", metavar="N", help="This many devices.")] = None
    min_devices: Annotated[int | None, typer.Option(metavar="N", help="It may shrink to this many.")] = None
    chips: Annotated[
        list[str] | None, typer.Option("--chip", metavar="CHIP", help="Only this type. May be repeated.")
    ] = None
    mixed: Annotated[Switch, typer.Option(help="Whether it may span chip types.", show_default=False)] = None
    priority: Annotated[int | None, typer.Option(metavar="N", help="Higher goes first, and may preempt.")] = None
    time_budget: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90m or 1:30:00.")] = None
    retries: Annotated[int | None, typer.Option(metavar="N", help="After a crash or a lost node. Default: 3.")] = None
    preemptible: Annotated[Switch, typer.Option(help="Whether it may be stopped and resumed.", show_default=False)] = (
        None
    )
    team: Annotated[str, typer.Option("--team", metavar="TEAM", help="For an admin: on this team's behalf.")] = ""
    request_id: Annotated[str | None, typer.Option(metavar="TEXT", help="Repeating it starts no second job.")] = None

    @property
    def scheduling(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value not in (None, [])}
        return {key: value for key, value in given.items() if key not in ("name", "team", "request_id")}


@connected
@with_flags(Request)
def submit(
    request: Request,
    connection: Connection,
    job: JobArgument,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the run, on this machine.")],
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint in DIR.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it, and exit with its result.")] = False,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Queue a training job on the fleet. Flags overrule the job file's 'scheduling'."""
    from uniorch.cli.fleet import jobs

    settings = jobs.job_with(job, overrides or (), request.name, request.scheduling)
    with connection.client() as client:
        status = client.submit(settings, output, resume=resume, team=request.team, request_id=request.request_id)
        jobs.after_submission(client, status, wait=wait, as_json=as_json)


@connected
@with_flags(Request)
def run(
    request: Request,
    connection: Connection,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    folder: Annotated[Path, typer.Option(metavar="DIR", help="The working folder to upload, up to 100 MiB.")] = Path(),
    upload: Annotated[bool, typer.Option(help="Without it, the command starts in an empty folder.")] = True,
    exclude: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="As in .gitignore.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Passed on in UNIORCH_OUTPUT.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is queued.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run your own command on the fleet, once per device, with torchrun's variables. Ctrl-C cancels it."""
    from uniorch.cli.fleet import jobs

    if bare := next((entry for entry in env or () if "=" not in entry), None):
        raise InputError(f"--env: '{bare:.80}' should read NAME=VALUE")
    with connection.client() as client:
        status = client.run(
            command,
            folder=folder if upload else None,
            exclude=exclude or (),
            environment=dict(entry.split("=", 1) for entry in env or ()),
            output=output,
            name=request.name or "",
            scheduling=request.scheduling,
            team=request.team,
            request_id=request.request_id,
        )
        jobs.after_submission(client, status, wait=not detach, as_json=as_json)


@connected
def queue(
    connection: Connection,
    everything: Annotated[bool, typer.Option("--all", "-a", help="The jobs that have ended, too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the jobs that wait or run."""
    from uniorch.cli.fleet import listings

    with connection.client() as client:
        listings.show_jobs(client.each_job(unfinished_only=not everything), as_json=as_json)


@connected
def logs(
    connection: Connection,
    job_id: IdArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a job's output, steps and changes of state."""
    from uniorch.cli.fleet import jobs

    with connection.client() as client:
        jobs.show_logs(client.logs(job_id, follow=follow), as_json=as_json)


@connected
def why(connection: Connection, job_id: IdArgument, as_json: JsonOption = False) -> None:
    """Say why a job waits, where it runs, or why it failed."""
    from uniorch.cli.fleet import listings

    with connection.client() as client:
        listings.show_why(client.status(job_id), as_json=as_json)


@connected
def cancel(
    connection: Connection,
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)],
    force: Annotated[bool, typer.Option("--force", help="Stop at once, without saving.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stop jobs. One that is training saves a checkpoint first."""
    from uniorch.cli.fleet import listings

    with connection.client() as client:
        known = [client.status(job_id).id for job_id in job_ids]
        listings.show_cancelled([client.cancel(job_id, force=force) for job_id in known], as_json=as_json)


@connected
def nodes(connection: Connection, as_json: JsonOption = False) -> None:
    """List the nodes, who has their devices, and the teams' quotas."""
    from uniorch.cli.fleet import listings

    with connection.client() as client:
        listings.show_nodes(client.nodes(), client.quotas(), as_json=as_json)


@connected
def drain(
    connection: Connection,
    node: Annotated[str, typer.Argument(metavar="NODE", show_default=False)],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown by 'uniorch nodes'.")] = "",
    evict: Annotated[bool, typer.Option("--evict", help="Its preemptible jobs save and move now.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Give it jobs again.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Forget a node that is down.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Give a node no new job. Those that run there finish."""
    from uniorch.cli.fleet import listings

    if evict + undo + remove > 1:
        raise InputError("give only one of --evict, --undo and --remove")
    with connection.client() as client:
        if remove or undo:
            status = client.remove_node(node) if remove else client.undrain(node)
        else:
            status = client.drain(node, reason=reason, evict=evict)
        listings.show_drained(status, removed=remove, as_json=as_json)


@connected
def release(
    connection: Connection,
    device: Annotated[str, typer.Argument(metavar="DEVICE", help="Such as gpu3/1, or a node for all of its devices.")],
    as_json: JsonOption = False,
) -> None:
    """Give jobs again to a device that was set aside."""
    from uniorch.cli.fleet import listings

    with connection.client() as client:
        listings.show_released(device, client.release(device), as_json=as_json)


def register(app: typer.Typer) -> None:
    for command in (submit, run, queue, logs, why, cancel, nodes, drain, release):
        # What follows the command's first word is its own, with or without "--".
        app.command(context_settings={"allow_interspersed_args": command is not run})(command)
