"""Who is who among the workers of a job that changes in place, and which of its devices keep failing."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from uniorch.core.cluster import Device
from uniorch.core.plan import Plan
from uniorch.hhem.execution.launcher import Crew

# A failure is one strike against its device, and two if the worker had not taken a step. A worker that serves this long
# clears them.
PROVEN_SECONDS, PROVEN_STEPS = 30.0, 20
# Beyond the free ones, each strike doubles the wait for a new worker, from a second. The last leaves the device out.
FREE_STRIKES, LAST_STRIKE = 3, 10


@dataclass
class _History:
    strikes: int = 0
    due_at: float = -math.inf
    # When its worker joined, by the clock and by the count of steps.
    joined: tuple[float, int] | None = None


class Roster:
    """The part that each device's worker plays. All sets hold the ids of devices.

    The workers of the ``holders`` are alive and may hold state. The standbys are ``starting`` or ``ready``. The
    ``leavers`` have handed over, and not ended yet. ``steps`` counts the steps that the run has committed.
    """

    def __init__(self) -> None:
        self.holders: set[str] = set()
        self.starting: set[str] = set()
        self.ready: set[str] = set()
        self.leavers: set[str] = set()
        self.steps = 0
        self._histories: dict[str, _History] = {}

    @property
    def busy(self) -> set[str]:
        """The devices that have a worker."""
        return self.holders | self.starting | self.ready | self.leavers

    @property
    def left_out(self) -> set[str]:
        return {device for device, history in self._histories.items() if history.strikes >= LAST_STRIKE}

    def forget(self, devices: Collection[str]) -> None:
        """Their workers are gone."""
        for group in (self.holders, self.starting, self.ready, self.leavers):
            group.difference_update(devices)

    def strike(self, device: str, now: float, least_seconds: float = 0.0) -> float:
        """Notes that its worker has failed. Returns the seconds until it may have another, which may be infinite."""
        history = self._histories.setdefault(device, _History())
        since, first_step = history.joined or (now, self.steps)
        steps = self.steps - first_step
        if steps >= PROVEN_STEPS or (steps and now - since >= PROVEN_SECONDS):
            history.strikes = 0
        history.strikes += 1 if steps else 2
        wait_seconds = least_seconds if history.strikes <= FREE_STRIKES else 2.0 ** (history.strikes - FREE_STRIKES - 1)
        if history.strikes >= LAST_STRIKE:
            wait_seconds = math.inf
        history.joined, history.due_at = None, now + wait_seconds
        self.forget([device])
        return wait_seconds

    def reprieve(self, device: str) -> None:
        """A device that was left out may have a worker again."""
        self._histories[device] = _History(LAST_STRIKE - 2)

    def standbys(self, plan: Plan, wanted: Iterable[Device], now: float) -> tuple[Device, ...]:
        """Those of ``wanted`` that are outside the plan, and have a worker or are due one."""
        taken, busy = plan.ranks.keys() | self.leavers, self.busy
        return tuple(
            device
            for device in wanted
            if device.id not in taken
            if device.id in busy or self._histories.get(device.id, _History()).due_at <= now
        )

    def hire(self, standbys: Iterable[Device]) -> tuple[str, ...]:
        """Makes these the standbys. Returns the new ones, on which whatever worker is left from before must go."""
        named = {device.id for device in standbys}
        new = named - self.busy
        self.ready &= named
        self.starting = named - self.ready
        return tuple(sorted(new))

    def crew(self, plan: Plan, before: Iterable[Device], wanted: Iterable[Device], now: float) -> Crew:
        """The crew of the next attempt in place. ``before`` are the members of the last one."""
        ranks = plan.ranks.keys()
        self.leavers.clear()
        leavers = tuple(device for device in before if device.id in self.holders - ranks)
        kept, cold = ranks & (self.holders | self.ready), ranks - self.busy
        standbys = self.standbys(plan, wanted, now)
        replaced = (*self.hire(standbys), *sorted(cold))
        self.holders |= ranks
        return Crew(True, leavers, standbys, tuple(sorted(kept)), replaced)

    def settle(self, plan: Plan, now: float) -> None:
        """The handover is complete, so only the plan's workers hold state."""
        outside = self.holders - plan.ranks.keys()
        self.holders -= outside
        self.leavers = outside - self.starting - self.ready
        for device in self.holders:
            history = self._histories.setdefault(device, _History())
            history.joined = history.joined or (now, self.steps)
