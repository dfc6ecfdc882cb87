"""After Zhou et al. (IEEE TCC, 2023): jobs are booked in batches of doubling horizon, at prices that rise with use."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from uniorch.builtin.policies.jobs import next_review, reference, seconds_left
from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Allocation, Decision, Demand, Policy, Pool, Snapshot
from uniorch.core.shapes import Shape, shape_of, shape_speed, spread_speed, steps_per_second

SLOT_SECONDS = 60.0
# Far-off slots are merged, so that there are this many cells to each doubling of the horizon.
_CELLS_PER_DOUBLING = 4
_MOST_STARTS = 6
# Booking ends when this many offers were too dear or for later. The other jobs then take only what is idle now.
_MOST_DEFERRALS = 100


@dataclass(frozen=True)
class _Waiting:
    job: Demand
    steps: float
    shapes: list[tuple[Shape, float]]
    # Weight per device and slot, on its reference devices.
    density: float

    def slots(self, speed: float) -> float:
        return (self.steps / speed + self.job.restart_seconds) / SLOT_SECONDS


@dataclass(frozen=True)
class _Booking:
    cost: float
    finish: float
    first_cell: int
    allocation: Allocation


class Zhou(Policy):
    name = "zhou"

    def decide(self, snapshot: Snapshot) -> Decision:
        ledger, idle = Ledger(snapshot), Ledger.idle(snapshot)
        running = {job.id: job for job in snapshot.jobs if job.id in ledger.shapes}
        for job in ledger.jobs:
            if (held := ledger.held(job)) and all(snapshot.capacity.get(p, 0) >= n for p, n in job.held.items()):
                ledger.grant(job, held)
                running[job.id] = job
        waiting = [job for job in ledger.jobs if job.id not in running]
        if not any(map(ledger.has_room, waiting)):
            return ledger.decision()
        queue = sorted(filter(None, (_describe(ledger, idle, job) for job in waiting)), key=lambda each: -each.density)
        ends = {
            name: _steps_left(ledger, job) / (steps_per_second(job, job.held) or 1) for name, job in running.items()
        }
        calendar = _Calendar(snapshot, queue, max(ends.values(), default=0) / SLOT_SECONDS)
        for name, seconds in ends.items():
            calendar.book(_Booking(0, seconds / SLOT_SECONDS, 0, running[name].held))
        booked = _book_in_batches(ledger, calendar, queue)
        # Prices may leave devices idle. A job takes them if it then ends sooner and delays no booking.
        for each in queue:
            if not ledger.free(each.job):
                continue
            ledger.release(each.job)
            if old := booked.get(each.job.id):
                calendar.book(old, -1)
            offers = calendar.offers(ledger, each, old.finish if old else calendar.edges[-1], now=True)
            if best := min(offers, key=lambda offer: offer.finish, default=old):
                booked[each.job.id] = _accept(ledger, calendar, each.job, best)
        reasons = {
            name: f"booked to start in about {calendar.edges[booking.first_cell] * SLOT_SECONDS / 60:.0f} min"
            for name, booking in booked.items()
            if booking.first_cell
        }
        return ledger.decision(
            reasons=reasons,
            review_seconds=next_review(
                [*ends.values(), *(each.slots(each.shapes[0][1]) * SLOT_SECONDS for each in queue)]
            ),
            wishes={name: booking.allocation for name, booking in booked.items()},
        )


def _steps_left(ledger: Ledger, job: Demand) -> float:
    speed = reference(ledger, job)[1]
    return seconds_left(job, speed) * speed


def _describe(ledger: Ledger, idle: Ledger, job: Demand) -> _Waiting | None:
    counts = {*ledger.counts(job), *idle.counts(job), *(2**power for power in range(job.max_devices.bit_length()))}
    shapes = [shape for count in sorted(counts) for shape in idle.shapes_of(job, count, mixes=False)]
    shapes = shapes[:1] if job.pinned else shapes or [idle.smallest(job)]
    if not shapes[0]:
        return None
    count, speed = reference(idle, job)
    density = job.weight / (count * max(1.0, seconds_left(job, speed) / SLOT_SECONDS))
    timed = [(shape, shape_speed(job, shape) or speed) for shape in shapes]
    return _Waiting(job, _steps_left(idle, job), sorted(timed, key=lambda pair: -pair[1]), density)


def _book_in_batches(ledger: Ledger, calendar: _Calendar, queue: list[_Waiting]) -> dict[str, _Booking]:
    booked: dict[str, _Booking] = {}
    horizon, deferrals = 1.0, 0
    while len(booked) < len(queue) and horizon <= calendar.edges[-1]:
        calendar.set_horizon(horizon)
        for each in queue:
            if ledger.full or deferrals >= _MOST_DEFERRALS:
                return booked  # Later bookings would be made anew at the next decision.
            if each.job.id not in booked and (offers := calendar.offers(ledger, each, horizon)):
                best = min(offers, key=lambda offer: (offer.cost, offer.finish))
                if best.cost < each.job.weight / queue[-1].density:
                    booked[each.job.id] = _accept(ledger, calendar, each.job, best)
                deferrals += each.job.id not in ledger.shapes
        horizon *= 2
    return booked


def _accept(ledger: Ledger, calendar: _Calendar, job: Demand, booking: _Booking) -> _Booking:
    calendar.book(booking)
    if not booking.first_cell:
        ledger.grant(job, shape_of(booking.allocation))
    return booking


class _Calendar:
    """How many devices of each pool are booked in each cell of time. Times are in slots from now."""

    def __init__(self, snapshot: Snapshot, queue: list[_Waiting], busy_slots: float) -> None:
        longest = busy_slots + sum(
            each.slots(each.shapes[-1][1]) + each.steps * each.job.sync_seconds for each in queue
        )
        cells = _CELLS_PER_DOUBLING * (math.ceil(math.log2(1 + longest)) + 3)
        self.edges = np.concatenate([[0], 2 ** (np.arange(cells + 1) / _CELLS_PER_DOUBLING)])
        self._pools: dict[str, list[Pool]] = {}
        self._row: dict[Pool, int] = {}
        for pool, count in snapshot.capacity.items():
            if count > 0:
                self._row[pool] = len(self._pools.setdefault(pool.kind, []))
                self._pools[pool.kind].append(pool)
        self._sizes = {kind: np.array([[snapshot.capacity[p]] for p in pools]) for kind, pools in self._pools.items()}
        self._free = {kind: np.repeat(sizes, len(self.edges), axis=1) for kind, sizes in self._sizes.items()}
        self._widths = np.diff(self.edges, append=self.edges[-1])
        self._ends: dict[str, set[int]] = {kind: set() for kind in self._pools}
        self._spread = len({pool.node for pool in self._row}) * len(self._pools) * queue[0].density / queue[-1].density
        self._base = 1.0
        self._prices: dict[str, np.ndarray] = {}

    def set_horizon(self, slots: float) -> None:
        self._base = 2 * slots * self._spread + 1
        self._prices = {kind: self._price(kind, slice(None)) for kind in self._pools}

    def _price(self, kind: str, rows: slice) -> np.ndarray:
        return (self._base ** (1 - self._free[kind][rows] / self._sizes[kind][rows]) - 1) * self._widths

    def _end_cell(self, first_cell: int, finish: float) -> int:
        return max(first_cell + 1, int(self.edges.searchsorted(finish)))

    def book(self, booking: _Booking, sign: int = 1) -> None:
        end = self._end_cell(booking.first_cell, booking.finish)
        for pool, count in booking.allocation.items():
            if (row := self._row.get(pool)) is not None:
                self._free[pool.kind][row, booking.first_cell : end] -= sign * count
                self._ends[pool.kind].add(end)
                if self._prices:
                    self._prices[pool.kind][row] = self._price(pool.kind, slice(row, row + 1))

    def offers(self, ledger: Ledger, each: _Waiting, horizon: float, *, now: bool = False) -> list[_Booking]:
        """The ways to finish within the horizon: starting now or at a booked finish, on one server or spread."""
        found: list[_Booking] = []
        for shape, speed in each.shapes:
            if each.slots(speed) > horizon:
                break
            ends = [] if now else sorted(set().union(*(self._ends[kind] for kind in shape)))
            # The last end is always among the starts, since everything is free from then on.
            starts = (
                ([0] if ledger.fits(each.job, shape) else []) + ends[: _MOST_STARTS - 1] + ends[_MOST_STARTS - 1 :][-1:]
            )
            for start in starts:
                if start >= len(self.edges) or self.edges[start] + each.slots(speed) > horizon:
                    break
                offers = [b for b in self._placements(each, shape, speed, start) if b.finish <= horizon]
                found += offers
                if unbeatable := [offer.finish for offer in offers if now or not offer.cost]:
                    horizon = min(unbeatable)
                    break
        return found

    def _placements(self, each: _Waiting, shape: Shape, speed: float, start: int) -> list[_Booking]:
        job, total = each.job, sum(shape.values())
        found = []
        if len(shape) == 1 and not job.pinned:
            (kind,) = shape
            finish = self.edges[start] + each.slots(speed)
            free, price = self._window(kind, start, finish)
            row = int(np.where(free >= total, price, np.inf).argmin())
            if free[row] >= total:
                found.append(_Booking(price[row] * total, finish, start, {self._pools[kind][row]: total}))
            if total == 1 or free.sum() < total or (found and not found[0].cost):
                return found
        finish = self.edges[start] + each.slots(spread_speed(job, speed, total))
        cost, allocation = 0.0, {}
        for kind, missing in shape.items():
            free, price = self._window(kind, start, finish)
            for row in np.lexsort((-free, price)).tolist():
                pool = self._pools[kind][row]
                count = min(missing, int(free[row]), job.pinned.get(pool, 0) if job.pinned else missing)
                if count > 0:
                    allocation[pool], cost, missing = count, cost + price[row] * count, missing - count
                if not missing:
                    break
            if missing:
                return found
        return [*found, _Booking(cost, finish, start, allocation)]

    def _window(self, kind: str, start: int, finish: float) -> tuple[np.ndarray, np.ndarray]:
        """For each pool: the devices that are free throughout, and what one of them costs."""
        cells = slice(start, self._end_cell(start, finish))
        return self._free[kind][:, cells].min(axis=1), self._prices[kind][:, cells].sum(axis=1)
