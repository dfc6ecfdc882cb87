"""Fits one replica to its devices: the size of its micro-batches, its cuts, and where it recomputes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from uniorch.core.plan import Replica, Stage
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.schedule import waiting_for_transfers
from uniorch.hhem.planning.boundaries import even_layers, misplaced_cut, nearest_cuts

# A CPU is fastest while a micro-batch's activations stay in its cache, and no accelerator gains beyond these tokens.
CPU_MICROBATCH_ELEMENTS = 1 << 17
CPU_MIN_MICROBATCH_TOKENS = 512
ACCELERATOR_MICROBATCH_TOKENS = 16_384
INTERLEAVES = (1, 2)
# Under full sharding every micro-batch gathers all weights, which a CPU does with its own core. So it takes larger
# ones, by a factor within these bounds.
CPU_SHARDED_MICROBATCH_FACTORS = 1.5, 4.0


@dataclass(frozen=True)
class Room:
    """The bytes that each stage's devices may use, and the part of the optimizer state that they keep.

    ``mixed`` is for a plan in several precisions. With ``few_rounds``, larger micro-batches are worth recomputation.
    """

    budgets: Sequence[float]
    optimizer_fraction: float
    mixed: bool = False
    few_rounds: bool = False


def microbatch_sizes(cost: CostModel, replica: Replica) -> list[int]:
    """The sizes that the planner considers, largest first."""
    job, shape = cost.job, cost.shape
    if fixed := replica.microbatch_size or job.microbatch_size:
        return [fixed]
    if shape is None:
        return [job.global_batch_size]
    tokens = ACCELERATOR_MICROBATCH_TOKENS
    if any(cost.devices[stage.devices[0]].chip == "cpu" for stage in replica.stages):
        tokens = max(CPU_MIN_MICROBATCH_TOKENS, CPU_MICROBATCH_ELEMENTS // shape.hidden)
        if cost.sharding == "full":
            tokens = round(tokens * _sharded_factor(cost, replica))
    most = max(1, min(round(tokens / cost.lengths.mean_tokens), job.global_batch_size))
    return sorted({most, *range(1, min(most, 4)), *(1 << power for power in range(most.bit_length()))}, reverse=True)


def fit_replica(cost: CostModel, open_replica: Replica, room: Room) -> Replica | None:
    """The fastest way that fits. Layers, micro-batch size and interleave are ours to choose where they are 0."""
    depth, samples = len(open_replica.stages), open_replica.samples
    may_interleave = depth > 1 and cost.shape is not None and cost.shape.splits.interleaves
    interleaves = [open_replica.interleave] if open_replica.interleave else INTERLEAVES[: None if may_interleave else 1]
    best, best_seconds = None, math.inf
    for interleave in interleaves:
        previous = math.inf
        sizes = microbatch_sizes(cost, open_replica)
        for size in sizes if depth == 1 else reversed(sizes):
            replica = _cut(cost, replace(open_replica, microbatch_size=size, interleave=interleave), room)
            if replica and room.few_rounds and depth == 1:
                return replica
            if replica is None and depth > 1:
                break
            seconds = cost.pass_seconds(replica, max(1, samples)) if replica else math.inf
            if seconds < best_seconds:
                best, best_seconds = replica, seconds
            # One stage is best at the largest size that fits. A pipeline gains from size until its bubble outweighs.
            if replica and (seconds > 1.1 * previous if depth > 1 else not replica.stages[0].recompute):
                break
            previous = seconds
    return best


def leanest(cost: CostModel, open_replica: Replica) -> Replica:
    """The way that needs the least memory, whether or not it fits."""
    stages = open_replica.stages
    counts = [stage.layers for stage in stages] if stages[0].layers else even_layers(cost.shape, len(stages))
    recompute = cost.job.recompute != "none"
    return replace(
        open_replica,
        stages=tuple(replace(stage, layers=n, recompute=recompute) for stage, n in zip(stages, counts, strict=True)),
        microbatch_size=microbatch_sizes(cost, open_replica)[-1],
        interleave=open_replica.interleave or 1,
    )


def with_open_microbatch(cost: CostModel, replica: Replica) -> Replica:
    return replica if cost.fixes_microbatch(replica) else replace(replica, microbatch_size=0)


def _cut(cost: CostModel, replica: Replica, room: Room) -> Replica | None:
    shape = cost.shape
    if shape and len(replica.stages) > 1 and not (shape.is_uniform and shape.most_stages == shape.layers):
        return _cut_unlike_layers(cost, replica, room)
    limits = _layer_limits(cost, replica, room)
    counts = [stage.layers for stage in replica.stages]
    if not counts[0]:
        if replica.interleave * len(counts) > cost.layers or sum(most for _, most in limits) < cost.layers:
            return None
        counts = _deal_layers(cost, replica, limits)
    if any(not replica.interleave <= count <= most for count, (_, most) in zip(counts, limits, strict=True)):
        return None
    stages = (
        Stage(count, stage.devices, 0, stage.precision, count > plain, stage.optimizer_share)
        for stage, count, (plain, _) in zip(replica.stages, counts, limits, strict=True)
    )
    return replace(replica, stages=tuple(stages))


def _cut_unlike_layers(cost: CostModel, replica: Replica, room: Room) -> Replica | None:
    """For layers that differ in weight, or cannot be cut everywhere. They are dealt as mean ones, and then moved."""
    shape, depth, policy = cost.shape, len(replica.stages), cost.job.recompute
    assert shape is not None
    terms = list(cost.memory_terms(replica, room.optimizer_fraction, room.mixed))

    def fits(position: int, spans: Sequence[range], recompute: bool = policy != "none") -> bool:
        fixed, state, activations = terms[position][recompute]
        layers = sum(state * shape.weight_in_layers(span) + activations * len(span) for span in spans)
        return fixed + layers <= room.budgets[position]

    counts: Sequence[int] | None = [stage.layers for stage in replica.stages]
    if not replica.stages[0].layers:
        if replica.interleave * depth > shape.most_stages:
            return None
        limits = _layer_limits(cost, replica, room)
        if sum(most for _, most in limits) < cost.layers:  # Light layers may still fit where mean ones do not.
            limits = [(plain, most + 1) for plain, most in limits]
        if sum(most for _, most in limits) < cost.layers:
            return None
        counts = _deal_layers(cost, replica, limits)
        if replica.interleave == 1:
            counts = nearest_cuts(shape, counts, lambda position, span: fits(position, [span]))
    if counts is None or min(counts) < replica.interleave:
        return None
    stages = [replace(stage, layers=count) for stage, count in zip(replica.stages, counts, strict=True)]
    dealt = replace(replica, stages=tuple(stages))
    if misplaced_cut(shape, dealt):
        return None
    chunks = dealt.chunks()
    for position, stage in enumerate(stages):
        spans = [span for at, span in chunks if at == position]
        recompute = policy == "full" or (policy == "auto" and not fits(position, spans, False))
        if not fits(position, spans, recompute):
            return None
        stages[position] = Stage(stage.layers, stage.devices, 0, stage.precision, recompute, stage.optimizer_share)
    return replace(replica, stages=tuple(stages))


def _layer_limits(cost: CostModel, replica: Replica, room: Room) -> list[tuple[int, int]]:
    """The most mean layers that each stage can hold without recomputation, and at all."""
    policy, limits = cost.job.recompute, []
    if cost.shape is None:
        return [(0 if policy == "full" else 1, 1)] * len(replica.stages)
    terms = cost.memory_terms(replica, room.optimizer_fraction, room.mixed)
    for (without, recomputing), budget in zip(terms, room.budgets, strict=True):
        plain = 0 if policy == "full" else without.most_layers(budget)
        limits.append((plain, plain if policy == "none" else max(plain, recomputing.most_layers(budget))))
    return limits


def _deal_layers(cost: CostModel, replica: Replica, limits: Sequence[tuple[int, int]]) -> list[int]:
    """Each layer goes to the stage that is then the quickest, which makes the slowest stage as quick as can be."""
    depth, samples = len(replica.stages), max(1, replica.samples)
    if depth == 1:
        return [cost.layers]
    size = max(1, round(samples / replica.microbatch_count(samples)))
    parts = [cost.part_times(stage.devices, stage.precision, size) for stage in replica.stages]
    bare = cost.stage_times(replica, samples)  # Without layers, a stage has only its end of the model and transfers.
    fixed = [t.forward + t.backward + waiting_for_transfers(bare, i, replica.interleave) for i, t in enumerate(bare)]

    def with_one_more(position: int) -> tuple[float, int]:
        layers, (forward, backward), (plain, most) = counts[position] + 1, parts[position].layer, limits[position]
        seconds = fixed[position] + layers * (forward * (1 + (layers > plain)) + backward)
        return (seconds if layers <= most else math.inf), -position  # Of equals, a later stage holds fewer activations.

    counts = [replica.interleave] * depth
    quickest = [with_one_more(position) for position in range(depth)]
    heapq.heapify(quickest)
    for _ in range(cost.layers - sum(counts)):
        position = -quickest[0][1]
        counts[position] += 1
        heapq.heapreplace(quickest, with_one_more(position))
    return counts


def _sharded_factor(cost: CostModel, replica: Replica) -> float:
    """The slowest device runs as many micro-batches as this replica, and its own should be worth their gathers too."""
    least, most = CPU_SHARDED_MICROBATCH_FACTORS
    if (own := cost.devices[replica.stages[0].devices[0]].profile) is None:
        return least
    slowest = min(device.profile.flops_per_second for device in cost.devices.values() if device.profile)
    return min(most, max(least, own.flops_per_second / slowest))
