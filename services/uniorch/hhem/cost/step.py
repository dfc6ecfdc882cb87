"""A whole step: the replicas' passes, then summing gradients, updating and spreading the new weights."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from uniorch.core.data_plane.kernels import has_fused_optimizer
from uniorch.core.data_plane.transfers import cut_buckets, hides_transfers, wire_precision
from uniorch.core.plan import Replica, StepBreakdown
from uniorch.hhem.cost.gathers import sharded_passes
from uniorch.hhem.cost.memory import ELEMENT_BYTES, optimizer_moments, trained_parameters
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row as Row
from uniorch.hhem.cost.rows import optimizer_fractions as optimizer_fractions
from uniorch.hhem.cost.rows import rows_of as rows_of
from uniorch.hhem.cost.schedule import breakdown_of

# A replica's time varies by this much from step to step, and the latest of n is about sqrt(2 ln n) of that late.
JITTER = 0.02
# The gradients that the backward pass completes last cannot hide behind it, nor the weights that are needed first.
MIN_EXPOSED_TRAFFIC = 0.15
# How often the norm and the update pass over an owned parameter's four bytes, and how much each moment adds to that.
FUSED_UPDATE_PASSES, FOREACH_UPDATE_PASSES = (5, 2), (8, 7)
# Agreeing on the loss, and the Python of the training loop, take about as long as this many small operators.
STEP_KERNELS = 150
# With this many ragged rows for each replica, dealing them by cost leaves this part of what rounding would lose.
MIN_SAMPLES_TO_LEVEL, ROUNDING_LEFT = 4, 0.15


@dataclass(frozen=True)
class StepEstimate:
    """``link`` names the pair of nodes that limits the gradients, if their bytes and not their latency do."""

    breakdown: StepBreakdown
    link: str = ""

    @property
    def seconds(self) -> float:
        return self.breakdown.total_seconds


def estimate_step(cost: CostModel, rows: Sequence[Row], fractions: Sequence[float] | None = None) -> StepEstimate:
    fractions = fractions or optimizer_fractions(rows)
    nodes = (node for row in rows for spread in row.spreads for node in spread.per_node)
    across_nodes = any(node != rows[0].spreads[0].first.node for node in nodes)
    if cost.sharding == "full":
        passes, link = sharded_passes(cost, rows, fractions, across_nodes=across_nodes), ""
    else:
        passes, link = _replicated_passes(cost, rows, across_nodes=across_nodes)
    working = passes.total_seconds - passes.gradient_seconds
    late = working * JITTER * math.sqrt(2 * math.log(sum(row.copies for row in rows)))
    updating = max(
        _update_seconds(cost, row.replica, position, fraction)
        for row, fraction in zip(rows, fractions, strict=True)
        for position in range(len(row.spreads))
    )
    return StepEstimate(
        replace(passes, straggler_seconds=passes.straggler_seconds + late, update_seconds=updating), link
    )


def _replicated_passes(cost: CostModel, rows: Sequence[Row], *, across_nodes: bool) -> tuple[StepBreakdown, str]:
    """The slowest replica's passes, with what does not hide of summing gradients and spreading weights once a step."""
    traffic, link = gradient_traffic(cost, rows)
    reduced = spreading = 0.0
    passes = []
    by_layer = bool(cost.shape and cost.shape.by_layer)  # Any other model waits for all its weights at once.
    for index, row in enumerate(rows):
        replica, times = row.replica, cost.stage_times(row.replica, row.replica.samples)
        passes.append(breakdown_of(times, replica.microbatch_count(replica.samples), replica.interleave))
        ahead = behind = 0.0
        for position, (time, spread) in enumerate(zip(times, row.spreads, strict=True)):
            reduce, gather = traffic[index, position]
            # A later stage ends its backward passes that much sooner than the first, and begins that much later.
            ahead += time.backward / replica.interleave
            behind += time.forward / replica.interleave
            if hides_transfers(spread.first, across_nodes=across_nodes):
                reduce = max(reduce * MIN_EXPOSED_TRAFFIC, reduce - ahead)
                gather = max(gather * MIN_EXPOSED_TRAFFIC, gather - behind) if by_layer else gather
            reduced, spreading = max(reduced, reduce), max(spreading, gather)
    seconds = [each.total_seconds for each in passes]
    slowest = passes[seconds.index(max(seconds))]
    if levelled := _levelled_seconds(cost, rows, seconds):
        slowest = StepBreakdown(*(part * levelled / slowest.total_seconds for part in astuple(slowest)))
    return replace(slowest, gradient_seconds=reduced + spreading), link


