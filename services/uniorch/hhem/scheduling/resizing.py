"""The scheduler's dealings with jobs that change their devices in place."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from uniorch.core.cluster import Device
from uniorch.core.errors import LimitError
from uniorch.core.scheduling import Allocation, Decision
from uniorch.core.shapes import can_run, shape_of
from uniorch.hhem.execution.run import Run
from uniorch.hhem.execution.training.run import TrainingRun
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.snapshot import FreeDevices, demand_of, is_preemptible
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.database import StoreError
from uniorch.hhem.state.entry import Entry

# For this long, a job that a failure left short of devices gives up the rest only to a job of higher priority.
PROTECTED_SECONDS = 300.0


class Resizer:
    """The grower and shrinker of running jobs.

    A job is short if it has less than it asks for, which no policy would allow. It gets free devices before anyone
    else. While it is protected, the policy sees neither it nor its devices; afterwards it sees a job that waits.
    """

    def __init__(self, wiring: Wiring, runs: Mapping[str, Run]) -> None:
        self._wiring, self._runs = wiring, runs
        self._short_since: dict[TrainingRun, float] = {}

    @property
    def changes_at(self) -> float:
        """When the next protection ends."""
        ends = (since + PROTECTED_SECONDS for since in self._short_since.values())
        return min((end for end in ends if end > time.time()), default=math.inf)

    def top_up(self, needs: Mapping[Entry, Needs], kinds: DeviceKinds, usable: set[str]) -> set[str]:
        """Gives free devices to the jobs that lack some. Returns the ids of those that are still short."""
        before, self._short_since = self._short_since, {}
        held = {device for run in self._runs.values() for device in run.entry.status.devices}
        for run in self._runs.values():
            own = needs.get(run.entry)
            if not (isinstance(run, TrainingRun) and run.in_place and own) or run.stopping or run.ended:
                continue
            if not set(run.devices) <= kinds.pools.keys():
                continue
            short = run.waiting or not _suffice(run, own, kinds, run.devices)
            if short or (run.regrouping.missing and not is_preemptible(run.entry)):
                free = [device for name, device in kinds.devices.items() if name in usable and name not in held]
                taken = _replacements(run, own, kinds, free, short=short)
                if taken and self._extend(run, taken):
                    held.update(device.id for device in taken)
                    run.resize(set(run.devices), run.regrouping.why_releasing)
            if run.waiting or not _suffice(run, own, kinds, run.devices):
                self._short_since[run] = before.get(run, time.time())
        return {run.entry.status.id for run in self._short_since}

    def protected(self) -> set[str]:
        """The devices of the short jobs that need not give way."""
        entries = self._wiring.jobs.entries.values()
        devices: set[str] = set()
        for run, since in self._short_since.items():
            outranked = any(
                each.status.priority > run.entry.status.priority and not each.status.devices for each in entries
            )
            if not is_preemptible(run.entry) or (time.time() - since < PROTECTED_SECONDS and not outranked):
                devices.update(run.devices)
        return devices

    def resize(self, run: TrainingRun, target: Allocation, free: FreeDevices, needs: Needs, kinds: DeviceKinds) -> None:
        """Takes the job as far towards ``target`` as the free devices allow. It keeps those that it trains on."""
        status, room, kept = run.entry.status, Counter(target), set[str]()
        ranks = status.plan.ranks if status.plan else {}
        for device in sorted(run.devices, key=lambda each: (each not in ranks, each not in status.standbys)):
            if room[kinds.pools[device]] > 0:
                room[kinds.pools[device]] -= 1
                kept.add(device)
        reason = f"it moves from {len(run.devices)} to {sum(target.values())} devices"
        if (taken := free.take(+room, needs.pinned)) and self._extend(run, taken):
            run.resize(kept | {device.id for device in taken}, reason)
        elif len(kept) < len(run.devices):
            run.entry.changed_at = time.time()
            run.resize(kept, reason)

    def make_way(self, wanted: Allocation, decision: Decision, kinds: DeviceKinds) -> None:
        """Stops the short jobs that got nothing, and whose devices a job that got ``wanted`` waits for."""
        protected = self.protected()
        for run in self._short_since:
            spare = run.entry.status.id not in decision.allocations and not (run.stopping or run.ended)
            if spare and any(kinds.pools[device] in wanted and device not in protected for device in run.devices):
                run.stop("preempted: it is short of devices, and another job can use the rest")

    def _extend(self, run: TrainingRun, devices: Sequence[Device]) -> bool:
        try:
            self._wiring.jobs.extend(run.entry, devices, self._wiring.teams.limits(run.entry.status.team))
        except (LimitError, StoreError):
            return False
        return True


def _suffice(run: Run, needs: Needs, kinds: DeviceKinds, devices: Sequence[str]) -> bool:
    demand = demand_of(run.entry, needs, kinds, devices, 0.0)
    return bool(devices) and can_run(demand, shape_of(demand.held))


def _replacements(
    run: TrainingRun, needs: Needs, kinds: DeviceKinds, free: list[Device], *, short: bool
) -> list[Device]:
    """The devices that it lost, and if it is ``short``, others until it has enough. One that waits gets all it may."""
    missing, held = run.regrouping.missing, list(run.devices)
    allowed = needs.rates.keys() if needs.mixed else {kinds.pools[device].kind for device in held}
    taken: list[Device] = []
    for device in sorted(free, key=lambda each: each.id not in missing):
        fits = device.id in needs.pinned if needs.pinned else kinds.pools[device.id].kind in allowed
        needed = device.id in missing or run.waiting or (short and not _suffice(run, needs, kinds, held))
        if fits and needed and len(held) < needs.max_devices:
            taken.append(device)
            held.append(device.id)
    return taken
