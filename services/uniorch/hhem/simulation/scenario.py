"""A scenario: the fleet and the jobs that follow from a trace, its speeds and the user's assumptions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uniorch.core.errors import InputError, suggest
from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Allocation, Demand, Pool, Snapshot
from uniorch.hhem.simulation.throughputs import Throughputs
from uniorch.hhem.simulation.trace import TraceJob, type_key

MAX_DEVICES = 16_384


@dataclass(frozen=True)
class Assumptions:
    """What a trace leaves open. The defaults are Gavel's: rigid jobs of one chip type, and free restarts."""

    restart_seconds: float = 0.0
    mixed: bool = False
    elastic: bool = False
    hide_sizes: bool = False
    # Gavel's rounds; None leaves it to the policy.
    rounds: bool | None = None
    gpus_per_node: int = 4


@dataclass(frozen=True)
class Scenario:
    """A fleet and its jobs. ``jobs`` are in order of arrival, each with its true size."""

    capacity: Allocation
    jobs: tuple[Demand, ...]
    assumptions: Assumptions = Assumptions()


def parse_gpus(text: str) -> dict[str, int]:
    gpus: dict[str, int] = {}
    for part in filter(str.strip, text.split(",")):
        found = re.fullmatch(r"\s*([^=]*[^=\s])\s*=\s*([0-9]{1,9})\s*", part)
        if not found:
            raise InputError(f"--gpus: '{part:.60}' is not CHIP=COUNT; write for example v100=12,p100=12,k80=12")
        if type_key(found[1]) in gpus:
            raise InputError(f"--gpus: {found[1]} is given twice; keep one of the two")
        gpus[type_key(found[1])] = int(found[2])
    if not 0 < sum(gpus.values()) <= MAX_DEVICES:
        raise InputError(f"--gpus: there are {sum(gpus.values()):,} devices; name from 1 to {MAX_DEVICES:,}")
    return gpus


def build_scenario(
    trace: Sequence[TraceJob], throughputs: Throughputs, gpus: Mapping[str, int], assumptions: Assumptions
) -> Scenario:
    known = {chip for speeds in throughputs.values() for chip in speeds}
    for chip in gpus.keys() - known:
        raise InputError(f"--gpus: the throughputs have no chip '{chip}'; {suggest(chip, known)}")
    size = assumptions.gpus_per_node
    capacity = {
        Pool(f"{chip}-{first // size}", chip): min(size, gpus[chip] - first)
        for chip in sorted(gpus, key=lambda chip: (-_mean_relative_speed(throughputs, chip), chip))
        for first in range(0, gpus[chip], size)
    }
    idle = Ledger(Snapshot(0.0, capacity, ()))
    jobs = []
    for each in trace:
        job = _demand(each, throughputs, list(idle.capacity), assumptions)
        if not idle.smallest(job):
            fleet = ", ".join(f"{idle.capacity[chip]} {chip}" for chip in job.speeds)
            raise InputError(
                f"{each.place}: the job needs {each.gpus} GPUs, but can run on only {fleet}; "
                "raise --gpus, or allow --mixed or --elastic"
            )
        jobs.append(job)
    return Scenario(capacity, tuple(jobs), assumptions)


def _mean_relative_speed(throughputs: Throughputs, chip: str) -> float:
    """A chip type's speed, by which the fleet is ordered, since Gavel fills the fastest type first."""
    return sum(
        speed / max(table.get(count, 0) for table in speeds.values())
        for speeds in throughputs.values()
        for count, speed in speeds.get(chip, {}).items()
        if speed
    )


def _demand(job: TraceJob, throughputs: Throughputs, chips: list[str], assumptions: Assumptions) -> Demand:
    tables = throughputs.get(type_key(job.job_type))
    if tables is None:
        remedy = suggest(job.job_type, throughputs)
        raise InputError(f"{job.place}: the throughputs have no job type '{job.job_type:.80}'; {remedy:.300}")
    speeds = {chip: tables[chip] for chip in chips if chip in tables}
    # No speed is made up beyond the counts that were measured.
    if assumptions.elastic:
        speeds = {chip: table for chip, table in speeds.items() if any(table.values())}
        least, most = max(map(min, speeds.values()), default=1), min(map(max, speeds.values()), default=0)
        least, most = min(least, job.gpus), max(most, job.gpus)
    else:
        least = most = job.gpus
    speeds = {chip: table for chip, table in speeds.items() if min(table) <= job.gpus <= max(table)}
    speeds = {chip: table for chip, table in speeds.items() if table.get(job.gpus) != 0 or assumptions.elastic}
    if not speeds:
        raise InputError(
            f"{job.place}: '{job.job_type}' has no speed for {job.gpus} of {' or '.join(chips)}; "
            "add one to the throughputs"
        )
    return Demand(
        id=job.id,
        arrival_seconds=job.arrival_seconds,
        speeds=speeds,
        devices=job.gpus,
        min_devices=least,
        max_devices=most,
        mixed=assumptions.mixed,
        forkable=True,
        priority=job.priority,
        weight=job.weight,
        remaining_steps=job.steps,
        changed_seconds=job.arrival_seconds,
        restart_seconds=assumptions.restart_seconds,
        sync_seconds=job.sync_seconds,
    )
