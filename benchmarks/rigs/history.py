"""A job database with a long history, made without running its jobs."""

import time
from contextlib import closing
from dataclasses import replace

from uniorch.core.cluster import Device
from uniorch.core.status import JobStatus, LogLine
from uniorch.core.worker_protocol import RankTiming, StepReport
from uniorch.hhem.state.store import JobStore, Record
from uniorch.v1 import hhem_pb2, job_pb2

TEAMS = ("default", "vision", "speech")
DAY_SECONDS = 86_400


def fill_history(state, count):
    """Jobs that ended over the last 100 days, oldest first. Each has held a device, and logged ten steps and lines."""
    now, device = time.time(), Device("cpu", 1 << 30, "gone/0")
    steps = [StepReport(n, 1 / n, 1.0, 99, 99, 1.0, 1.0, (8,), (RankTiming(0.9, 0.9, 99),)) for n in range(1, 11)]
    lines = [LogLine("gone", f"line {n} of what the job printed") for n in range(10)]
    with closing(JobStore(state / "jobs.sqlite")) as store:
        store.database.rows("PRAGMA synchronous = OFF")
        for number in range(count):
            at, team = now - 100 * DAY_SECONDS * (1 - number / count), TEAMS[number % len(TEAMS)]
            status = JobStatus(f"{number:012x}", f"old-{number}", "queued", team=team, user="ann", submitted_at=at)
            store.add(hhem_pb2.SubmitJobRequest(script=job_pb2.Script(command=["true"])), status)
            status = replace(status, state="running", devices=(device.id,), started_at=at, step=10, steps=10)
            store.allocate(Record(status), [device], {})
            with store.database.transaction() as db:
                store.log.add(db, status.id, [*steps, *lines])
            store.update(Record(replace(status, state="succeeded", devices=(), ended_at=at + 1)))
