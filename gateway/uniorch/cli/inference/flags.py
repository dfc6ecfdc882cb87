"""The flags that name a model, and the devices that run it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

ClusterOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The devices to use. Without it: all on this machine.")
]
StepOption = Annotated[
    str | None, typer.Option(metavar="N|best", help="A run's checkpoint; 'best' by held-out loss. Else the newest.")
]
SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help="A job file, a run's folder, a model's folder or a hub id.", show_default=False
    ),
]
BatchOption = Annotated[int | None, typer.Option(metavar="N", help="The most rows in a micro-batch.")]


@dataclass(frozen=True)
class Where:
    """Where a job of inference runs."""

    cluster: ClusterOption = None
    queue: Annotated[bool, typer.Option("--queue", help="Run it on the fleet, and wait for it.")] = False
    plan: Annotated[bool, typer.Option("--plan", help="Only show how it would be split.")] = False
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The job's folder, which is then kept. Else a temporary one.")
    ] = None
