"""Which jobs the policy is shown, and what each of them asks for."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from uniorch.core.errors import UniOrchError
from uniorch.core.job import Job
from uniorch.core.scheduling import Demand
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.execution.plans import PlanningError
from uniorch.hhem.execution.run import Run
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.scheduling.admission import Admission, covers
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.snapshot import GROWTH_PER_FAILURE, demand_of
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.jobs import Entry

MAX_PLANNING_FAILURES = 3
REPLAN_PAUSE_SECONDS = 5.0


def usable_devices(
    ready: Collection[str], needs: Mapping[Entry, Needs], runs: Mapping[str, Run], kinds: DeviceKinds
) -> set[str]:
    """Those of the ready nodes, less those of jobs that the policy cannot be shown, and so must not disturb."""
    usable = {device.id for device in kinds.devices.values() if device.node in ready}
    for each in runs.values():
        own, held = needs.get(each.entry), each.entry.status.devices
        if not each.stopping and not (own and all(d in usable and kinds.pools[d].kind in own.rates for d in held)):
            usable.difference_update(held)
    return usable


class Demands:
    """The demands that the policy is shown.

    A job that is left out is told why. ``changes_at`` is when time alone may bring one of them back.
    """

    def __init__(self, wiring: Wiring, admission: Admission) -> None:
        self._wiring, self._jobs, self._admission = wiring, wiring.jobs, admission
        self.changes_at = math.inf

    async def needs(self) -> dict[Entry, Needs]:
        """A job that fitted the fleet once waits if it does not now."""
        self.changes_at = math.inf
        found, refused, confined = {}, dict[str, str](), self._wiring.fabric.teams()
        for entry in list(self._jobs.entries.values()):
            try:
                if entry.signature in refused:
                    raise UniOrchError(refused[entry.signature])
                needs = await self._admission.needs(entry.work, entry.signature)
            except UniOrchError as error:
                refused[entry.signature] = str(error)
                self._jobs.explain(entry, str(error))
                self.changes_at = min(self.changes_at, time.time() + 30)
                continue
            if entry.status.team in confined and not needs.pinned:
                outside = self._admission.kinds.outside
                needs = replace(needs, rates={kind: rate for kind, rate in needs.rates.items() if kind not in outside})
            if needs.rates:
                found[entry] = needs
            else:
                self._jobs.explain(entry, "its team runs only on the fabric's leaves, and none has a device for it")
        return found

    def of(
        self,
        needs: Mapping[Entry, Needs],
        runs: Mapping[str, Run],
        kinds: DeviceKinds,
        usable: set[str],
        short: Collection[str],
    ) -> list[Demand]:
        """A job that is being stopped, or is ``short`` of devices, shows as one that waits."""
        demands = []
        for entry, own in needs.items():
            run = runs.get(entry.status.id)
            held = run.devices if run and not run.stopping else ()
            if entry.record.cancelled or entry.status.ended or not usable.issuperset(held):
                continue
            if entry.retry_at > time.time():
                self.changes_at = min(self.changes_at, entry.retry_at)
                self._jobs.explain(entry, entry.status.reason or "it cannot be planned on the devices that are up")
            elif absent := next((device for device in own.pinned if device not in usable), None):
                self._jobs.explain(entry, f"its layout names {absent}, whose node is down, drained or busy draining")
            else:
                entry.fallback = entry.fallback if usable.issuperset(entry.fallback) else ()
                held = () if entry.status.id in short else held
                demands.append(demand_of(entry, own, kinds, held, run.move_seconds if run else 0.0))
        return demands

    async def after_planning_failure(self, entry: Entry, error: PlanningError) -> Outcome:
        """The allocation is rolled back. The job asks for more, and at last for devices that are known to do."""
        if entry.fallback or not isinstance(entry.work, Job):
            return Outcome(Failure(str(error), bad_input=True))
        fabric, nodes = self._wiring.fabric, self._wiring.fleet.ready()
        if entry.status.team in fabric.teams():
            nodes = [node for node in nodes if node.name in fabric.leaves()]
        among = {device.id for node in nodes for device in node.devices}
        try:
            needs, limits = (
                await self._admission.needs(entry.work, entry.signature),
                self._wiring.teams.limits(entry.status.team),
            )
            best = tuple((await self._admission.best_plan(entry.work, needs, limits, among)).ranks)
            growth = GROWTH_PER_FAILURE ** (entry.planning_failures + 1)
            room_to_grow = covers(needs, self._admission.kinds, best) >= growth
        except UniOrchError:
            entry.planning_failures, entry.retry_at = 0, time.time() + REPLAN_PAUSE_SECONDS
            return Outcome()
        if room_to_grow and entry.planning_failures < MAX_PLANNING_FAILURES and needs.min_devices < needs.max_devices:
            entry.planning_failures += 1
        else:
            entry.planning_failures, entry.fallback = 0, best
        return Outcome()
