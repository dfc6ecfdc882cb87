"""Admission control: refuses a job that could never run, or never within its time budget, and says what would."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial

from uniorch.core.errors import UniOrchError
from uniorch.core.formats.units import format_duration
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.hhem.cost.builder import CostModelBuilder, JobFacts
from uniorch.hhem.errands import Errands
from uniorch.hhem.errands.memo import Memo
from uniorch.hhem.scheduling.assessment import Verdict, best_plan, check_limits, needs_of, verdict_on
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.throughputs import Needs, script_needs
from uniorch.hhem.state.entry import Entry, signature_of
from uniorch.hhem.state.fleet import Fleet

# A verdict is reused this long for like jobs. After that the learnt factors may have changed.
FRESH_SECONDS = 30.0


class Admission:
    """The check of a job against the whole fleet. What is down, drained or set aside counts: a job may wait for it."""

    def __init__(
        self,
        fleet: Fleet,
        cost_models: CostModelBuilder,
        errands: Errands,
        leaves: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        self._fleet, self._cost_models, self._errands, self._leaves = fleet, cost_models, errands, leaves
        self._version: object = None
        self._kinds = DeviceKinds([], cost_models.catalogue())
        self._verdicts, self._needs = Memo[Verdict](FRESH_SECONDS), Memo[Needs]()

    @property
    def kinds(self) -> DeviceKinds:
        if self._version != (version := (self._fleet.version, self._leaves())):
            nodes = [member.node for member in self._fleet.members.values() if not member.trouble]
            self._version, self._kinds = version, DeviceKinds(nodes, self._cost_models.catalogue(), version[1])
            self._verdicts, self._needs = Memo(FRESH_SECONDS), Memo()
        return self._kinds

    async def usable_kinds(self) -> DeviceKinds:
        await self._fleet.profile()
        troubles = [member.trouble for member in self._fleet.members.values() if member.trouble]
        if not self.kinds.devices or len(troubles) == len(self._fleet.members):
            absent = "no node with a device has joined; start an agent with 'uniorch serve hal'"
            raise UniOrchError(next(iter(troubles + self.kinds.troubles), absent))
        return self.kinds

    def known_needs(self, entry: Entry) -> Needs | None:
        """None where that takes an errand."""
        kinds, key = self._some_kinds(), (entry.signature, entry.facts and entry.facts.digest)
        if (needs := self._needs.peek(key)) is None and isinstance(entry.work, Script):
            return self._needs.put(key, script_needs(entry.work, kinds))
        return needs

    async def needs(self, team: str, job: Job, facts: JobFacts) -> Needs:
        kinds = self._some_kinds()
        work = partial(needs_of, self._cost_models.for_job(job, facts), kinds)
        return await self._needs.get((signature_of(job), facts.digest), lambda: self._errands.plan_for(team, job, work))

    async def admit(
        self, team: str, work: Job | Script, facts: JobFacts, limits: Mapping[str, int], steps: int
    ) -> None:
        """Raises the reason to refuse a job. ``steps`` are those that are known to be left to do."""
        await self.usable_kinds()
        verdict, budget = await self._verdict(team, work, facts, limits), work.scheduling.budget_seconds
        if not (isinstance(work, Job) and budget and verdict.needs.timed) or steps * verdict.step_seconds <= budget:
            return
        remedies = [f"a time_budget of {format_duration(math.ceil(steps * verdict.step_seconds))}"]
        if not work.inference and (fitting := int(budget / verdict.step_seconds)):
            instead = " in place of epochs" if getattr(work, "epochs", None) else ""
            remedies.append(f"steps: {work.steps - steps + fitting}{instead}")
        if work.scheduling.devices or work.scheduling.chips:
            free = work.scheduling.model_copy(update={"devices": None, "min_devices": None, "chips": ()})
            wider = await self._verdict(team, work.model_copy(update={"scheduling": free}), facts, limits)
            if steps * wider.step_seconds <= budget:
                remedies.append(f"no bound on devices and chips ({format_duration(steps * wider.step_seconds)})")
        unit = "rows" if work.inference else "steps"
        raise work.error(
            "scheduling.time_budget",
            f"{steps:,} {unit} are predicted to take {format_duration(steps * verdict.step_seconds)} on the best "
            f"devices that the job may have, which is over {format_duration(budget)}; "
            f"it would fit with {', or with '.join(remedies)}",
        )

    async def best_plan(
        self, team: str, job: Job, facts: JobFacts, needs: Needs, limits: Mapping[str, int], among: Collection[str]
    ) -> Plan:
        kinds = self.kinds
        work = partial(best_plan, self._cost_models.for_job(job, facts), kinds, needs, limits, among)
        return await self._errands.plan_for(team, job, work)

    def _some_kinds(self) -> DeviceKinds:
        if not (kinds := self.kinds).devices:
            raise UniOrchError("no node with a device has joined")
        return kinds

    async def _verdict(self, team: str, work: Job | Script, facts: JobFacts, limits: Mapping[str, int]) -> Verdict:
        kinds, known, key = self.kinds, self._needs, (signature_of(work), facts.digest)

        async def make() -> Verdict:
            if isinstance(work, Script):
                check_limits(work, kinds, needs := script_needs(work, kinds), limits)
                return Verdict(needs)
            errand = partial(verdict_on, self._cost_models.for_job(work, facts), kinds, limits)
            verdict = await self._errands.plan_for(team, work, errand)
            known.put(key, verdict.needs)
            return verdict

        return await self._verdicts.get((team, *key, *sorted(limits.items())), make)