def _levelled_seconds(cost: CostModel, rows: Sequence[Row], passes: Sequence[float]) -> float | None:
    """The passes' time where ragged rows make up for the rounding of a split to whole samples; None elsewhere."""
    batch, replicas = cost.job.global_batch_size, sum(row.copies for row in rows)
    if cost.job.layout or not cost.lengths.ragged or not 1 < replicas <= batch / MIN_SAMPLES_TO_LEVEL or 0 in passes:
        return None
    speeds = [row.replica.samples / seconds for row, seconds in zip(rows, passes, strict=True)]
    levelled = batch / sum(row.copies * speed for row, speed in zip(rows, speeds, strict=True))
    only_rounded = all(abs(row.replica.samples - levelled * speed) < 1 for row, speed in zip(rows, speeds, strict=True))
    return levelled + ROUNDING_LEFT * (max(passes) - levelled) if only_rounded else None


def _update_seconds(cost: CostModel, replica: Replica, position: int, fraction: float) -> float:
    stage, depth = replica.stages[position], len(replica.stages)
    parameters = _trained(cost, stage.layers, first=position == 0, last=position == depth - 1) / len(stage.devices)
    cleared = fraction if cost.sharding == "full" else 1  # The gradients that it holds.
    return max(
        parameters * (cleared * _pass_seconds(cost, device) + fraction * update_seconds_per_element(cost, device))
        + STEP_KERNELS * profile.kernel_seconds
        for device in {cost.kind_of[device]: device for device in stage.devices}.values()
        if (profile := cost.devices[device].profile)
    )


def update_seconds_per_element(cost: CostModel, device: str) -> float:
    passes, per_moment = FUSED_UPDATE_PASSES if has_fused_optimizer(cost.devices[device]) else FOREACH_UPDATE_PASSES
    return (passes + per_moment * optimizer_moments(cost.job)) * _pass_seconds(cost, device)


def _pass_seconds(cost: CostModel, device: str) -> float:
    """For one pass over an element's four bytes. A device that has turned slow is taken to be slow at this too."""
    profile = cost.devices[device].profile
    return 4 * cost.factors.of_device(device) / profile.memory_bytes_per_second if profile else 0.0


@dataclass(frozen=True)
class Segment:
    """Trained weights that the same stages hold, each of which is given as its row and position.

    ``buckets`` is how many calls each of their devices makes to sum them, and as many spread them as ``wire_bytes``.
    """

    parameters: int
    holders: tuple[tuple[int, int], ...]
    buckets: int
    wire_bytes: int


def gradient_traffic(cost: CostModel, rows: Sequence[Row]) -> tuple[dict[tuple[int, int], list[float]], str]:
    """For each row and stage, the seconds to sum its gradients and to spread its weights."""
    traffic: dict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
    link, most = "", 0.0
    for segment in segments(cost, rows):
        transfer = cost.network.gradient_sum(tuple(rows[row].spreads[position] for row, position in segment.holders))
        latency, per_byte = transfer.latency_seconds * segment.buckets, segment.parameters * transfer.seconds_per_byte
        for holder in segment.holders:
            traffic[holder][0] += latency + 4 * per_byte
            traffic[holder][1] += latency + segment.wire_bytes * per_byte
        if 4 * per_byte > max(most, latency):
            link, most = transfer.link, 4 * per_byte
    return traffic, link


def segments(cost: CostModel, rows: Sequence[Row]) -> Iterator[Segment]:
    layer, whole = _trained(cost, 1, first=False, last=False), _trained(cost, cost.layers, first=True, last=True)
    firsts = tuple((index, 0) for index in range(len(rows)))
    lasts = tuple((index, len(row.spreads) - 1) for index, row in enumerate(rows))
    backwards: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    tied = cost.shape and cost.shape.tied
    if not tied:
        backwards[lasts].append(_trained(cost, 0, first=False, last=True))
    owners = [[position for position, layers in row.replica.chunks() for _ in layers] for row in rows]
    for positions, run in itertools.groupby(zip(*owners, strict=True)):
        backwards[tuple(enumerate(positions))] += [layer] * len(list(run))
    if tied:
        backwards[tuple(dict.fromkeys(firsts + lasts))].append(_trained(cost, 0, first=True, last=True))
    else:
        backwards[firsts].append(_trained(cost, 0, first=True, last=False))
    for holders, sizes in backwards.items():
        stages = [rows[row].replica.stages[position] for row, position in holders]
        degree, copies = len(stages[0].devices), sum(rows[row].copies for row, _ in holders)
        buckets = len(cut_buckets([size // degree for size in sizes if size], whole, copies))
        yield Segment(sum(sizes), holders, buckets, ELEMENT_BYTES[wire_precision(each.precision for each in stages)])


def _trained(cost: CostModel, layers: int, *, first: bool, last: bool) -> int:
    return trained_parameters(cost.job, cost.shape, layers, first=first, last=last) if cost.shape else 0
