"""Turns a running job's slowdowns into factors: for its own next plan, and for other jobs."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from uniorch.core.plan import Plan, Replica
from uniorch.hhem.cost.factors import Factors, chip_key
from uniorch.hhem.cost.mirrors import mirror_price, mirrors_of
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import few_rows
from uniorch.hhem.cost.step import estimate_step

MAX_LINK_CORRECTION = 5.0


def with_slowdowns(planned: CostModel, slowdowns: Mapping[str, float], other: CostModel, now: float) -> CostModel:
    """``other``, with the ``slowdowns`` that some devices have shown against the ``planned`` model.

    A device that has not run yet is taken to depart from that model as those of its chip typically do.
    """
    by_chip = defaultdict(list)
    for name, slowdown in slowdowns.items():
        by_chip[planned.devices[name].chip].append(slowdown)
    typical = {chip: statistics.median_low(each) for chip, each in by_chip.items()}
    # A model of unknown size is priced with a nominal one, which is equally wrong on every chip.
    stranger = 1.0 if planned.shape else statistics.median_low(slowdowns.values())
    devices = {
        name: (slowdowns.get(name, typical.get(device.chip, stranger)) * planned.factors.of_device(name), now)
        for name, device in other.devices.items()
    }
    return other.with_factors(Factors(planned.factors.chips, planned.factors.devices | devices, other.factors.links))


def chip_factors(
    cost: CostModel,
    plan: Plan,
    slowdowns: Mapping[str, float],
    operator_shares: Mapping[int, Sequence[float]],
    now: float,
) -> Factors:
    """A chip's factors are those of its typical device; a device's own is how far it departs from them."""
    by_chip, ranks = defaultdict(list), plan.ranks
    own = {name: slowdown * cost.factors.of_device(name) for name, slowdown in slowdowns.items()}
    for replica in plan.replicas:
        for position, stage in enumerate(replica.stages):
            for name in stage.devices if cost.source(stage.devices, stage.precision) != "profiled" else ():
                entry = own[name], name, replica, position, ranks[stage.devices[0]]
                by_chip[chip_key(cost.devices[name], stage.precision)].append(entry)
    chips = {}
    for key, entries in by_chip.items():
        typical, name, replica, position, rank = sorted(entries, key=lambda each: each[:2])[(len(entries) - 1) // 2]
        matmul, attention, rest = _class_factors(cost, name, replica, position, operator_shares.get(rank))
        chips[key] = matmul * typical, attention * typical, rest * typical
        own |= {entry[1]: entry[0] / typical for entry in entries}
    return Factors(chips, {name: (factor, now) for name, factor in own.items()})


def link_factors(cost: CostModel, plan: Plan, traffic_seconds: float) -> dict[str, float]:
    """From the seconds that a step was seen to spend on gradients and weights, those for the mirrors included."""
    rows = few_rows(cost, plan.replicas)
    estimate = estimate_step(cost, rows)
    if not estimate.link or not traffic_seconds:
        return {}
    predicted = estimate.breakdown.gradient_seconds + mirror_price(cost, rows, mirrors_of(plan)).traffic_seconds
    factor = cost.factors.links.get(estimate.link, 1.0) * traffic_seconds / predicted
    return {estimate.link: min(MAX_LINK_CORRECTION, max(1 / MAX_LINK_CORRECTION, factor))}


def _class_factors(
    cost: CostModel, name: str, replica: Replica, position: int, shares: Sequence[float] | None
) -> list[float]:
    """The chip's present factors, tilted so that the classes take the shares of the time that were seen."""
    stage, device = replica.stages[position], cost.devices[name]
    present = list(cost.factors.of_chip(device, stage.precision))
    size = max(1, min(replica.samples, replica.microbatch_size))
    parts = cost.static_by_class(device, stage.precision, size, len(stage.devices))
    weights = (position == 0, stage.layers, position == len(replica.stages) - 1)
    static = [sum(n * (f[c] + b[c]) for n, (f, b) in zip(weights, parts, strict=True)) for c in range(len(present))]
    if not shares or min(shares) <= 0 or min(static) <= 0:
        return present
    total = math.fsum(seconds * factor for seconds, factor in zip(static, present, strict=True))
    return [share * total / seconds for share, seconds in zip(shares, static, strict=True)]
