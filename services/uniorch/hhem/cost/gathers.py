"""The passes under full sharding (ZeRO-3): each micro-batch gathers the weights twice and sums its gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from uniorch.core.data_plane.transfers import Pace, hides_transfers, lockstep_seconds, pace_of, wire_precision
from uniorch.core.plan import StepBreakdown
from uniorch.core.quantized_base import bytes_per_weight
from uniorch.hhem.cost.memory import ELEMENT_BYTES, base_bits, trained_parameters
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.network import BRIDGE_BYTES_PER_SECOND, STAGING_BYTES_PER_SECOND, Transfer
from uniorch.hhem.cost.rows import Row
from uniorch.hhem.cost.schedule import StageTime, breakdown_of

# A transfer's kernels take cores and memory rate from the computation that hides it: this part of their time.
INTERFERENCE = 0.15


class StageTraffic(NamedTuple):
    """Seconds in each micro-batch's forward and backward pass, and ``once`` in a step."""

    forward: float
    backward: float
    once: float


def sharded_passes(
    cost: CostModel, rows: Sequence[Row], fractions: Sequence[float], *, across_nodes: bool
) -> StepBreakdown:
    """Of the slowest replicas. ``gradient_seconds`` is all the traffic that does not hide."""
    by_pace: dict[Pace, list[Row]] = defaultdict(list)
    for row in rows:
        by_pace[pace_of(row.replica)].append(row)
    passes = []
    for together in by_pace.values():
        replica, own = together[0].replica, min(fractions)
        rounds = max(1, *(row.replica.microbatch_count(row.replica.samples) for row in together))
        by_stage = _mean_rounds(cost, together, rounds)
        computing, busiest = _in_lockstep(together, by_stage, rounds)
        sending, once = [], 0.0
        for position, time in enumerate(computing):
            traffic = _stage_traffic(cost, rows, together[0], position, own, len(by_pace), across_nodes=across_nodes)
            hides = all(hides_transfers(row.spreads[position].first, across_nodes=across_nodes) for row in together)
            if hides:
                forward, backward = map(_overlapped, time[:2], traffic[:2])
            else:
                forward, backward = _moving_own_bytes(together, position, by_stage[position], traffic, rounds)
            sending.append(time._replace(forward=forward, backward=backward))
            once = max(once, traffic.once)
        alone, met, sent = (breakdown_of(times, rounds, replica.interleave) for times in (busiest, computing, sending))
        waiting, exposed = met.total_seconds - alone.total_seconds, sent.total_seconds - met.total_seconds
        passes.append(replace(alone, straggler_seconds=max(0.0, waiting), gradient_seconds=max(0.0, exposed) + once))
    return max(passes, key=lambda each: each.total_seconds)


def _mean_rounds(cost: CostModel, rows: Sequence[Row], rounds: int) -> list[Sequence[StageTime]]:
    """For each stage, a mean round of each row alone."""
    samples = [row.replica.samples for row in rows]
    each_row = []
    for row, count in zip(rows, samples, strict=True):
        filled = min(1.0, count / rounds)  # With fewer samples than rounds, the other rounds are empty.
        times = cost.microbatch_times(row.replica, max(1.0, count / rounds))
        each_row.append(
            [StageTime(t.forward * filled, t.backward * filled, t.tensor * filled, t.transfer) for t in times]
        )
    return list(zip(*each_row, strict=True))


def _in_lockstep(
    rows: Sequence[Row], by_stage: Sequence[Sequence[StageTime]], rounds: int
) -> tuple[list[StageTime], list[StageTime]]:
    """A mean round of each stage: with the wait for its slowest copy, and of its busiest copy alone."""
    samples, together, alone = [row.replica.samples for row in rows], [], []
    for copies in by_stage:
        busiest = max(copies, key=lambda time: time.forward + time.backward)
        busiest = busiest._replace(transfer=max(time.transfer for time in copies))
        forward = lockstep_seconds(samples, [time.forward for time in copies], rounds)
        backward = lockstep_seconds(samples, [time.backward for time in copies], rounds)
        together.append(busiest._replace(forward=forward, backward=backward))
        alone.append(busiest)
    return together, alone


