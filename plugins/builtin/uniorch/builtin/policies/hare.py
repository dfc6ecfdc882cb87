"""After Chen et al. (IEEE TCC, 2024): a round's tasks may share fewer or mixed devices. Two orders of service."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from dataclasses import replace

from uniorch.builtin.policies.jobs import next_review, reference, seconds_left
from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Decision, Demand, Policy, Snapshot
from uniorch.core.shapes import Shape, can_run, kind_speed, shape_speed

FIRST_QUEUE_DEVICE_SECONDS = 3600.0


class Hare(Policy):
    """The policy that orders jobs by weighted work.

    Rounds go in the order of their midpoints on one pooled machine that serves the least weighted work first.
    """

    name = "hare"

    def decide(self, snapshot: Snapshot) -> Decision:
        ledger = Ledger(snapshot)
        left, work = {}, {}
        for job in ledger.jobs:
            count, speed = reference(ledger, job)
            left[job.id] = seconds_left(job, speed)
            # Overtaking a running job costs its restart and the newcomer's.
            work[job.id] = count * (left[job.id] + (0 if job.held else 2 * job.restart_seconds)) / job.weight
        _list_schedule(ledger, sorted(ledger.jobs, key=lambda job: work[job.id]))
        return ledger.decision(review_seconds=next_review(left.values()))


class Hlas(Policy):
    """Least attained service, counted in seconds of the device that suits the job best. It never sees a size."""

    name = "hlas"

    def decide(self, snapshot: Snapshot) -> Decision:
        ledger = Ledger(replace(snapshot, jobs=tuple(replace(job, remaining_steps=None) for job in snapshot.jobs)))
        before = snapshot.memory if isinstance(snapshot.memory, dict) else {}
        started, queue, steps_to_next = {}, {}, {}
        for job in ledger.jobs:
            if job.id in before or job.held or job.done_steps:
                started[job.id] = before.get(job.id, job.changed_seconds)
            count, speed = reference(ledger, job)
            service = job.done_steps * count / speed / FIRST_QUEUE_DEVICE_SECONDS
            queue[job.id] = 0 if service < 1 else 1 + math.floor(math.log10(service))
            steps_to_next[job.id] = (10 ** queue[job.id] - service) * FIRST_QUEUE_DEVICE_SECONDS * speed / count
        _list_schedule(ledger, sorted(ledger.jobs, key=lambda job: (queue[job.id], started.get(job.id, math.inf))))
        ledger.undo_waste()
        reviews = []
        for job in ledger.jobs:
            if shape := ledger.shapes.get(job.id):
                started.setdefault(job.id, snapshot.now_seconds)
                reviews.append(steps_to_next[job.id] / (shape_speed(job, shape) or 1.0) + job.restart_seconds + 1)
        return ledger.decision(review_seconds=min(reviews, default=None), memory=started)


def _list_schedule(ledger: Ledger, jobs: list[Demand]) -> None:
    for job in jobs:
        if ledger.full:
            return
        if shape := ledger.best(job, _offers(ledger, job)) or ledger.smallest(job):
            ledger.grant(job, shape)
    for job in jobs:
        if job.min_devices < job.max_devices and not ledger.full:
            ledger.improve(job)


def _offers(ledger: Ledger, job: Demand) -> Iterable[Shape]:
    if job.mixed and job.min_devices < job.devices and can_run(job, shape := spread_tasks(ledger, job)):
        held = ledger.held(job)
        return [shape, held] if sum(held.values()) <= job.devices else [shape]
    return ledger.candidates(job, job.devices)


def spread_tasks(ledger: Ledger, job: Demand) -> Shape:
    """The devices that get any of a round's ``job.devices`` tasks, if each goes to the one that ends it soonest."""
    free = ledger.free(job)
    speeds = {kind: speed for kind in free if (speed := kind_speed(job, kind, job.devices)) > 0}
    ends = [(1 / speed, 1, kind) for kind, speed in speeds.items()]
    heapq.heapify(ends)
    shape: Shape = {}
    tasks = job.devices
    while tasks > 0 and ends:
        _, turn, kind = heapq.heappop(ends)
        if turn == 1:
            shape = ledger.fill(job, sum(shape.values()) + tasks, [kind], shape)
        if kind in shape:
            tasks -= shape[kind]
            heapq.heappush(ends, ((turn + 1) / speeds[kind], turn + 1, kind))
    return shape
