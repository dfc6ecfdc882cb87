"""The metrics that sum up a simulation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Snapshot
from uniorch.core.shapes import shape_speed
from uniorch.hhem.simulation.engine import History
from uniorch.hhem.simulation.scenario import Scenario


@dataclass(frozen=True)
class Metrics:
    """One policy's results.

    Times are of the finished jobs. A slowdown is a completion time over that alone on the devices asked for.
    """

    mean_jct_seconds: float
    median_jct_seconds: float
    p95_jct_seconds: float
    weighted_mean_jct_seconds: float
    makespan_seconds: float
    utilization: float
    mean_wait_seconds: float
    max_wait_seconds: float
    mean_slowdown: float
    max_slowdown: float
    # Jain's index of the inverse slowdowns: 1 if all jobs are slowed alike.
    fairness: float
    restarts: int
    jobs_finished: int
    jobs_total: int
    jobs_forked: int
    in_rounds: bool


def measure(scenario: Scenario, history: History) -> Metrics:
    idle = Ledger(Snapshot(0.0, scenario.capacity, ()))
    rows = []
    for run in history.runs:
        if run.finish_seconds is not None:
            job = run.job
            shapes = idle.shapes_of(job, job.devices) or list(idle.candidates(job))
            alone = (job.remaining_steps or 0.0) / max(shape_speed(job, shape) for shape in shapes)
            took = max(run.finish_seconds - job.arrival_seconds, 1e-9)
            waited = took - sum(span.end_seconds - span.start_seconds for span in run.spans)
            rows.append((took, max(0.0, waited), took / max(alone, 1e-9), job.weight))
    jct, wait, slowdown, weight = np.array(rows or [(0, 0, 1, 1)], float).T
    spans = [span for run in history.runs for span in run.spans]
    first = history.runs[0].job.arrival_seconds
    makespan = max((span.end_seconds for span in spans), default=first) - first
    busy = sum((span.end_seconds - span.start_seconds) * sum(span.allocation.values()) for span in spans)
    return Metrics(
        mean_jct_seconds=float(jct.mean()),
        median_jct_seconds=float(np.median(jct)),
        p95_jct_seconds=float(np.percentile(jct, 95)),
        weighted_mean_jct_seconds=float(np.average(jct, weights=weight)),
        makespan_seconds=makespan,
        utilization=busy / (makespan * sum(scenario.capacity.values())) if makespan else 0.0,
        mean_wait_seconds=float(wait.mean()),
        max_wait_seconds=float(wait.max()),
        mean_slowdown=float(slowdown.mean()),
        max_slowdown=float(slowdown.max()),
        fairness=float((1 / slowdown).mean() ** 2 / (1 / slowdown**2).mean()),
        restarts=sum(max(0, run.starts - 1) for run in history.runs),
        jobs_finished=len(rows),
        jobs_total=len(history.runs),
        jobs_forked=sum(run.was_forked for run in history.runs),
        in_rounds=history.in_rounds,
    )
