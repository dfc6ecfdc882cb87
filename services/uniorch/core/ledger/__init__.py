"""The account that a policy keeps while it hands out devices, so that its answer is always possible.

A policy grants devices by kind, and ``node_packing`` then chooses the nodes. It imports only the core's ``scheduling``
and ``shapes``.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from uniorch.core.ledger.node_packing import is_settled, place
from uniorch.core.scheduling import Allocation, Decision, Demand, Snapshot
from uniorch.core.shapes import Shape, can_run, fewest, is_enough, kind_speed, shape_of, shape_speed, worth


class Ledger:
    """What is left of each resource: a kind, a team's limit on a chip type, or a pool that jobs are pinned to.

    Settled jobs are booked from the start. ``jobs`` are the others, in order of arrival.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.capacity = {kind: count for kind, count in shape_of(snapshot.capacity).items() if count > 0}
        self.room: dict[Hashable, int] = {}
        self.room.update(self.capacity.items())
        self.room.update(snapshot.capacity.items())
        self._limits: dict[str, dict[str, Hashable]] = {}
        for (team, chip), quota in snapshot.quotas.items():
            if quota.limit is not None:
                self.room["limit", team, chip] = quota.limit
                kinds = [kind for kind in self.capacity if snapshot.chips.get(kind, kind) == chip]
                self._limits.setdefault(team, {}).update(dict.fromkeys(kinds, ("limit", team, chip)))
        self.shapes: dict[str, Shape] = {}
        self.jobs = sorted((job for job in snapshot.jobs if not is_settled(job)), key=lambda job: job.arrival_seconds)
        for job in filter(is_settled, snapshot.jobs):
            self.grant(job, shape_of(job.held))

    @classmethod
    def idle(cls, snapshot: Snapshot) -> Ledger:
        """The same fleet and limits with nothing running."""
        return cls(replace(snapshot, jobs=()))

    def uses(self, job: Demand, shape: Shape) -> dict[Hashable, int]:
        used: dict[Hashable, int] = dict(shape.items())
        if limits := self._limits.get(job.team):
            for kind in limits.keys() & shape.keys():
                used[limits[kind]] = used.get(limits[kind], 0) + shape[kind]
        if is_settled(job):
            used.update(job.held.items())
        elif job.pinned:
            used.update(job.pinned.items())
        return used

    def fits(self, job: Demand, shape: Shape) -> bool:
        for resource, count in self.uses(job, shape).items():  # noqa: SIM110 - twice as fast as all()
            if count > self.room.get(resource, 0):
                return False
        return True

    def grant(self, job: Demand, shape: Shape) -> None:
        self.shapes[job.id] = shape
        for resource, count in self.uses(job, shape).items():
            self.room[resource] = self.room.get(resource, 0) - count

    def release(self, job: Demand) -> Shape:
        """Takes back what the job was granted, if anything, and returns it."""
        shape = self.shapes.pop(job.id, {})
        if shape:
            for resource, count in self.uses(job, shape).items():
                self.room[resource] += count
        return shape

    @property
    def full(self) -> bool:
        return all(self.room[kind] <= 0 for kind in self.capacity)

    def free(self, job: Demand) -> dict[str, int]:
        """How many more devices of each kind the job could take, if it took no other kind."""
        room = self.room
        free = {kind: room[kind] for kind in self.capacity if kind in job.speeds and room[kind] > 0}
        if limits := self._limits.get(job.team):
            for kind, limit in limits.items():
                if kind in free and room[limit] < free[kind]:
                    free[kind] = room[limit]
            return {kind: count for kind, count in free.items() if count > 0}
        return free

    def held(self, job: Demand) -> Shape:
        """The shape that the job holds, if it could go on running there; else an empty one."""
        shape = shape_of(job.held)
        return shape if shape and self.fits(job, shape) and can_run(job, shape) else {}

    def fill(self, job: Demand, count: int, kinds: Iterable[str], base: Shape | None = None) -> dict[str, int]:
        """Up to ``count`` free devices: those of ``base``, then as many as there are of each kind in turn."""
        shape = dict(base or {})
        limits = self._limits.get(job.team, {})
        for kind in kinds:
            more = min(count - sum(shape.values()), self.room[kind] - shape.get(kind, 0))
            if kind in limits:
                more = min(more, self.room[limits[kind]] - self.uses(job, shape).get(limits[kind], 0))
            if more > 0:
                shape[kind] = shape.get(kind, 0) + more
        return shape

    def shapes_of(self, job: Demand, count: int, *, mixes: bool = True) -> list[Shape]:
        """Ways to run on ``count`` free devices: each single kind, and mixes from each kind downwards in speed."""
        if job.pinned:
            pinned = shape_of(job.pinned)
            return [pinned] if self.fits(job, pinned) else []
        if not job.min_devices <= count <= job.max_devices:
            return []
        free = self.free(job)
        speeds = {kind: speed for kind in free if (speed := kind_speed(job, kind, count)) > 0}
        found: list[Shape] = [{kind: count} for kind in speeds if free[kind] >= count >= fewest(job, kind)]
        if mixes and job.mixed and count > 1 and len(speeds) > 1:
            fastest = sorted(speeds, key=lambda kind: -speeds[kind])
            orders = [fastest[start:] for start in range(len(fastest) - 1) if free[fastest[start]] < count]
            if job.least:
                orders.append(sorted(speeds, key=lambda kind: job.least.get(kind, 1)))
            for order in orders:
                shape = self.fill(job, count, order)
                if sum(shape.values()) == count and shape not in found and is_enough(job, shape):
                    found.append(shape)
        return found

    def counts(self, job: Demand) -> list[int]:
        """The numbers of devices at which the job starts to fit, or at which its speed takes a turn."""
        if job.pinned or job.min_devices == job.max_devices:
            return [job.min_devices]
        free = self.free(job)
        counts = {job.min_devices, job.devices}
        for kind, count in free.items():
            counts.update((fewest(job, kind), count), job.speeds[kind])
        if job.mixed:
            fastest = sorted(free, key=lambda kind: -kind_speed(job, kind, job.devices))
            counts.update(
                sum(self.fill(job, job.max_devices, fastest[:end]).values()) for end in range(2, len(free) + 1)
            )
            if job.least:
                counts.add(self._fewest_mixed(job, free))
        return sorted({min(count, job.max_devices) for count in counts if count >= job.min_devices})

    def _fewest_mixed(self, job: Demand, free: Mapping[str, int]) -> int:
        largest = sorted(free, key=lambda kind: job.least.get(kind, 1))
        low, high = 1, job.max_devices
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(job, self.fill(job, middle, largest)) else (middle + 1, high)
        return low

    def smallest(self, job: Demand) -> Shape:
        """The fastest of the smallest free shapes that the job can run on. It is empty if there is none."""
        found = self.shapes_of(job, job.min_devices)
        if not found and job.min_devices < job.max_devices:
            found = next(filter(None, (self.shapes_of(job, count) for count in self.counts(job))), [])
        return max(found, key=lambda shape: shape_speed(job, shape), default={})

    def has_room(self, job: Demand) -> bool:
        """Whether the job could run on what is free."""
        if not job.pinned:
            limits = self._limits.get(job.team, {})
            for kind in job.speeds:
                count = fewest(job, kind)
                free = min(self.room.get(kind, 0), self.room.get(limits.get(kind), count), job.max_devices)
                if count <= free and kind_speed(job, kind, count) > 0:
                    return True
            if not job.mixed and job.min_devices == job.max_devices:
                return False
        return bool(self.smallest(job))

    def candidates(self, job: Demand, most: int | None = None) -> Iterator[Shape]:
        """Free shapes worth a look, of up to ``most`` devices. The one that the job holds comes first."""
        most = most or job.max_devices
        if (held := self.held(job)) and sum(held.values()) <= most:
            yield held
        for count in sorted({min(count, most) for count in self.counts(job)}):
            yield from self.shapes_of(job, count)

    def best(self, job: Demand, shapes: Iterable[Shape]) -> Shape:
        """The shape that fits and is fastest, restart included; of equals, one that displaces nobody."""
        held = shape_of(job.held)
        occupied = shape_of(self.snapshot.occupied)
        return max(
            (shape for shape in shapes if shape and self.fits(job, shape)),
            key=lambda shape: (
                worth(job, shape, held),
                all(self.room[kind] - occupied.get(kind, 0) >= count for kind, count in shape.items()),
            ),
            default={},
        )

    def improve(self, job: Demand) -> None:
        """Starts the job on, or moves it to, the best that is free."""
        granted = self.release(job)
        if shape := self.best(job, [granted, *self.candidates(job)]):
            self.grant(job, shape)

    def undo_waste(self) -> None:
        """A job stays as it is if nobody needs its devices and the change would not repay its restart."""
        changed = [job for job in self.jobs if job.held and self.shapes.get(job.id) != shape_of(job.held)]
        while changed:
            before = len(changed)
            for job in changed:
                granted = self.release(job)
                if shape := self.best(job, [self.held(job), granted]):
                    self.grant(job, shape)
            changed = [job for job in changed if self.shapes.get(job.id) != shape_of(job.held)]
            if len(changed) == before:
                return

    def decision(
        self,
        *,
        reasons: Mapping[str, str] | None = None,
        review_seconds: float | None = None,
        memory: object = None,
        wishes: Mapping[str, Allocation] | None = None,
    ) -> Decision:
        """Undoes pointless changes, and places what was granted on nodes."""
        if not self.snapshot.in_rounds:
            self.undo_waste()
        allocations = place(self.snapshot, self.shapes, wishes)
        return Decision(allocations, reasons or {}, review_seconds=review_seconds, memory=memory)
