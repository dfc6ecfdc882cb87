"""What a job needs of a fleet, and the best that it can get there. Each function is an errand."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.throughputs import Needs, training_needs

# In a fleet up to this size an elastic job is offered every device, so that its plan can say why it leaves one out.
SMALL_FLEET_DEVICES = 16

# Gives the job's cost model on some nodes.
CostOn = Callable[[Sequence[Node]], CostModel]


@dataclass(frozen=True)
class Verdict:
    """A job's needs, and the time of its step on the best devices that it may have."""

    needs: Needs
    step_seconds: float = 0.0


def needs_of(cost: CostOn, kinds: DeviceKinds) -> Needs:
    """By the estimates, or where those say that the job cannot fit, by the planner."""
    needs = training_needs(cost(kinds.nodes), kinds)
    if needs.least and not any(covers(needs, kinds, each) >= 1 for each in _choices(needs, kinds, {}, kinds.devices)):
        return _corrected(needs, best_plan(cost, kinds, needs, {}, kinds.devices), kinds, trim=False)
    return needs


def verdict_on(cost: CostOn, kinds: DeviceKinds, limits: Mapping[str, int]) -> Verdict:
    plan = best_plan(cost, kinds, needs := needs_of(cost, kinds), limits, kinds.devices)
    return Verdict(_corrected(needs, plan, kinds, trim=not limits), plan.step_seconds)


def check_limits(script: Script, kinds: DeviceKinds, needs: Needs, limits: Mapping[str, int]) -> None:
    if not any(_choices(needs, kinds, limits, kinds.devices)):
        raise _over_limit(script, needs, limits)


def best_plan(
    cost: CostOn, kinds: DeviceKinds, needs: Needs, limits: Mapping[str, int], among: Collection[str]
) -> Plan:
    """Raises the planner's refusal of the likeliest choice of devices if none of them does."""
    plans, refusals = [], []
    for devices in dict.fromkeys(_choices(needs, kinds, limits, among)):
        try:
            plans.append(plan_job(cost(narrowed(kinds.nodes, devices)), compare=False))
        except InputError as refusal:
            refusals.append(refusal)
        if plans and needs.mixed:
            break
    if not plans:
        raise refusals[0] if refusals else _over_limit(cost(kinds.nodes).job, needs, limits)
    return min(plans, key=lambda plan: plan.step_seconds)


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
