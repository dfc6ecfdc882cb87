"""Admission control: refuses a job that could never run, or never within its time budget, and says what would."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from uniorch.core.cluster import Device
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.units import format_duration
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.hhem.cost.builder import CostModelBuilder, narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.throughputs import Needs, script_needs, training_needs
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import signature_of

# A verdict is reused this long for like jobs. After that the model's files or the learnt factors may have changed.
FRESH_SECONDS = 30.0
MAX_REMEMBERED = 20_000
# In a fleet up to this size an elastic job is offered every device, so that its plan can say why it leaves one out.
SMALL_FLEET_DEVICES = 16

Key = tuple[str, tuple[tuple[str, int], ...]]


@dataclass(frozen=True)
class Verdict:
    """A job's needs, and the time of its step on the best devices that it may have."""

    needs: Needs
    step_seconds: float = 0.0


class Admission:
    """The check of a job against the whole fleet. Nodes that are down or drained count: a job may wait for them."""

    def __init__(
        self, fleet: Fleet, cost_models: CostModelBuilder, leaves: Callable[[], frozenset[str]] = frozenset
    ) -> None:
        self._fleet, self._cost_models, self._leaves = fleet, cost_models, leaves
        self._version: object = None
        self._kinds = DeviceKinds([], cost_models.catalogue())
        self._verdicts: dict[Key, tuple[float, Verdict]] = {}
        self._needs: dict[str, Needs] = {}
        self._planning = asyncio.Lock()

    @property
    def kinds(self) -> DeviceKinds:
        if self._version != (version := (self._fleet.version, self._leaves())):
            nodes = [member.node for member in self._fleet.members.values() if not member.trouble]
            self._version, self._kinds = version, DeviceKinds(nodes, self._cost_models.catalogue(), version[1])
            self._verdicts, self._needs = {}, {}
        return self._kinds

    async def usable_kinds(self) -> DeviceKinds:
        await self._fleet.profile()
        troubles = [member.trouble for member in self._fleet.members.values() if member.trouble]
        if not self.kinds.devices or len(troubles) == len(self._fleet.members):
            absent = "no node with a device has joined; start an agent with 'uniorch serve hal'"
            raise UniOrchError(next(iter(troubles + self.kinds.troubles), absent))
        return self.kinds

    async def needs(self, work: Job | Script, signature: str) -> Needs:
        kinds, known = self.kinds, self._needs
        if signature not in known:
            if not kinds.devices:
                raise UniOrchError("no node with a device has joined")
            if len(known) >= MAX_REMEMBERED:
                known.clear()
            if isinstance(work, Script):
                known[signature] = script_needs(work, kinds)
            else:
                needs = training_needs(await self._cost_models.cost(work, kinds.nodes), kinds)
                if needs.least and not any(
                    covers(needs, kinds, each) >= 1 for each in _choices(needs, kinds, {}, kinds.devices)
                ):
                    needs = _corrected(needs, await self.best_plan(work, needs, {}, kinds.devices), kinds, trim=False)
                known[signature] = needs
        return known[signature]

    async def admit(self, work: Job | Script, limits: Mapping[str, int], steps: int) -> None:
        """Raises the reason to refuse a job. ``steps`` are those that are known to be left to do."""
        await self.usable_kinds()
        verdict, budget = await self._verdict(work, limits), work.scheduling.budget_seconds
        if not (isinstance(work, Job) and budget and verdict.needs.timed) or steps * verdict.step_seconds <= budget:
            return
        remedies = [f"a time_budget of {format_duration(math.ceil(steps * verdict.step_seconds))}"]
        if fitting := int(budget / verdict.step_seconds):
            instead = " in place of epochs" if getattr(work, "epochs", None) else ""
            remedies.append(f"steps: {work.steps - steps + fitting}{instead}")
        if work.scheduling.devices or work.scheduling.chips:
            free = work.scheduling.model_copy(update={"devices": None, "min_devices": None, "chips": ()})
            wider = await self._verdict(work.model_copy(update={"scheduling": free}), limits)
            if steps * wider.step_seconds <= budget:
                remedies.append(f"no bound on devices and chips ({format_duration(steps * wider.step_seconds)})")
        raise work.error(
            "scheduling.time_budget",
            f"{steps:,} steps are predicted to take {format_duration(steps * verdict.step_seconds)} on the best "
            f"devices that the job may have, which is over {format_duration(budget)}; "
            f"it would fit with {', or with '.join(remedies)}",
        )

    async def best_plan(self, job: Job, needs: Needs, limits: Mapping[str, int], among: Collection[str]) -> Plan:
        """Raises the planner's refusal of the likeliest choice of devices if none of them does."""
        kinds, plans, refusals = self.kinds, [], []
        whole = await self._cost_models.cost(job, kinds.nodes)
        for devices in dict.fromkeys(_choices(needs, kinds, limits, among)):
            cost = CostModel(job, whole.shape, narrowed(kinds.nodes, devices), (), whole.factors, whole.timings)
            try:
                plans.append(await asyncio.to_thread(plan_job, cost, compare=False))
            except InputError as refusal:
                refusals.append(refusal)
            if plans and needs.mixed:
                break
        if not plans:
            raise refusals[0] if refusals else _over_limit(job, needs, limits)
        return min(plans, key=lambda plan: plan.step_seconds)

    async def _verdict(self, work: Job | Script, limits: Mapping[str, int]) -> Verdict:
        signature = signature_of(work)
        key = signature, tuple(sorted(limits.items()))

        def fresh() -> Verdict | None:
            reached_at, verdict = self._verdicts.get(key, (-math.inf, None))
            return verdict if time.monotonic() - reached_at < FRESH_SECONDS else None

        if verdict := fresh():
            return verdict
        async with self._planning:
            if verdict := fresh():
                return verdict
            kinds, verdicts, known = self.kinds, self._verdicts, self._needs
            known.pop(signature, None)
            verdict = Verdict(needs := await self.needs(work, signature))
            if isinstance(work, Job):
                plan = await self.best_plan(work, needs, limits, kinds.devices)
                known[signature] = needs = _corrected(needs, plan, kinds, trim=not limits)
                verdict = Verdict(needs, plan.step_seconds)
            elif not any(_choices(needs, kinds, limits, kinds.devices)):
                raise _over_limit(work, needs, limits)
            if len(verdicts) >= MAX_REMEMBERED:
                verdicts.clear()
            verdicts[key] = time.monotonic(), verdict
            return verdict


