"""Turns the candidate that was chosen into a plan, with its predictions and its reasons."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from uniorch.core.plan import ModelSize, Plan, RecoveryChoice, Replica
from uniorch.hhem.cost.memory import base_bits, trained_parameters
from uniorch.hhem.cost.mirrors import Mirrors, mirror_price
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.step import estimate_step, optimizer_fractions
from uniorch.hhem.cost.uncertainty import uncertainty_of
from uniorch.hhem.planning.recovery.choice import why_no_mirrors
from uniorch.hhem.planning.shares import is_mixed
from uniorch.hhem.planning.tune import Candidate


def describe(
    cost: CostModel, candidate: Candidate, order: Sequence[str] | None = None, plain_seconds: float | None = None
) -> Plan:
    """``order`` holds the first device of each replica; without it, they come in the order of their devices.

    ``plain_seconds`` is the step of the best plan without mirrors, if that is another one.
    """
    cost, mirrors = cost.with_sharding(candidate.sharding), candidate.mirrors
    price = mirror_price(cost, candidate.rows, mirrors)
    replicas = [_with_mirror_memory(replica, price.memory_bytes) for replica in _replicas(cost, candidate)]
    place = {device: index for index, device in enumerate(order or cost.devices)}
    used = {device for replica in replicas for device in replica.devices}
    devices = tuple(device for device in cost.devices.values() if device.id in used)
    ranks, nodes = {each.id: rank for rank, each in enumerate(devices)}, list(dict.fromkeys(d.node for d in devices))
    plain = estimate_step(cost, candidate.rows).breakdown
    breakdown = replace(plain, mirror_seconds=price.seconds)
    if mirrors:
        choice = RecoveryChoice(
            _where_mirrors_are(cost, mirrors),
            int(max(price.memory_bytes.values(), default=0)),
            int(price.traffic_bytes),
            min(plain.total_seconds, plain_seconds or plain.total_seconds),
        )
    else:
        choice = RecoveryChoice(why_no_mirrors(cost, candidate))
    busiest = max(replicas, key=lambda replica: replica.samples).stages[0]
    plan = Plan(
        replicas=tuple(sorted(replicas, key=lambda replica: place[replica.devices[0]])),
        devices=devices,
        step_seconds=breakdown.total_seconds,
        tokens_per_second=cost.job.global_batch_size * cost.lengths.mean_tokens / breakdown.total_seconds,
        breakdown=breakdown,
        network_source=cost.network.source(nodes) if len(nodes) > 1 else None,
        sample_cost=cost.sample_cost(cost.devices[busiest.devices[0]], busiest.precision),
        sharding=candidate.sharding,
        model=_model_size(cost),
        recovery="peers" if mirrors else "checkpoint",
        mirrors=tuple(ranks[mirrors[device.id]] for device in devices) if mirrors else (),
        recovery_choice=choice,
    )
    return replace(plan, uncertainty=uncertainty_of(cost, plan))


def _replicas(cost: CostModel, candidate: Candidate) -> list[Replica]:
    mixed, replicas = is_mixed(candidate.rows), list[Replica]()
    for row, fraction in zip(candidate.rows, optimizer_fractions(candidate.rows), strict=True):
        stages = tuple(
            replace(
                stage,
                memory_bytes=cost.memory(row.replica, position, fraction, mixed).total_bytes,
                forward_seconds=time.forward,
                backward_seconds=time.backward,
                transfer_seconds=time.transfer,
                source=cost.source(stage.devices, stage.precision),
            )
            for position, (stage, time) in enumerate(
                zip(row.replica.stages, cost.stage_times(row.replica, row.replica.samples), strict=True)
            )
        )
        replica = replace(row.replica, stages=stages, microbatch_tokens=cost.microbatch_tokens(row.replica))
        replicas.extend(replace(row, replica=replica).replicas())
    return replicas


def _with_mirror_memory(replica: Replica, kept_bytes: Mapping[str, float]) -> Replica:
    if not kept_bytes:
        return replica
    stages = (
        replace(stage, memory_bytes=stage.memory_bytes + int(max(kept_bytes.get(each, 0) for each in stage.devices)))
        for stage in replica.stages
    )
    return replace(replica, stages=tuple(stages))


def _where_mirrors_are(cost: CostModel, mirrors: Mirrors) -> str:
    beside = sum(cost.devices[owner].node == cost.devices[holder].node for owner, holder in mirrors.items())
    if not beside:
        return "each device's state is also kept on another node"
    if len({cost.devices[device].node for device in mirrors}) == 1:
        return "each device's state is also kept by another device of the same node"
    return (
        f"each device's state is also kept by another device, but for lack of memory {beside:,} of {len(mirrors):,} "
        "are on the same node, and are lost with it"
    )


def _model_size(cost: CostModel) -> ModelSize | None:
    job, shape = cost.job, cost.shape
    if shape is None:
        return None
    trained = trained_parameters(job, shape, shape.layers, first=True, last=True) if job.lora else shape.parameters
    return ModelSize(shape.parameters, shape.active_parameters, trained, shape.estimate, base_bits(job, shape) or 0)