def _overlapped(computing: float, sending: float) -> float:
    return max(computing, sending) + INTERFERENCE * min(computing, sending)


def _moving_own_bytes(
    rows: Sequence[Row], position: int, copies: Sequence[StageTime], traffic: StageTraffic, rounds: int
) -> tuple[float, float]:
    """A mean round where cores move the bytes. ``traffic`` is the slowest one's, and a faster one spends less."""
    devices = [row.spreads[position].first for row in rows]
    rates = [each.profile.memory_bytes_per_second if each.profile else 1.0 for each in devices]
    samples, parts = [row.replica.samples for row in rows], [min(rates) / rate for rate in rates]
    forward, backward = (
        lockstep_seconds(samples, [time[way] for time in copies], rounds, [part * traffic[way] for part in parts])
        for way in (0, 1)
    )
    return forward, backward


def _stage_traffic(
    cost: CostModel,
    rows: Sequence[Row],
    row: Row,
    position: int,
    least_fraction: float,
    paces: int,
    *,
    across_nodes: bool,
) -> StageTraffic:
    shape, stages, holders = cost.shape, row.replica.stages, sum(each.copies for each in rows)
    if shape is None or holders == 1:
        return StageTraffic(0.0, 0.0, 0.0)
    layers, first, last = stages[position].layers, position == 0, position == len(stages) - 1
    middle = sum(stage.layers for stage in stages[:position]) + layers // 2
    places = [
        (each, position if pace_of(each.replica) == pace_of(row.replica) else _holder(each, middle)) for each in rows
    ]
    link = cost.network.gradient_sum(tuple(each.spreads[at] for each, at in places))
    # The rank that owns least receives most.
    seconds_per_byte = link.seconds_per_byte * (1 - least_fraction) / (1 - 1 / holders)
    if paces > 1:  # Every holder serves every cut, through the host's memory.
        host_rate = BRIDGE_BYTES_PER_SECOND if across_nodes else STAGING_BYTES_PER_SECOND
        on_cpus = row.spreads[position].first.chip == "cpu"
        seconds_per_byte = paces * max(
            seconds_per_byte, 0 if on_cpus else 1 / host_rate / len(stages[position].devices)
        )
    link = Transfer(seconds_per_byte, link.latency_seconds * (layers + first + last))

    element = ELEMENT_BYTES[wire_precision(each.replica.stages[at].precision for each, at in places)]
    bits = base_bits(cost.job, shape)
    packed = sum(count * each.parameters for each, count in shape.projections if each.quantizable) if bits else 0
    layer_bytes = (shape.layer_parameters - packed) * element + packed * (bytes_per_weight(bits) if bits else 0)
    gradient_bytes = 4 * trained_parameters(cost.job, shape, layers, first=first, last=last)
    table_bytes, once = (first + last) * shape.embedding_parameters * element, 0.0
    if shape.tied and first != last:  # In a pipeline a tied table stays whole, and is sent once a step.
        table_gradient_bytes = 0 if cost.job.lora else 4 * shape.embedding_parameters
        once = seconds_per_byte * (table_gradient_bytes + table_bytes) if table_gradient_bytes else 0.0
        table_bytes, gradient_bytes = 0, gradient_bytes - table_gradient_bytes
    # Going backward needs no table, and the last layer is still there.
    backward = link.seconds((layers - last) * layer_bytes) + link.seconds(gradient_bytes)
    return StageTraffic(link.seconds(layers * layer_bytes + table_bytes), backward, once)


def _holder(row: Row, layer: int) -> int:
    return next(position for position, layers in row.replica.chunks() if layer in layers)