def covers(needs: Needs, kinds: DeviceKinds, devices: Collection[str]) -> float:
    """The part of what the job needs that these devices have, by the estimates."""
    return sum(1 / needs.least.get(kinds.pools[device].kind, 1.0) for device in devices)


def _corrected(needs: Needs, plan: Plan, kinds: DeviceKinds, *, trim: bool) -> Needs:
    """The planner knows better than the estimates: its devices suffice, and more would be of no use."""
    used = plan.ranks
    covered = min(1.0, covers(needs, kinds, used))
    least = {kind: max(1.0, count * covered * (1 - 1e-9)) for kind, count in needs.least.items()}
    most = needs.max_devices
    if trim and len(kinds.devices) > SMALL_FLEET_DEVICES:
        most = max(needs.min_devices, len(used))
    return replace(needs, least=least, max_devices=most)


def _choices(
    needs: Needs, kinds: DeviceKinds, limits: Mapping[str, int], among: Collection[str]
) -> Iterator[tuple[str, ...]]:
    """The sets of devices worth planning for: the fastest that the job may have, the roomiest, and the closest."""

    def best(devices: list[Device], merit: Callable[[Device], float]) -> tuple[str, ...]:
        taken, chosen = Counter[str](), list[str]()
        per_node = Counter(device.node for device in devices)  # Of equals, those that can form a stage together.
        for device in sorted(devices, key=lambda each: (merit(each), per_node[each.node]), reverse=True):
            taken[device.chip] += 1
            if taken[device.chip] <= limits.get(device.chip, math.inf) and len(chosen) < needs.max_devices:
                chosen.append(device.id)
        return tuple(sorted(chosen))

    usable = {kind: [d for d in kinds.members.get(kind, ()) if d.id in among] for kind in needs.rates}
    groups = [[device for members in usable.values() for device in members]] if needs.mixed else usable.values()
    for group in groups:
        group = [device for device in group if not needs.pinned or device.id in needs.pinned]
        for merit in (lambda d: needs.rates[kinds.pools[d.id].kind], lambda d: d.memory_bytes, lambda _: 0):
            if len(devices := best(group, merit)) >= needs.min_devices:
                yield devices


def _over_limit(work: Job | Script, needs: Needs, limits: Mapping[str, int]) -> InputError:
    allowed = ", ".join(f"{count} {chip}" for chip, count in limits.items()) or "what is up"
    return work.error(
        "scheduling.devices",
        f"it needs {needs.min_devices}, but the team may hold at most {allowed}; ask for fewer, or for a higher limit",
    )
