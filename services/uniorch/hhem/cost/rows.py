"""Groups a plan's replicas that are alike, so that a large plan is priced as quickly as a small one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from uniorch.core.plan import Replica
from uniorch.hhem.cost.batch_split import split_evenly
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.network import Spread

# Beyond this many rows, replicas whose speeds and shares are within this ratio may be priced as one.
MAX_EXACT_ROWS, NEAR_RATIO = 24, 1.03


@dataclass(frozen=True)
class Row:
    """Replicas that are alike, so that one stands for all. It takes as many of their ``samples`` as any does."""

    replica: Replica
    spreads: tuple[Spread, ...]
    samples: int

    @classmethod
    def of(cls, cost: CostModel, alike: Sequence[Replica]) -> Row:
        places = zip(*((stage.devices for stage in replica.stages) for replica in alike), strict=True)
        busiest = max(alike, key=lambda replica: replica.samples)
        return cls(busiest, tuple(map(cost.spread, places)), sum(replica.samples for replica in alike))

    @property
    def copies(self) -> int:
        return len(self.spreads[0].groups)

    def with_samples(self, samples: int) -> Row:
        return Row(replace(self.replica, samples=-(-samples // self.copies)), self.spreads, samples)

    def with_share(self, share: float) -> Row:
        stages = tuple(replace(stage, optimizer_share=share) for stage in self.replica.stages)
        return replace(self, replica=replace(self.replica, stages=stages))

    def replicas(self) -> Iterator[Replica]:
        for copy, samples in enumerate(split_evenly(self.samples, self.copies)):
            pairs = zip(self.replica.stages, self.spreads, strict=True)
            stages = tuple(replace(stage, devices=spread.groups[copy]) for stage, spread in pairs)
            yield replace(self.replica, samples=samples, stages=stages)


def rows_of(cost: CostModel, replicas: Sequence[Replica]) -> list[Row]:
    alike: dict[object, list[Replica]] = defaultdict(list)
    for replica in replicas:
        stages = replica.stages
        hops = (cost.hop(a.devices, b.devices) for a, b in zip(stages, stages[1:] + stages[:1], strict=True))
        key = tuple(
            (
                (cost.group_kind(s.devices), cost.devices[s.devices[0]].memory_bytes),
                (s.layers, s.precision, s.recompute, s.optimizer_share),
                (hop.seconds_per_byte, hop.latency_seconds),
            )
            for s, hop in zip(stages, hops, strict=True)
        )
        sizes = replica.samples, replica.microbatch_size, cost.microbatch_tokens(replica), replica.interleave
        alike[key, sizes].append(replica)
    return [Row.of(cost, group) for group in alike.values()]


def few_rows(cost: CostModel, replicas: Sequence[Replica]) -> list[Row]:
    """Measured speeds make every replica unlike the others. Where that gives too many rows, near ones are merged."""
    if len(rows := rows_of(cost, replicas)) <= MAX_EXACT_ROWS:
        return rows
    near: dict[object, list[Replica]] = defaultdict(list)
    for replica in replicas:
        stages = [(stage, cost.devices[stage.devices[0]]) for stage in replica.stages]
        form = tuple((d.chip, d.memory_bytes, len(s.devices), s.layers, s.precision, s.recompute) for s, d in stages)
        slowest = max(
            max(1, stage.layers) * cost.factors.of_device(name) / profile.flops_per_second
            for stage in replica.stages
            for name in stage.devices
            if (profile := cost.devices[name].profile)
        )
        levels = (round(math.log(each, NEAR_RATIO)) for each in (slowest, replica.stages[0].optimizer_share))
        near[form, replica.interleave, replica.microbatch_size, tuple(levels)].append(replica)
    return [Row.of(cost, group) for group in near.values()]


def optimizer_fractions(rows: Sequence[Row]) -> list[float]:
    """The part of its weights' optimizer state that one replica of each row keeps."""
    total = sum(row.copies * row.replica.stages[0].optimizer_share for row in rows)
    return [row.replica.stages[0].optimizer_share / total for row in rows]
