"""How far a predicted step time may be off, and what would narrow that. docs/cost-model.md has the ranges' basis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uniorch.core.cluster import Device, Node, Source
from uniorch.core.data_plane.transfers import island_of
from uniorch.core.plan import Doubt, Plan, Uncertainty
from uniorch.hhem.cost.memory import base_bits
from uniorch.hhem.cost.mirrors import estimate_plan
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.network import ASSUMED_NETWORK_GBPS

# The chips whose datasheets have been held against measured runs.
CHECKED_CHIPS = frozenset({"a100-40gb", "a100-80gb", "h100", "ascend-910b2"})
# By what factor a step may be longer or shorter than predicted from each source: in about nine of ten runs.
SOURCE_FACTORS: dict[Source, float] = {"assumed": 2, "datasheet": 1.2, "measured": 1.3, "learnt": 1.2, "profiled": 1.2}
# No run is behind these.
UNCHECKED_CHIP_FACTOR, UNCHECKED_LAYER_FACTOR, RECURRENT_LAYER_FACTOR, UNCHECKED_LINK_FACTOR = 1.5, 1.4, 3.0, 2.0
# An undeclared network is taken to lie between these multiples of the assumed one, and to have at least 1 Gbit/s.
SLOW_NETWORK, FAST_NETWORK, SLOWEST_GBPS = 0.1, 4.0, 1.0
# A doubt that moves the range by less is not worth a line.
LEAST_FACTOR = 1.02

_RUN = "run the job for ten steps"
_PROFILE = "run 'uniorch profile JOB --to times.json' on these chips and set layer_times"


class _Effect(NamedTuple):
    """The step may be ``shorter`` or ``longer`` by these factors."""

    shorter: float
    longer: float
    doubt: Doubt


def uncertainty_of(cost: CostModel, plan: Plan) -> Uncertainty | None:
    """Errors of chance add in squares. What was computed for another case, such as a slower network, comes on top."""
    if cost.shape is None:
        return None
    sources = {name: stage.source for replica in plan.replicas for stage in replica.stages for name in stage.devices}
    estimated = [device for device in plan.devices if sources[device.id] != "profiled"]
    kinds = {(device.chip, sources[device.id]) for device in plan.devices}
    chips = [_of_chip(*kind) for kind in sorted(kinds)]
    others = [*_of_links(plan), *(_of_model(cost) if estimated else ())]
    chance = [max(chips, key=lambda each: each.longer), *others]  # Any one chip may set the pace.
    computed = [*_of_network(cost, plan), *_of_kernels(cost, plan, estimated)]
    shorter = _in_squares([each.shorter for each in chance]) * math.prod(each.shorter for each in computed)
    longer = _in_squares([each.longer for each in chance]) * math.prod(each.longer for each in computed)
    largest_first = sorted([*chips, *others, *computed], key=lambda each: -each.shorter * each.longer)
    doubts = tuple(each.doubt for each in largest_first if max(each.shorter, each.longer) >= LEAST_FACTOR)
    if any(len(stage.devices) > 1 for replica in plan.replicas for stage in replica.stages):
        # The command profiles no tensor-parallel stage.
        doubts = tuple(replace(doubt, remedy=_RUN) if doubt.remedy == _PROFILE else doubt for doubt in doubts)
    return Uncertainty(plan.step_seconds / shorter, plan.step_seconds * longer, doubts)


def _in_squares(factors: Sequence[float]) -> float:
    return math.exp(math.hypot(*map(math.log, factors)))


def _of_chip(chip: str, source: Source) -> _Effect:
    factor, remedy = SOURCE_FACTORS[source], _PROFILE
    if source == "assumed" or (source, chip) == ("datasheet", "cpu"):
        factor, cause = SOURCE_FACTORS["assumed"], f"the speed of {chip} is assumed"
    elif source == "datasheet" and chip not in CHECKED_CHIPS:
        factor, cause = UNCHECKED_CHIP_FACTOR, f"no run has checked the datasheet of {chip}"
    elif source == "datasheet":
        cause = f"the speed of {chip} comes from its datasheet"
    elif source == "profiled":
        cause, remedy = "the layers were timed alone, not in a whole step", _RUN
    else:
        cause = f"{chip} was timed on " + ("earlier jobs" if source == "learnt" else "single products, not this model")
        remedy = _RUN
    return _Effect(factor, factor, Doubt(cause, remedy))


def _of_model(cost: CostModel) -> Iterator[_Effect]:
    shape, factor = cost.shape, UNCHECKED_LAYER_FACTOR
    assert shape is not None
    if shape.estimate:
        remedy = "plan where torch and transformers are installed and know the model"
        yield _Effect(factor, factor, Doubt("the model's sizes are estimated from its config", remedy))
    if any(projection.experts > 1 for projection, _ in shape.projections):
        yield _Effect(1, factor, Doubt("no run has checked experts, which are taken to be chosen evenly", _PROFILE))
    if shape.attention_share < 1:
        cause = "of layers without attention, such as recurrent ones, only the matrices are priced"
        yield _Effect(1, RECURRENT_LAYER_FACTOR, Doubt(cause, _PROFILE))
    if base_bits(cost.job, shape):
        yield _Effect(1, factor, Doubt("no run has checked the time to dequantize the base", _PROFILE))


def _of_links(plan: Plan) -> Iterator[_Effect]:
    if len(set(map(island_of, plan.devices))) > 1 and plan.network_source != "measured":
        cause = "the rate between islands is assumed"
    elif any(device.through_host for device in plan.devices):
        cause = "these cards send through the host's memory, at a rate that depends on the mainboard"
    else:
        return
    parts = plan.breakdown
    seconds = parts.tensor_parallel_seconds + parts.transfer_seconds + parts.gradient_seconds + parts.mirror_seconds
    traffic = seconds / plan.step_seconds
    shorter, longer = 1 / (1 - traffic * (1 - 1 / UNCHECKED_LINK_FACTOR)), 1 + traffic * (UNCHECKED_LINK_FACTOR - 1)
    yield _Effect(shorter, longer, Doubt(cause, _RUN))


def _of_network(cost: CostModel, plan: Plan) -> Iterator[_Effect]:
    if plan.network_source != "assumed":
        return

    def seconds(multiple: float) -> float:
        nodes = [replace(n, network_gbps=n.network_gbps or max(SLOWEST_GBPS, multiple * _gbps(n))) for n in cost.nodes]
        other = CostModel(cost.job, cost.shape, nodes, cost.links, cost.factors, cost.timings)
        return estimate_plan(other, plan).seconds

    used = {device.node for device in plan.devices}
    gbps = min(_gbps(node) for node in cost.nodes if node.name in used and not node.network_gbps)
    doubt = Doubt(f"the network is assumed to have {gbps:,g} Gbit/s", "declare each node's network_gbps")
    shorter, longer = plan.step_seconds / seconds(FAST_NETWORK), seconds(SLOW_NETWORK) / plan.step_seconds
    yield _Effect(max(1.0, shorter), max(1.0, longer), doubt)


def _of_kernels(cost: CostModel, plan: Plan, estimated: Sequence[Device]) -> Iterator[_Effect]:
    if cost.job.compile or not (cost.shape and cost.shape.gated_mlp and any(map(cost.fuses, estimated))):
        return
    unfused = CostModel(cost.job, cost.shape, cost.nodes, cost.links, cost.factors, cost.timings)
    unfused.datasheets_fuse = False
    longer = max(1.0, estimate_plan(unfused, plan).seconds / plan.step_seconds)
    cause = f"datasheets stand for fused norms and gates, and transformers' own would add about {longer - 1:.0%}"
    yield _Effect(1, longer, Doubt(cause, "set 'compile: true'"))


def _gbps(node: Node) -> float:
    return node.usual_network_gbps or ASSUMED_NETWORK_GBPS
