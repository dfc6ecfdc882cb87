"""The next plan of a running job: for the devices that are left, for more of them, or for their new speeds.

Each function takes the running plan and a cost model that knows its devices, with the speeds that have been learnt.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from uniorch.core.errors import InputError
from uniorch.core.plan import LeftOut, Plan, Replica, Stage
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.mirrors import estimate_plan, mirrors_of
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row, few_rows, optimizer_fractions
from uniorch.hhem.cost.step import estimate_step
from uniorch.hhem.planning.choice import fastest, may_choose_full
from uniorch.hhem.planning.cut import with_open_microbatch
from uniorch.hhem.planning.describe import describe
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.recovery.choice import wants_mirrors
from uniorch.hhem.planning.recovery.free_memory import has_room_for_handover
from uniorch.hhem.planning.recovery.mirrored import with_mirrors
from uniorch.hhem.planning.shares import shortfall_of
from uniorch.hhem.planning.tune import Candidate, speed_of, tune

# Beside whole replicas, the rest of a broken one loads other layers only for this gain.
RECUT_GAIN = 1.15
# A newcomer is taken in for this gain, or for the mirrors that it makes possible.
GROWTH_GAIN = 1.02
# Shares go this part of the way to the speeds: the first that fits.
SHARE_MOVES = (1.0, 0.5, 0.25)


def plan_for_survivors(cost: CostModel, plan: Plan, lost: Collection[str]) -> Plan | None:
    """The plan without the ``lost`` devices, or None if the others cannot hold the model.

    Whole replicas keep their layers. Mirrors go only if no arrangement has room for them, whatever the job asks for.
    """
    cost, lost = cost.as_asked(), set(lost)
    alive = [device.id for device in plan.devices if device.id not in lost]
    whole = [replica for replica in plan.replicas if lost.isdisjoint(replica.devices)]
    rests = [_rest(cost, replica, lost) for replica in plan.replicas if not lost.isdisjoint(replica.devices)]
    plain = None
    for arrangements in _arrangements(cost, whole, [rest for rest in rests if rest], adaptive=plan.adaptive):
        found = [each for replicas in arrangements for each in _tuned(cost, plan, replicas)]
        plain = plain or _preferred(cost, plan, found)
        if wants_mirrors(cost):
            if mirrored := _preferred(cost, plan, [_mirrored(cost, each) for each in found]):
                return _following(cost, plan, mirrored, alive)
        elif plain:
            break
    if plain:
        return _following(cost, plan, plain, alive)
    anew = _planned_anew(cost, plan, alive) if len(alive) > 1 else None
    return anew if anew and can_move(cost, plan, anew) else None


def plan_for_more(cost: CostModel, plan: Plan) -> Plan | None:
    """The plan for all the devices of ``cost``, or None if those that ``plan`` lacks would not help."""
    try:
        grown = plan_job(cost.as_asked(), compare=False, remedies=False)
    except InputError:  # Such as a layout, some of whose devices are still away.
        return None
    if grown.ranks.keys() <= plan.ranks.keys() or not can_move(cost, plan, grown):
        return None
    if cost.job.layout is not None or (grown.mirrors and not plan.mirrors):
        return grown
    return grown if grown.step_seconds * GROWTH_GAIN <= estimate_plan(cost, plan).seconds else None


def recut(cost: CostModel, plan: Plan) -> Plan | None:
    """The same replicas and stages, with layers, samples and shares dealt anew. None if that does not fit."""
    cost = cost.with_sharding(plan.sharding)
    candidate = tune(cost, _alike(cost, [_uncut(replica.stages) for replica in plan.replicas]), split=True)
    found = _mirrored(cost, candidate) if plan.mirrors else candidate
    return _following(cost, plan, found, plan.ranks) if found and not found.shortfall else None


def reshared(cost: CostModel, plan: Plan) -> Plan | None:
    """The same layers, with the optimizer's shares as near to the speeds as memory allows. None if no nearer."""
    cost = cost.with_sharding(plan.sharding)
    rows = few_rows(cost, plan.replicas)
    present, speeds = optimizer_fractions(rows), [speed_of(cost, row) for row in rows]
    total = sum(row.copies * speed for row, speed in zip(rows, speeds, strict=True))
    for part in SHARE_MOVES:
        shares = (now + part * (speed / total - now) for now, speed in zip(present, speeds, strict=True))
        moved = tuple(itertools.starmap(Row.with_share, zip(rows, shares, strict=True)))
        found = Candidate(moved, estimate_step(cost, moved).seconds, shortfall_of(cost, moved), moved, plan.sharding)
        fitting = with_mirrors(cost, found, apart=_are_apart(plan)) if plan.mirrors else found
        if fitting and not fitting.shortfall:
            return _following(cost, plan, fitting, plan.ranks)
    return None


def can_move(cost: CostModel, old: Plan, new: Plan) -> bool:
    """Whether memory allows a handover from one plan to the other."""
    cost = cost.with_sharding(new.sharding)
    return has_room_for_handover(cost, old, few_rows(cost, new.replicas), mirrors_of(new))


