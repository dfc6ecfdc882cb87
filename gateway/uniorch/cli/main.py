"""The commands and their flags. Each command's work lives in a module of its own, imported when it is called."""

from __future__ import annotations

import io
import logging
import sys
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from uniorch.cli.connection import CaOption, Connection, JsonOption, TokenFileOption, connected
from uniorch.cli.diagnose import bench
from uniorch.cli.fabric import command as fabric
from uniorch.cli.fleet import access_commands, fleet_commands, operator_commands
from uniorch.cli.fleet.fleet_commands import JobArgument, SetOption
from uniorch.cli.fleet.health import health
from uniorch.cli.inference import commands as inference_commands
from uniorch.cli.inference.flags import ClusterOption, StepOption
from uniorch.cli.output.terminal import printable
from uniorch.cli.simulate.command import simulate
from uniorch.core.errors import UniOrchError
from uniorch.core.host.gc_freeze import gc_frozen_imports

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(bench.app, name="bench", help="Measure this machine or fleet.")


class Service(str, Enum):
    all = "all"
    gateway = "gateway"
    hhem = "hhem"
    tccl = "tccl"
    hal = "hal"


class ExportPrecision(str, Enum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"uniorch {metadata.version('uniorch')}")
        raise typer.Exit


@app.callback()
def uniorch(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train one model on unequal devices, at close to their summed speed."""


@app.command()
def doctor(cluster: ClusterOption = None, as_json: JsonOption = False) -> None:
    """Check the devices, torch, shared memory and an all-reduce, and say how to mend what fails."""
    from uniorch.cli.diagnose.doctor import run_doctor

    run_doctor(cluster, as_json=as_json)


@app.command()
def conformance(
    chip: Annotated[str, typer.Argument(metavar="PLUGIN", help="nvidia, ascend, rocm, dcu, cpu or your own.")],
    python: Annotated[str | None, typer.Option(metavar="PATH", help="The Python with the vendor's torch.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Test a chip plugin on this machine's devices."""
    from uniorch.cli.diagnose.conformance import run_conformance

    run_conformance(chip, python, as_json=as_json)


@app.command()
def data(
    job: JobArgument,
    show: Annotated[int, typer.Option(min=0, max=10_000, metavar="N", help="Print N samples, targets marked.")] = 0,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check and tokenize a job's data, and show what would be trained. It takes no device."""
    from uniorch.cli.data import run_data

    run_data(job, overrides or (), show, as_json=as_json)


@app.command()
def plan(
    job: JobArgument,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the placement and the timeline.")] = None,
    overrides: SetOption = None,
) -> None:
    """Show how a job would be split. It needs only the model's config."""
    with gc_frozen_imports():
        from uniorch.cli.plan.command import run_plan

    run_plan(job, overrides or (), cluster, plot, as_json=as_json)


@app.command()
def profile(
    job: JobArgument,
    to: Annotated[Path, typer.Option(metavar="FILE", help="A new file, for the job's layer_times.")],
    cluster: ClusterOption = None,
) -> None:
    """Measure the job's layers on this machine's devices, to plan with in place of estimates."""
    from uniorch.cli.diagnose.profile import run_profile

    run_profile(job, cluster, to)


@app.command()
def train(
    job: JobArgument,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for metrics and checkpoints.")],
    cluster: ClusterOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint in DIR.")] = False,
    overrides: SetOption = None,
) -> None:
    """Train on this machine. Ctrl-C saves a checkpoint and stops."""
    from uniorch.cli.train import run_train

    run_train(job, overrides or (), cluster, output, resume=resume)


@app.command()
@connected
def export(
    connection: Connection,
    output: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.", show_default=False)],
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the model.")],
    step: StepOption = None,
    precision: Annotated[ExportPrecision, typer.Option(case_sensitive=False)] = ExportPrecision.fp32,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter, not the merged model.")] = False,
    max_shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Write shards of at most this size, such as 5GB. Without it: one file."),
    ] = None,
) -> None:
    """Write a checkpoint as a folder that from_pretrained loads."""
    from uniorch.cli.export import run_export

    run_export(connection, output, to, step, precision.value, adapter=adapter, max_shard_size=max_shard_size)


@app.command()
@connected
def fetch(
    connection: Connection,
    output: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a job.", show_default=False)],
    job: Annotated[str | None, typer.Option(metavar="ID", help="Make DIR a new copy of this job's run.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    drop: Annotated[bool, typer.Option("--drop", help="Then remove the finished run from the head.")] = False,
) -> None:
    """Bring a job's metrics and checkpoints from the head, if that does not see DIR."""
    from uniorch.cli.kept_run import run_fetch

    run_fetch(connection, output, job, follow=follow, drop=drop)


@app.command()
def serve(
    service: Annotated[Service, typer.Argument(case_sensitive=False, show_default=False)],
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For 'all', the gateway's. Without it: loopback.")
    ] = None,
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="Holds the tokens and the job database.")] = None,
    cluster: ClusterOption = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="For 'hal': this node's name.")] = None,
    head: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="For 'hal': the gateway to join.")] = None,
    token_file: TokenFileOption = None,
    ca: CaOption = None,
    python: Annotated[list[str] | None, typer.Option(metavar="VENDOR=PATH", help="A vendor's own Python.")] = None,
    no_devices: Annotated[
        bool, typer.Option("--no-devices", help="For a head or a switch that trains nothing.")
    ] = False,
    hhem: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="HHEM, if it is on another host.")] = None,
    tccl: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="TCCL, if it is on another host.")] = None,
    policy: Annotated[str, typer.Option(metavar="NAME", help="The scheduling policy.")] = "hhem",
    teams: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Quotas; else teams.yaml in the state folder.")
    ] = None,
    filters: Annotated[Path | None, typer.Option(metavar="FILE", help="Else gateway.yaml in the state folder.")] = None,
    page: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve the status page and metrics.")] = None,
    stall_seconds: Annotated[float, typer.Option(min=5, help="A rank that is silent this long is restarted.")] = 60,
    log_limit: Annotated[str, typer.Option(metavar="SIZE", help="Of each job's log on the head.")] = "64MiB",
    keep_logs: Annotated[str | None, typer.Option(metavar="AGE", help="After a job's end; else for ever.")] = None,
    keep_jobs: Annotated[str | None, typer.Option(metavar="AGE", help="The same for its whole record.")] = None,
    keep_uploads: Annotated[str | None, typer.Option(metavar="AGE", help="Once no job needs them.")] = None,
    file_timeout: Annotated[str, typer.Option(metavar="TIME", help="For the head to read a job's files.")] = "30s",
    plan_timeout: Annotated[str, typer.Option(metavar="TIME", help="For the head to plan a job.")] = "10m",
    plan_memory: Annotated[str, typer.Option(metavar="SIZE", help="For each of those two.")] = "4GiB",
) -> None:
    """Run one service, or all four, until interrupted."""
    flags = {**locals(), "service": service.value}
    from uniorch.cli.fleet.serve import Serving

    Serving(**flags).run()


inference_commands.register(app)
fleet_commands.register(app)
operator_commands.register(app)
for command in (simulate, health, access_commands.certs):
    app.command()(command)
app.add_typer(fabric.app, name="fabric")
app.add_typer(access_commands.tokens, name="token")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not end a job.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for level in (logging.INFO, logging.WARNING, logging.ERROR):
        logging.addLevelName(level, logging.getLevelName(level).lower())
    try:
        app()
    except UniOrchError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
