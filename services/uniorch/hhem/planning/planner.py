"""Plans a job: searches for a layout or completes the given one, and explains the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from uniorch.core.errors import InputError
from uniorch.core.plan import Alternative, LeftOut, Plan
from uniorch.core.quantized_base import unable_error
from uniorch.hhem.cost.mirrors import estimate_plan
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.choice import best_even_split, best_of, completed, fastest, search_all, single_types
from uniorch.hhem.planning.classes import DeviceClass, affinities, device_classes, holds_base
from uniorch.hhem.planning.describe import describe
from uniorch.hhem.planning.inference import plan_inference
from uniorch.hhem.planning.layout import replicas_of
from uniorch.hhem.planning.recovery.choice import mirrored_layout, mirrored_search, peers_refused, wants_mirrors
from uniorch.hhem.planning.recovery.mirrored import with_mirrors
from uniorch.hhem.planning.remedies import does_not_fit
from uniorch.hhem.planning.search import Search
from uniorch.hhem.planning.tune import Candidate


def plan_job(cost: CostModel, *, compare: bool = True, remedies: bool = True) -> Plan:
    """A job that gives its layout is compared with the alternatives only if asked, since finding them takes time.

    So does finding the ``remedies`` for a job that does not fit.
    """
    if cost.job.inference:
        return plan_inference(cost)
    _check(cost)
    if (job := cost.job).layout is None:
        return _searched(cost, remedies=remedies)
    given = replicas_of(job, cost.shape, cost.devices)
    chosen = completed(cost, given)
    if chosen.shortfall:
        raise _refusal(cost, [chosen], remedies=remedies)
    mirrored = mirrored_layout(cost, chosen) if wants_mirrors(cost) else None
    plan = _either(cost, mirrored, chosen, order=[replica.devices[0] for replica in given])
    if not compare:
        return plan
    free = job.model_copy(update={"layout": None})
    rivals = _Rivals(CostModel(free, cost.shape, cost.nodes, cost.links, cost.factors, cost.timings))
    if mirrored:
        rivals.add_mirrors(mirrored)
    return rivals.beside(plan)


def _searched(cost: CostModel, *, remedies: bool) -> Plan:
    rivals = _Rivals(cost)
    classes, search = rivals.classes, rivals.single_search
    if not rivals.has_one_type:
        search = search_all(cost, classes, rivals.singles)
    found = fastest([best_of(cost, search), rivals.single, rivals.even])
    if found is None:
        raise _refusal(cost, search.tried, remedies=remedies)
    mirrored = mirrored_search(cost, classes, search, found) if wants_mirrors(cost) else None
    if mirrored:
        rivals.add_mirrors(mirrored, is_best=True)
        mirrored = fastest([mirrored, *(each for each in (rivals.single, rivals.even) if each and each.mirrors)])
    plan = replace(_either(cost, mirrored, found), adaptive=True)
    return rivals.beside(replace(plan, left_out=tuple(_left_out(cost, plan, classes, search))))


class _Rivals:
    """What a plan is compared with: the best plan on a ``single`` type of chip, and the best ``even`` split."""

    def __init__(self, cost: CostModel) -> None:
        self._cost, self.classes = cost, device_classes(cost)
        if not any(holds_base(cost, device) for device in cost.devices.values()):
            raise unable_error(cost.job, next(iter(cost.devices.values())))
        if not self.classes:
            raise cost.job.error("precision", f"{cost.job.precision} is native on none of the devices; use auto")
        by_type = single_types(cost, self.classes)
        self.singles = [best for best, _ in by_type.values() if best]
        self.single = fastest(self.singles)
        self._name, self.single_search = next(
            (n, search) for n, (best, search) in by_type.items() if best is self.single
        )
        self.has_one_type = len({each.name for each in self.classes}) == 1
        self.even = best_even_split(cost, cost.devices)

    def add_mirrors(self, chosen: Candidate, *, is_best: bool = False) -> None:
        """So that like is compared with like. One that has no room for them stays as it is."""
        cost, single = self._cost, self.single
        self.even = self.even and (with_mirrors(cost, self.even) or self.even)
        if is_best and self.has_one_type:
            self.single = fastest([chosen, self.even if self.even and self.even.mirrors else None])
        elif single and single.seconds < chosen.seconds:
            own = [each for each in self.classes if each.name == self._name]
            self.single = mirrored_search(cost, own, self.single_search, single) or single
        elif single:
            self.single = with_mirrors(cost, single) or single

    def beside(self, plan: Plan) -> Plan:
        cost, single, even = self._cost, self.single, self.even
        return replace(
            plan,
            best_single_type=Alternative(self._name, single.seconds) if single else None,
            even_split=Alternative(_even_name(even), even.seconds) if even else None,
            affinities=tuple(affinities(cost, self.classes).values()) if cost.shape else (),
            in_bf16=_in_bf16(cost, plan) if cost.shape and cost.job.precision == "auto" else None,
        )


def _either(cost: CostModel, mirrored: Candidate | None, plain: Candidate, order: Sequence[str] | None = None) -> Plan:
    if mirrored is None and cost.job.recovery == "peers":
        raise peers_refused(cost, plain)
    return describe(cost, mirrored or plain, order, plain.seconds)


def _refusal(cost: CostModel, tried: Sequence[Candidate], *, remedies: bool) -> InputError:
    return does_not_fit(cost, tried) if remedies else cost.job.error("model", "the model does not fit in memory")


def _check(cost: CostModel) -> None:
    job, shape = cost.job, cost.shape
    if shape and 0 < shape.learned_positions < (job.sequence_length if shape.family else cost.lengths.most_tokens):
        raise job.error("sequence_length", f"the model has {shape.learned_positions} positions; use at most that")
    if job.sharding == "full" and job.factory:
        raise job.error("sharding", "a factory builds its model whole on every device; use optimizer")
    if job.sharding == "full" and shape and not shape.can_shard_fully:
        raise job.error("sharding", "full needs layers that run once and in turn, and this model's do not; use auto")


def _in_bf16(cost: CostModel, plan: Plan) -> Alternative | None:
    """The same stages with ``precision: bf16``. ``auto`` leaves CPUs in fp32 even where they have that type."""
    profiles = [device.profile for device in plan.devices if device.chip == "cpu"]
    if not profiles or not all(profile and profile.bf16_flops_per_second for profile in profiles):
        return None
    if any(device.chip != "cpu" and "bf16" not in device.native_precisions for device in plan.devices):
        return None
    lowered = [
        replace(replica, stages=tuple(replace(stage, precision="bf16") for stage in replica.stages))
        for replica in plan.replicas
    ]
    # Runs in one type have corrected only that type's figures, so both sides are compared without what was learnt.
    static = CostModel(cost.job, cost.shape, cost.nodes, cost.links)
    now, then = (estimate_plan(static, each).seconds for each in (plan, replace(plan, replicas=tuple(lowered))))
    return Alternative("bf16", plan.step_seconds * then / now) if then < now else None


def _even_name(even: Candidate) -> str:
    stages = even.rows[0].replica.stages
    return f"dp {sum(row.copies for row in even.rows)} x pp {len(stages)} x tp {len(stages[0].devices)}"


def _left_out(cost: CostModel, plan: Plan, classes: Sequence[DeviceClass], search: Search) -> Iterator[LeftOut]:
    used, classed = plan.ranks, {device.id for each in classes for device in each.devices}
    for device in cost.devices.values():
        if not holds_base(cost, device):
            yield LeftOut(device.id, f"{device.chip} cannot hold a quantized base")
        elif device.id not in classed:
            yield LeftOut(device.id, f"{cost.job.precision} is not native on {device.chip}")
    for each in classes:
        unused = [device.id for device in each.devices if device.id not in used]
        if unused:
            reason = _why_unused(each, len(each.devices) - len(unused), plan, search)
            yield from (LeftOut(device, reason) for device in unused)


def _why_unused(devices: DeviceClass, used: int, plan: Plan, search: Search) -> str:
    own = {device.id for device in devices.devices}

    def count(candidate: Candidate) -> int:
        spreads = (spread for row in candidate.rows for spread in row.spreads)
        return sum(len(spread.groups) * spread.degree for spread in spreads if spread.first.id in own)

    more = [candidate for candidate in search.tried if count(candidate) > used]
    if not more:
        return "it would not finish even the smallest share before the others finish the step"
    best = min(more, key=lambda candidate: candidate.seconds)
    if best.shortfall:
        return f"there is not enough memory to use it: {best.shortfall}"
    if best.seconds < (plan.step_seconds - plan.breakdown.mirror_seconds) * 1.005:
        return "the step is no shorter with it"
    aside = ", without mirrors" if plan.mirrors else ""
    return f"it would slow the job: the best plan found with it takes {best.seconds:.3g} s a step{aside}"
