"""Which jobs the policy is shown, and what each of them asks for."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from uniorch.core.errors import UniOrchError
from uniorch.core.job import Job
from uniorch.core.scheduling import Demand
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.execution.plans import PlanningError
from uniorch.hhem.execution.run import Run
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.scheduling.assessment import covers
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.snapshot import GROWTH_PER_FAILURE, demand_of
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.entry import Entry
from uniorch.rpc.tasks import spawn

MAX_PLANNING_FAILURES = 3
REPLAN_PAUSE_SECONDS = 5.0
# A decision waits for the needs of new jobs while one becomes known this often, and at most this long.
PATIENCE_SECONDS, LONGEST_WAIT_SECONDS = 1.0, 5.0
ASSESS_AGAIN_SECONDS = 30.0

# Jobs of one team, signature and offer of files are assessed together.
Group = tuple[str, str, str | None]

log = logging.getLogger(__name__)


def usable_devices(
    fit: Collection[str], needs: Mapping[Entry, Needs], runs: Mapping[str, Run], kinds: DeviceKinds
) -> set[str]:
    """Those that are ``fit``, less those of jobs that the policy cannot be shown, and so must not disturb."""
    usable = set(fit)
    for each in runs.values():
        own, held = needs.get(each.entry), each.entry.status.devices
        if not each.stopping and not (own and all(d in usable and kinds.pools[d].kind in own.rates for d in held)):
            usable.difference_update(held)
    return usable


class Demands:
    """The demands that the policy is shown.

    A job that is left out is told why. ``changes_at`` is when time alone may bring one of them back.
    """

    def __init__(self, wiring: Wiring, admission: Admission, wake: Callable[[], None]) -> None:
        self._wiring, self._jobs, self._admission, self._wake = wiring, wiring.jobs, admission, wake
        self.changes_at = math.inf
        self._assessing: dict[Group, tuple[asyncio.Task[None], list[Entry]]] = {}
        self._refused: dict[Group, tuple[str, float, DeviceKinds]] = {}

    def forget_ended(self, *, everything: bool = False) -> None:
        """Stops the errands that no job waits for."""
        for task, entries in self._assessing.values():
            if everything or all(entry.status.ended for entry in entries):
                task.cancel()

    async def needs(self) -> dict[Entry, Needs]:
        """A job that fitted the fleet once waits if it does not now."""
        pending, deadline = self._assess_unknown(), time.monotonic() + LONGEST_WAIT_SECONDS
        while pending and time.monotonic() < deadline:
            done, pending = await asyncio.wait(pending, timeout=PATIENCE_SECONDS)
            if not done:
                break
        self.changes_at = min((until for _, until, _ in self._refused.values()), default=math.inf)
        found, confined = {}, self._wiring.fabric.teams()
        for entry in self._jobs.entries.values():
            if (needs := self._known(entry)) is None:
                refusal = self._refused.get(_group(entry))
                self._jobs.explain(entry, refusal[0] if refusal else "the head is still looking at its files")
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
                self._jobs.explain(
                    entry, f"its layout names {absent}, which is set aside, or whose node is down or drained"
                )
            else:
                entry.fallback = entry.fallback if usable.issuperset(entry.fallback) else ()
                held = () if entry.status.id in short else held
                demands.append(demand_of(entry, own, kinds, held, run.move_seconds if run else 0.0))
        return demands

    async def after_planning_failure(self, entry: Entry, error: PlanningError) -> Outcome:
        """The allocation is rolled back. The job asks for more, and at last for devices that are known to do."""
        if entry.fallback or entry.facts is None or not isinstance(entry.work, Job):
            return Outcome(Failure(str(error), bad_input=True))
        fabric, nodes = self._wiring.fabric, self._wiring.fleet.ready()
        if entry.status.team in fabric.teams():
            nodes = [node for node in nodes if node.name in fabric.leaves()]
        among = {device.id for node in nodes for device in node.devices} - self._wiring.fleet.set_aside.devices.keys()
        subject, limits = (entry.status.team, entry.work, entry.facts), self._wiring.teams.limits(entry.status.team)
        try:
            needs = await self._admission.needs(*subject)
            best = tuple((await self._admission.best_plan(*subject, needs, limits, among)).ranks)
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

    def _known(self, entry: Entry) -> Needs | None:
        try:
            return self._admission.known_needs(entry)
        except UniOrchError as error:
            self._refuse(_group(entry), str(error))
            return None

    def _assess_unknown(self) -> set[asyncio.Task[None]]:
        now, kinds, unknown = time.time(), self._admission.kinds, dict[Group, list[Entry]]()
        self._refused = {group: each for group, each in self._refused.items() if each[1] > now and each[2] is kinds}
        self._assessing = {group: each for group, each in self._assessing.items() if not each[0].done()}
        for entry in self._jobs.entries.values():
            if self._known(entry) is None and (group := _group(entry)) not in self._refused:
                unknown.setdefault(group, []).append(entry)
        new = {group: entries for group, entries in unknown.items() if group not in self._assessing}
        self._assessing |= {group: (spawn(self._assess(group, entries)), entries) for group, entries in new.items()}
        return {self._assessing[group][0] for group in new}

    async def _assess(self, group: Group, entries: list[Entry]) -> None:
        team, job = entries[0].status.team, entries[0].work
        assert isinstance(job, Job)
        try:
            facts = entries[0].facts or await self._wiring.facts.read(team, job)
            for entry in entries:
                entry.facts = entry.facts or facts
            await self._admission.needs(team, job, facts)
        except UniOrchError as error:
            self._refuse(group, str(error))
        except Exception:
            log.exception("job %s cannot be assessed", entries[0].status.id)
            self._refuse(group, "the head has failed to assess it; its administrator finds why in the log")
        self._wake()

    def _refuse(self, group: Group, reason: str) -> None:
        self._refused[group] = reason, time.time() + ASSESS_AGAIN_SECONDS, self._admission.kinds


def _group(entry: Entry) -> Group:
    return entry.status.team, entry.signature, getattr(entry.work, "files", None)
