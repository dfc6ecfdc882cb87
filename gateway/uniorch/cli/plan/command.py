"""``uniorch plan``."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from uniorch.cli.data import with_lengths_to_plan
from uniorch.cli.embedded import LocalFleet, embedded_client
from uniorch.cli.output.plot_file import check_plot
from uniorch.cli.output.terminal import make_console, print_json
from uniorch.cli.plan.text import show_plan
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import plan_document


def run_plan(
    job_path: Path, overrides: Sequence[str], cluster: Path | None, plot: Path | None, *, as_json: bool
) -> None:
    job, fleet = Job.from_file(job_path, overrides), LocalFleet.load(cluster, to_run=False)
    check_plot(plot)
    job = with_lengths_to_plan(job)

    async def ask() -> Plan:
        async with embedded_client(fleet) as client:
            return await client.plan(job, described=fleet.described)

    plan = asyncio.run(ask())
    if plot:
        from uniorch.cli.plan.plot import plot_plan  # Slow to import.

        plot_plan(plan, plot)
    if as_json:
        print_json(plan_document(job, plan))
    else:
        show_plan(make_console(), plan, explain=True)
