"""Chooses the nodes for jobs whose numbers of each kind of device are decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from uniorch.core.scheduling import Allocation, Demand, Pool, Snapshot
from uniorch.core.shapes import Shape, kind_speed, shape_of

# A node's score is ALPHA * (1 - utilisation) + BETA * W. W is the part of the job's speed that the node can supply.
ALPHA = 0.3
BETA = 0.7


def is_settled(job: Demand) -> bool:
    """It runs, and no policy may stop or move it."""
    return bool(job.held) and not job.preemptible


def place(
    snapshot: Snapshot, shapes: Mapping[str, Shape], wishes: Mapping[str, Allocation] | None = None
) -> dict[str, Allocation]:
    """Devices for every job in ``shapes``, which must fit together.

    Settled and pinned jobs get theirs, then jobs whose shape is what they hold, then ``wishes`` where they are free.
    The others keep what they can of what they hold, and take the nodes with the highest scores, the largest job first.
    """
    nodes = _Nodes(snapshot)
    jobs = [job for job in snapshot.jobs if job.id in shapes]
    placed: dict[str, Allocation] = {}
    for job in jobs:
        if is_settled(job) or job.pinned:
            placed[job.id] = nodes.take(job.pinned if job.pinned and not is_settled(job) else job.held)
    for wanted in ({job.id: job.held for job in jobs if job.held}, wishes or {}):
        for name, allocation in wanted.items():
            if name not in placed and shape_of(allocation) == shapes.get(name) and nodes.has(allocation):
                placed[name] = nodes.take(allocation)
    rest = sorted((job for job in jobs if job.id not in placed), key=lambda job: -sum(shapes[job.id].values()))
    kept = {job.id: nodes.take_held(job, shapes[job.id]) for job in rest}
    for job in rest:
        placed[job.id] = nodes.take_best(job, shapes[job.id], kept[job.id])
    return placed


class _Nodes:
    def __init__(self, snapshot: Snapshot) -> None:
        self._names = sorted({pool.node for pool in snapshot.capacity})
        self._index = {name: index for index, name in enumerate(self._names)}
        self._free = {kind: np.zeros(len(self._names), int) for kind in shape_of(snapshot.capacity)}
        self._occupied = {kind: np.zeros(len(self._names), int) for kind in shape_of(snapshot.occupied)}
        self._idle = np.zeros(len(self._names))
        for pool, count in snapshot.capacity.items():
            self._free[pool.kind][self._index[pool.node]] = count
            self._idle[self._index[pool.node]] += count
            if pool in snapshot.occupied:
                self._occupied[pool.kind][self._index[pool.node]] = snapshot.occupied[pool]
        self._weight = ALPHA / np.maximum(self._idle, 1)
        self._pools = snapshot.capacity

    def has(self, allocation: Allocation) -> bool:
        return all(
            pool in self._pools and self._free[pool.kind][self._index[pool.node]] >= count
            for pool, count in allocation.items()
        )

    def take(self, allocation: Allocation) -> Allocation:
        for pool, count in allocation.items():
            if pool in self._pools:
                self._free[pool.kind][self._index[pool.node]] -= count
                self._idle[self._index[pool.node]] -= count
        return dict(allocation)

    def take_held(self, job: Demand, shape: Shape) -> Allocation:
        missing = dict(shape)
        kept = {}
        for pool, held in sorted(job.held.items(), key=lambda entry: (-entry[1], entry[0])):
            count = min(held, missing.get(pool.kind, 0))
            if count and self.has({pool: count}):
                kept[pool] = count
                missing[pool.kind] -= count
        return self.take(kept)

    def take_best(self, job: Demand, shape: Shape, kept: Allocation) -> Allocation:
        total = sum(shape.values())
        each = {kind: kind_speed(job, kind, total) for kind in shape}
        scale = BETA / sum(each[kind] * count for kind, count in shape.items())
        missing = Counter(shape) - Counter(shape_of(kept))
        allocation = dict(kept)
        while missing:
            offers = {kind: np.minimum(self._offer(kind), count) for kind, count in missing.items()}
            supply = sum(offer * (each[kind] * scale) for kind, offer in offers.items())
            node = int(np.where(supply, supply + self._weight * self._idle, -1).argmax())
            part = {Pool(self._names[node], kind): int(offer[node]) for kind, offer in offers.items() if offer[node]}
            if not part:
                raise ValueError(f"job {job.id} was granted more devices than are free")
            for pool, count in self.take(part).items():
                allocation[pool] = allocation.get(pool, 0) + count
                missing[pool.kind] -= count
                if not missing[pool.kind]:
                    del missing[pool.kind]
        return allocation

    def _offer(self, kind: str) -> np.ndarray:
        if kind in self._occupied and (idle := np.maximum(self._free[kind] - self._occupied[kind], 0)).any():
            return idle
        return np.maximum(self._free[kind], 0)