def _are_apart(plan: Plan) -> bool:
    return all(plan.devices[rank].node != plan.devices[holder].node for rank, holder in enumerate(plan.mirrors))


def _rest(cost: CostModel, replica: Replica, lost: Collection[str]) -> list[Stage]:
    """The stages that a broken replica can still form. One that has lost a device splits into smaller ones."""
    degrees, stages = cost.shape.tensor_degrees if cost.shape else [1], []
    for stage in replica.stages:
        left = tuple(device for device in stage.devices if device not in lost)
        while left:
            degree = max(each for each in degrees if each <= len(left))
            stages.append(replace(stage, devices=left[:degree]))
            left = left[degree:]
    return stages


def _arrangements(
    cost: CostModel, whole: Sequence[Replica], rests: Sequence[list[Stage]], *, adaptive: bool
) -> Iterator[list[list[Replica]]]:
    """In rounds, of which the earlier change less. Within one, a later arrangement must be clearly faster."""
    kept = [with_open_microbatch(cost, replica) for replica in whole]
    loose, most = [stage for rest in rests for stage in rest], cost.shape.most_stages if cost.shape else 1
    mended = [*kept, *(_uncut(rest, most) for rest in rests)]
    if kept:
        yield [kept, mended] if adaptive and rests else [kept]
    if rests:
        yield [mended, [*kept, *(_uncut([stage]) for stage in loose)]]
    if len(rests) > 1:
        yield [[*kept, _uncut(loose, most)]]
    # Fewer and longer pipelines hold the weights less often.
    pipelines = [*(list(replica.stages) for replica in whole), *rests]
    while len(pipelines) > 1 and max(map(len, pipelines)) < most:
        pipelines = [list(itertools.chain(*pipelines[at : at + 2])) for at in range(0, len(pipelines), 2)]
        if len(pipelines) > 1 and len(pipelines[-1]) < len(pipelines[0]):
            pipelines[-2:] = [pipelines[-2] + pipelines[-1]]
        yield [[_uncut(stages, most) for stages in pipelines]]


def _uncut(stages: Sequence[Stage], most: int | None = None) -> Replica:
    """A replica with all left open but its devices. Of too many stages, those with the fewest devices go."""
    widest = sorted(range(len(stages)), key=lambda at: -len(stages[at].devices))[:most]
    return Replica(
        0, tuple(Stage(0, stages[at].devices, precision=stages[at].precision) for at in sorted(widest)), 0, 0
    )


def _tuned(cost: CostModel, plan: Plan, replicas: Sequence[Replica]) -> Iterator[Candidate]:
    """Under the plan's sharding, or under full if only that fits and the job allows it."""
    rows = _alike(cost, replicas)
    candidate = tune(cost.with_sharding(plan.sharding), rows, split=True)
    if candidate.shortfall and plan.sharding != "full" and may_choose_full(cost):
        candidate = tune(cost.with_sharding("full"), rows, split=True)
    if not candidate.shortfall:
        yield candidate


def _alike(cost: CostModel, replicas: Sequence[Replica]) -> list[Row]:
    """For tuning, which deals samples and shares anew, so that those do not tell replicas apart."""
    opened = (
        replace(each, samples=0, stages=tuple(replace(stage, optimizer_share=1.0) for stage in each.stages))
        for each in replicas
    )
    return few_rows(cost, list(opened))


def _mirrored(cost: CostModel, candidate: Candidate) -> Candidate | None:
    if found := with_mirrors(cost, candidate):
        return found
    roomy = tune(cost.with_sharding(candidate.sharding).with_room_for_mirrors(), candidate.open_rows, split=True)
    return with_mirrors(cost, roomy) or with_mirrors(cost, candidate, apart=False)


def _preferred(cost: CostModel, plan: Plan, candidates: Sequence[Candidate | None]) -> Candidate | None:
    possible = [
        each
        for each in candidates
        if each and has_room_for_handover(cost.with_sharding(each.sharding), plan, each.rows, each.mirrors)
    ]
    first, best = next(iter(possible), None), fastest(possible)
    return best if first and best and best.seconds * RECUT_GAIN < first.seconds else first


def _following(cost: CostModel, plan: Plan, candidate: Candidate, alive: Collection[str]) -> Plan:
    following = describe(cost, candidate, [device for replica in plan.replicas for device in replica.devices])
    used = following.ranks
    idle = (LeftOut(device, "its replica has lost a device") for device in alive if device not in used)
    return replace(following, adaptive=plan.adaptive, left_out=(*plan.left_out, *idle))


def _planned_anew(cost: CostModel, plan: Plan, alive: Collection[str]) -> Plan | None:
    """The last resort, which takes as long as planning the job."""
    recovery = "auto" if cost.job.recovery == "peers" else cost.job.recovery
    job = cost.job.model_copy(update={"layout": None, "recovery": recovery})
    with suppress(InputError):
        narrow = CostModel(job, cost.shape, narrowed(cost.nodes, alive), cost.links, cost.factors, cost.timings)
        return replace(plan_job(narrow, compare=False, remedies=False), adaptive=plan.adaptive)
    return None
