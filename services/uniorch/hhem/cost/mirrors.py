"""The price of mirrors: their memory, the gradients that they are sent, and their update."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from uniorch.core.data_plane.mirrors import (
    can_be_twins,
    kept_bytes,
    sends_during_backward,
    sent_bytes,
    state_bytes,
    twin_bytes,
)
from uniorch.core.data_plane.transfers import hides_transfers, pace_of
from uniorch.core.plan import Plan, Stage
from uniorch.hhem.cost.memory import ELEMENT_BYTES, optimizer_moments
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row, few_rows, optimizer_fractions, rows_of
from uniorch.hhem.cost.step import (
    MIN_EXPOSED_TRAFFIC,
    StepEstimate,
    estimate_step,
    gradient_traffic,
    update_seconds_per_element,
)

# For each device, the one that keeps a copy of what it owns.
Mirrors = Mapping[str, str]


class MirrorPrice(NamedTuple):
    """What a step takes longer, the bytes that each device keeps for others, and the most that one sends in a step."""

    traffic_seconds: float
    update_seconds: float
    memory_bytes: Mapping[str, float]
    traffic_bytes: float

    @property
    def seconds(self) -> float:
        return self.traffic_seconds + self.update_seconds


def owned_elements(cost: CostModel, rows: Sequence[Row]) -> dict[str, float]:
    """By device. A model of unknown size counts as one element, which still tells the larger shares."""
    owned: dict[str, float] = {}
    for row, fraction in zip(rows, optimizer_fractions(rows), strict=True):
        for position, spread in enumerate(row.spreads):
            elements = fraction * cost.trained_elements(row.replica, position)
            owned.update((device, elements) for group in spread.groups for device in group)
    return owned


def counterparts(cost: CostModel, rows: Sequence[Row]) -> Mirrors:
    """The pairs of devices that alone hold the same weights, and would be twins if they mirrored each other."""
    if sum(row.copies for row in rows) != 2:
        return {}
    one, other = (replica for row in rows for replica in row.replicas())
    if pace_of(one) != pace_of(other):
        return {}
    groups = [(a.devices, b.devices) for a, b in zip(one.stages, other.stages, strict=True)]
    pairs = (pair for a, b in groups if len(a) == len(b) for pair in zip(a, b, strict=True))
    twins = [(a, b) for a, b in pairs if can_be_twins(cost.devices[a], cost.devices[b], cost.sharding)]
    return dict(twins) | {b: a for a, b in twins}


def twins_among(cost: CostModel, rows: Sequence[Row], mirrors: Mirrors) -> set[str]:
    return {a for a, b in counterparts(cost, rows).items() if (mirrors.get(a), mirrors.get(b)) == (b, a)}


def twins_of(cost: CostModel, plan: Plan) -> set[str]:
    return twins_among(cost, rows_of(cost, plan.replicas), mirrors_of(plan)) if len(plan.replicas) == 2 else set()


def mirror_price(cost: CostModel, rows: Sequence[Row], mirrors: Mirrors) -> MirrorPrice:
    if not mirrors or cost.shape is None:
        return MirrorPrice(0.0, 0.0, {}, 0.0)
    owned, moments, twins = owned_elements(cost, rows), optimizer_moments(cost.job), twins_among(cost, rows, mirrors)
    places, most_sent = _places(cost, rows), 0.0
    kept, updating, early, late = (defaultdict[str, float](float) for _ in range(4))
    for owner, holder in mirrors.items():
        elements, here, there = owned[owner], places[owner], places[holder]
        updating[holder] += elements * update_seconds_per_element(cost, holder)
        if owner in twins:  # Their all-reduce sends gradients in place of weights.
            kept[holder] += twin_bytes(elements, moments, keeps_master=there.stage.precision != "fp32")
            size_bytes = sent_bytes(elements) - elements * ELEMENT_BYTES[here.stage.precision]
        else:
            kept[holder] += kept_bytes(elements, moments)
            size_bytes = sent_bytes(elements)
        ends = cost.devices[owner], cost.devices[holder]
        sending = early if sends_during_backward(*ends, cost.sharding) else late
        sending[holder] += cost.hop((owner,), (holder,)).seconds(size_bytes) if size_bytes else 0.0
        most_sent = max(most_sent, size_bytes)
    exposed = max(late[holder] + places[holder].exposed(early[holder]) for holder in kept)
    return MirrorPrice(exposed, _delay_seconds(cost, rows, updating), dict(kept), most_sent)


class _Place(NamedTuple):
    """A device's stage, whose gradients' sum leaves ``spare_seconds`` of the backward pass."""

    stage: Stage
    spare_seconds: float

    def exposed(self, seconds: float) -> float:
        return max(MIN_EXPOSED_TRAFFIC * seconds, seconds - self.spare_seconds)


def _places(cost: CostModel, rows: Sequence[Row]) -> dict[str, _Place]:
    traffic, places = gradient_traffic(cost, rows)[0], dict[str, _Place]()
    across_nodes = len({node for row in rows for spread in row.spreads for node in spread.per_node}) > 1
    for index, row in enumerate(rows):
        replica, ahead = row.replica, 0.0
        for position, time in enumerate(cost.stage_times(replica, replica.samples)):
            spread, ahead = row.spreads[position], ahead + time.backward / replica.interleave
            hides = hides_transfers(spread.first, across_nodes=across_nodes)
            spare_seconds = max(0.0, ahead - traffic[index, position][0]) if hides else 0.0
            place = _Place(replica.stages[position], spare_seconds)
            places.update((device, place) for group in spread.groups for device in group)
    return places


def _delay_seconds(cost: CostModel, rows: Sequence[Row], updating: Mapping[str, float]) -> float:
    """A mirror's update delays its own replica's passes. Where samples can move, the others make up for that."""
    delays = [
        max(updating.get(device, 0.0) for spread in row.spreads for group in spread.groups for device in group)
        for row in rows
    ]
    if cost.sharding == "full":
        return max(delays)
    if cost.job.layout is None:
        return sum(row.samples * delay for row, delay in zip(rows, delays, strict=True)) / cost.job.global_batch_size
    passes = [cost.pass_seconds(row.replica, row.replica.samples) for row in rows]
    return max(map(sum, zip(passes, delays, strict=True))) - max(passes)


def mirrors_of(plan: Plan) -> Mirrors:
    return {plan.devices[rank].id: plan.devices[holder].id for rank, holder in enumerate(plan.mirrors)}


def estimate_mirrored(cost: CostModel, rows: Sequence[Row], mirrors: Mirrors) -> StepEstimate:
    estimate, seconds = estimate_step(cost, rows), mirror_price(cost, rows, mirrors).seconds
    return replace(estimate, breakdown=replace(estimate.breakdown, mirror_seconds=seconds))


def estimate_plan(cost: CostModel, plan: Plan) -> StepEstimate:
    cost = cost.with_sharding(plan.sharding)
    return estimate_mirrored(cost, few_rows(cost, plan.replicas), mirrors_of(plan))


def held_state_bytes(cost: CostModel, plan: Plan) -> dict[str, float]:
    """By device, the master weights and moments that it owns or mirrors."""
    owned = owned_elements(cost, few_rows(cost, plan.replicas)) if cost.shape else dict.fromkeys(plan.ranks, 0.0)
    held = dict(owned)
    for owner, holder in mirrors_of(plan).items():
        held[holder] += owned[owner]
    return {device: state_bytes(elements, optimizer_moments(cost.job)) for device, elements in held.items()}


def handover_seconds(cost: CostModel, plan: Plan) -> float:
    """The time in which the busiest device of ``plan`` receives its state and its mirrors, if none of it is there."""
    names, size_bytes = list(plan.ranks), max(held_state_bytes(cost, plan).values())
    pairs = [*itertools.pairwise(names), *mirrors_of(plan).items()]
    return max((cost.hop((a,), (b,)).seconds(size_bytes) for a, b in pairs), default=0.0)
