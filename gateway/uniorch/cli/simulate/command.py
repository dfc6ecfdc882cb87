"""``uniorch simulate``: its flags."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from uniorch.cli.connection import JsonOption


def simulate(
    trace: Annotated[
        Path, typer.Argument(metavar="TRACE", help="The jobs: one of Gavel's traces, or CSV.", show_default=False)
    ],
    throughputs: Annotated[Path, typer.Option(metavar="FILE", help="Steps a second: Gavel's JSON, or CSV.")],
    gpus: Annotated[str, typer.Option(metavar="CHIP=N,...", help="The fleet, such as v100=12,p100=12,k80=12.")],
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One, several with commas, or 'all'. Without it: hhem.")
    ] = None,
    restart_seconds: Annotated[float, typer.Option(metavar="S", help="What each start or move costs a job.")] = 0,
    mixed: Annotated[bool, typer.Option("--mixed", help="A job may span chip types.")] = False,
    elastic: Annotated[bool, typer.Option("--elastic", help="A job may use any measured number of GPUs.")] = False,
    hide_sizes: Annotated[bool, typer.Option("--hide-sizes", help="Policies do not see how long jobs are.")] = False,
    rounds: Annotated[
        bool | None,
        typer.Option("--rounds/--no-rounds", help="Gavel's 6-minute rounds. Without either: for fifo and gavel only."),
    ] = None,
    gpus_per_node: Annotated[int, typer.Option(metavar="N", min=1, help="Devices in each node.")] = 4,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw each policy's timeline.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a trace of jobs under scheduling policies, with the code that schedules real jobs."""
    from uniorch.cli.simulate.report import run_simulate
    from uniorch.hhem.simulation.scenario import Assumptions

    assumptions = Assumptions(restart_seconds, mixed, elastic, hide_sizes, rounds, gpus_per_node)
    run_simulate(trace, throughputs, gpus, policy or [], assumptions, plot, as_json=as_json)
