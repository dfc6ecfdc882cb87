"""What jobs are owed under any policy: their team's share, and their turn among jobs that cannot be preempted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from uniorch.core.ledger import Ledger
from uniorch.core.ledger.node_packing import is_settled, place
from uniorch.core.scheduling import Allocation, Demand, Quota, Snapshot
from uniorch.core.shapes import Shape, shape_of, shape_speed


def _within_shares(snapshot: Snapshot) -> Snapshot:
    """The snapshot as it would be if no team could borrow."""
    chips = {snapshot.chips.get(pool.kind, pool.kind) for pool in snapshot.capacity}
    quotas = {(team, chip): Quota(limit=0) for team in {job.team for job in snapshot.jobs} for chip in chips}
    for key, quota in snapshot.quotas.items():
        quotas[key] = Quota(limit=quota.share if quota.limit is None else min(quota.share, quota.limit))
    return replace(snapshot, quotas=quotas)


def _teams_with_shares(snapshot: Snapshot) -> set[str]:
    return {team for (team, _), quota in snapshot.quotas.items() if quota.share > 0}


def hold_back(snapshot: Snapshot) -> tuple[list[Demand], dict[str, str]]:
    """The unsettled jobs that the policy may run, and why each job that must await its turn does.

    A job that cannot be preempted never takes devices that one ahead of it waits for, or a stream of small jobs would
    keep a large one out for ever. The large one closes one kind to them, and leaves the other kinds alone.
    """
    idle, room = Ledger.idle(snapshot), Ledger(snapshot)
    possible = [job for job in room.jobs if idle.has_room(job)]
    if all(job.preemptible for job in possible):
        return possible, {}
    unlimited = Ledger(replace(snapshot, quotas={}))
    entitled = _entitled(snapshot, possible)
    closed: dict[str, str] = {}
    allowed, reasons = {}, {}
    for job in sorted(
        possible, key=lambda job: (job.id not in entitled, -job.priority, max(job.changed_seconds, job.arrival_seconds))
    ):
        if job.preemptible:
            allowed[job.id] = job
            if len(closed) == len(idle.capacity) or room.has_room(job):
                continue
        shut = [] if job.preemptible else [kind for kind in job.speeds if kind in closed]
        shown = replace(job, speeds={k: v for k, v in job.speeds.items() if k not in shut}) if shut else job
        shape = {} if job.pinned and any(pool.kind in shut for pool in job.pinned) else room.smallest(shown)
        if shape:
            allowed[job.id] = shown
            # Booked only to see who is left without; the policy may well choose other devices.
            room.grant(job, shape)
            unlimited.grant(job, shape)
        elif shut:
            chip = snapshot.chips.get(shut[0], shut[0])
            reasons[job.id] = f"behind {closed[shut[0]]}, for which {chip} devices are kept as they come free"
        elif not unlimited.has_room(job):
            for kind in _nearest(job, idle, room):
                closed.setdefault(kind, job.id)
    return [allowed[job.id] for job in possible if job.id in allowed], reasons


def _nearest(job: Demand, idle: Ledger, room: Ledger) -> Shape:
    """Of the job's smallest shapes, the one that lacks the fewest devices."""
    return min(
        idle.shapes_of(job, sum(idle.smallest(job).values())),
        key=lambda shape: sum(max(0, count - room.room[kind]) for kind, count in shape.items()),
    )


def _entitled(snapshot: Snapshot, jobs: list[Demand]) -> set[str]:
    """The waiting jobs that fit into what their teams do not use of their shares."""
    teams = _teams_with_shares(snapshot)
    if not teams:
        return set()
    shares = Ledger.idle(_within_shares(snapshot))

    def charge(job: Demand, shape: Shape) -> None:
        for resource, count in shares.uses(job, shape).items():
            if isinstance(resource, tuple) and len(resource) == 3:
                shares.room[resource] -= count

    for job in snapshot.jobs:
        charge(job, shape_of(job.held))
    entitled = set()
    for job in sorted(jobs, key=lambda job: -job.priority):
        if job.team in teams and not job.held and (shape := shares.smallest(job)):
            charge(job, shape)
            entitled.add(job.id)
        elif not job.held and not job.preemptible:
            teams.discard(job.team)  # Its team's later jobs must not overtake it.
    return entitled


def claim_shares(
    snapshot: Snapshot, allowed: list[Demand], offered: Mapping[str, Allocation], claimed: Mapping[str, Allocation]
) -> dict[str, Allocation]:
    """Devices for the jobs of each team that is ``offered`` less than it could use of its share while others borrow.

    A claim is made only if the job then fits. Teams that have ``claimed`` before are served.
    """
    teams = _teams_with_shares(snapshot) - {job.team for job in snapshot.jobs if job.id in claimed}
    if not teams:
        return {}
    jobs = [
        replace(job, held=claimed[job.id], preemptible=False) if job.id in claimed else job for job in snapshot.jobs
    ]
    ledger = Ledger(_within_shares(replace(snapshot, jobs=tuple(jobs))))
    ranked = sorted((job for job in allowed if job.team in teams), key=lambda job: (-job.priority, not job.held))
    shapes = {name: shape_of(allocation) for name, allocation in offered.items()}
    lent = _lent_chips(snapshot, shapes)
    # What is offered within a share is safe, and so is the part of a larger offer that lies within it.
    for job in ranked:
        if (shape := shapes.get(job.id)) and ledger.fits(job, shape):
            ledger.grant(job, shape)
    for job in ranked:
        if (shape := shapes.get(job.id)) and job.id not in ledger.shapes:
            within = replace(job, held={}, speeds={kind: job.speeds[kind] for kind in shape if kind in job.speeds})
            if part := ledger.best(within, ledger.candidates(within, sum(shape.values()))):
                ledger.grant(job, part)
    # Jobs that wait come before jobs that could grow.
    short = set()
    for job in sorted(ranked, key=lambda job: job.id in shapes):
        if (job.id in shapes and job.min_devices == job.max_devices) or not ledger.free(job):
            continue
        granted = ledger.release(job)
        wanted = ledger.best(job, ledger.candidates(job))
        offer = shapes.get(job.id, {})
        gains = {snapshot.chips.get(kind, kind) for kind, count in wanted.items() if count > offer.get(kind, 0)}
        if (gains & lent or not offer) and shape_speed(job, wanted) > shape_speed(job, offer):
            short.add(job.team)
            granted = wanted
        if granted:
            ledger.grant(job, granted)
    claims = {job.id for job in ranked if job.team in short and job.id in ledger.shapes}
    if not claims:
        return {}
    fixed = claims | {job.id for job in jobs if is_settled(job)}
    occupied: Counter = Counter()
    for job in ledger.jobs:
        if job.id not in claims:
            occupied.update(job.held)
    placed = place(replace(ledger.snapshot, occupied=occupied), {name: ledger.shapes[name] for name in fixed})
    return {name: allocation for name, allocation in placed.items() if name in claims}


def _lent_chips(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> set[str]:
    """The chip types of which some team would have more than its share."""
    used: Counter[tuple[str, str]] = Counter()
    for job in snapshot.jobs:
        for kind, count in shapes.get(job.id, {}).items():
            used[job.team, snapshot.chips.get(kind, kind)] += count
    return {chip for (team, chip), count in used.items() if count > snapshot.quotas.get((team, chip), Quota()).share}
