"""Chooses the device that keeps each device's mirror."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from uniorch.core.data_plane.mirrors import kept_bytes, sent_bytes
from uniorch.core.data_plane.transfers import island_of
from uniorch.hhem.cost.memory import optimizer_moments
from uniorch.hhem.cost.mirrors import Mirrors, counterparts, mirror_price, owned_elements
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row
from uniorch.hhem.cost.step import update_seconds_per_element
from uniorch.hhem.planning.recovery.free_memory import FreeMemory

# A device looks for its mirror in this many domains on either side of its own, in the order of their likeness.
REACH = 8

# Devices, each with its new mirror.
Move = tuple[tuple[str, str], ...]


def place_mirrors(cost: CostModel, rows: Sequence[Row], slack_seconds: float, *, apart: bool) -> Mirrors | None:
    """None if memory runs out. Unless ``apart``, a mirror for which no other node has room may stay on its own.

    A choice that loses more double failures is made only to save more than ``slack_seconds`` a step.
    """
    if twins := _all_twins(cost, rows):
        return twins
    placement = _Placement(cost, rows, slack_seconds, apart=apart)
    return placement.mirrors if placement.place_all() else None


def _all_twins(cost: CostModel, rows: Sequence[Row]) -> Mirrors | None:
    """Twins cost the least memory and traffic, so two like replicas in different domains mirror each other."""
    twins = counterparts(cost, rows)
    if len(twins) < sum(row.copies * len(row.replica.devices) for row in rows):
        return None
    domains = _domains(cost, list(twins))
    apart = all(domains[a] != domains[b] for a, b in twins.items())
    return twins if apart and FreeMemory(cost, rows).take_all(mirror_price(cost, rows, twins).memory_bytes) else None


class _Placement:
    """Two deaths lose state only if one of the two mirrored the other. So devices, and nodes, pair off where they can.

    A domain is a node, or a device if the plan has only one node. The largest shares choose first.
    """

    def __init__(self, cost: CostModel, rows: Sequence[Row], slack_seconds: float, *, apart: bool) -> None:
        self.mirrors: dict[str, str] = {}
        self._cost, self._slack_seconds, self._apart = cost, slack_seconds, apart
        self._owned, self._free = owned_elements(cost, rows), FreeMemory(cost, rows)
        self._bytes_per_element = kept_bytes(1, optimizer_moments(cost.job)) if cost.shape else 0.0
        self._update_seconds = {device: update_seconds_per_element(cost, device) for device in self._owned}
        self._largest_first = sorted(self._owned, key=lambda device: -self._owned[device])
        self._domain_of = _domains(cost, self._largest_first)
        self._members: dict[int, list[str]] = defaultdict(list)
        for device in self._largest_first:
            self._members[self._domain_of[device]].append(device)
        self._partners: dict[int, dict[int, None]] = defaultdict(dict)
        self._kept: dict[str, list[str]] = defaultdict(list)
        self._busy_seconds: dict[str, float] = defaultdict(float)
        self._longest_seconds = 0.0

    def place_all(self) -> bool:
        for first in self._largest_first:
            device = first
            while device not in self.mirrors:  # Its mirror chooses next, while it can still return the favour.
                if (move := self._choose(device)) is None:
                    return False
                self._make(move)
                device = self.mirrors[device]
        return len(self.mirrors) > 1

    def _choose(self, owner: str) -> Move | None:
        """The safest move that keeps nobody much longer than somebody takes anyway, or than the quickest would."""
        tried: list[tuple[float, Move]] = []
        for moves in (self._moves_apart(owner), () if self._apart else self._moves_beside(owner)):
            for move in moves:
                if (seconds := self._seconds_after(move)) is None:
                    continue
                if seconds <= self._longest_seconds + self._slack_seconds:
                    return move
                tried.append((seconds, move))
            if tried:
                self._longest_seconds = min(seconds for seconds, _ in tried)
                return next(move for seconds, move in tried if seconds <= self._longest_seconds + self._slack_seconds)
        return None

    def _moves_apart(self, owner: str) -> Iterator[Move]:
        """The safest first: a mutual pair, a device that keeps nothing yet, a second mirror, and a ring of three."""
        home, count = self._domain_of[owner], len(self._members)
        yield from (((owner, other),) for other in self._kept[owner] if self._domain_of[other] != home)
        near = [at for by in range(1, REACH + 1) for at in (home + by, home - by) if 0 <= at < count]
        domains = dict.fromkeys([*self._partners[home], *sorted(near, key=lambda at: len(self._partners[at]))])
        for busy in (False, True):
            for holder in (each for at in domains if at != home for each in self._members[at]):
                if bool(self._kept[holder]) == busy:
                    yield ((owner, holder),)
        for holder in (each for at in domains if at != home for each in self._members[at]):
            others = (other for other in self._kept[holder] if self._domain_of[other] != home)
            yield from (((other, owner), (owner, holder)) for other in others)

    def _moves_beside(self, owner: str) -> Iterator[Move]:
        neighbours = sorted(self._members[self._domain_of[owner]], key=lambda each: len(self._kept[each]))
        return (((owner, other),) for other in itertools.chain(self._kept[owner], neighbours) if other != owner)

    def _seconds_after(self, move: Move) -> float | None:
        """How long the busier of the move's holders would take; None if one has no room."""
        longest = 0.0
        for owner, holder in move:
            leaving = [other for other, _ in move if self.mirrors.get(other) == holder]
            elements = self._owned[owner] - sum(self._owned[other] for other in leaving)
            if elements * self._bytes_per_element > self._free.on(holder):
                return None
            seconds = self._seconds(owner, holder) - sum(self._seconds(other, holder) for other in leaving)
            longest = max(longest, self._busy_seconds[holder] + seconds)
        return longest

    def _seconds(self, owner: str, holder: str) -> float:
        elements = self._owned[owner]
        return (
            self._cost.hop((owner,), (holder,)).seconds(sent_bytes(elements)) + elements * self._update_seconds[holder]
        )

    def _make(self, move: Move) -> None:
        for owner, holder in move:
            if former := self.mirrors.get(owner):
                self._kept[former].remove(owner)
                self._charge(owner, former, -1)
            self.mirrors[owner] = holder
            self._kept[holder].append(owner)
            self._charge(owner, holder, 1)
            here, there = self._domain_of[owner], self._domain_of[holder]
            self._partners[here][there] = self._partners[there][here] = None

    def _charge(self, owner: str, holder: str, sign: int) -> None:
        self._free.take(holder, sign * self._owned[owner] * self._bytes_per_element)
        self._busy_seconds[holder] += sign * self._seconds(owner, holder)


def _domains(cost: CostModel, largest_first: Sequence[str]) -> Mapping[str, int]:
    """Each device's domain. They are numbered island by island, and within one by their largest share."""
    devices = [cost.devices[name] for name in largest_first]
    one_node = len({device.node for device in devices}) == 1
    numbers: dict[str, int] = {}
    in_islands = sorted(devices, key=lambda device: island_of(device) if device.library else ("", ""))
    return {each.id: numbers.setdefault(each.id if one_node else each.node, len(numbers)) for each in in_islands}
