"""A job's throughput on each kind of device and the devices it needs, by the cost model, in a policy's terms."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from uniorch.core.cluster import Device
from uniorch.core.errors import suggest
from uniorch.core.job import EvenLayout, Job, most_devices
from uniorch.core.plan import Replica, Stage
from uniorch.core.quantized_base import unable_error
from uniorch.core.resources import Script
from uniorch.hhem.cost.inference import InferenceCost, Place
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.classes import holds_base
from uniorch.hhem.planning.layout import choose_precision, replicas_of
from uniorch.hhem.scheduling.device_kinds import DeviceKinds, flops_of

# A model that is spread over several devices needs this much more than on one, since its cuts are never even.
SPREAD_MARGIN = 1.15
# A script's "step" is this many operations at its devices' measured speed. Only the ratios matter.
SCRIPT_STEP_FLOPS = 1e12


@dataclass(frozen=True)
class Needs:
    """What a job needs of the fleet, in the fields of a ``Demand``. ``rates`` are one device's steps a second."""

    rates: Mapping[str, float]
    min_devices: int
    max_devices: int
    mixed: bool
    balanced: bool = True
    least: Mapping[str, float] = field(default_factory=dict)
    pinned: tuple[str, ...] = ()
    # The rates are real, and so tell how long the job takes.
    timed: bool = False


def script_needs(script: Script, kinds: DeviceKinds) -> Needs:
    """A script's needs. Where the fleet has accelerators, it gets a CPU only if it asks for one."""
    allowed, asked = _allowed(script, kinds), script.scheduling
    if not asked.chips:
        allowed = {kind: device for kind, device in allowed.items() if device.chip != "cpu"} or allowed
    rates = {kind: flops_of(device) / SCRIPT_STEP_FLOPS for kind, device in allowed.items()}
    least = asked.min_devices or asked.devices or 1
    most = asked.devices or (len(kinds.devices) if asked.min_devices else 1)
    return _settled(script, Needs(rates, least, most, bool(asked.mixed), balanced=False), kinds)


def training_needs(cost: CostModel, kinds: DeviceKinds) -> Needs:
    job, model_shape, asked = cost.job, cost.shape, cost.job.scheduling
    allowed, rates, least = _allowed(job, kinds), {}, {}
    if not (able := {kind: device for kind, device in allowed.items() if holds_base(cost, device)}):
        raise unable_error(job, next(iter(allowed.values())))
    allowed = able
    pinned = _pinned(cost) if isinstance(job.layout, tuple) else ()
    alone = partial(_inferring_alone, InferenceCost(cost)) if job.inference else partial(_training_alone, cost)
    for kind, device in allowed.items():
        if precision := choose_precision("auto" if pinned else job.precision, [device]):
            seconds, memory_bytes = alone(Place((device.id,), precision))
            rates[kind], share = 1 / seconds, memory_bytes / device.memory_bytes
            if share > 1 and job.layout is None:
                least[kind] = share * SPREAD_MARGIN
    if not rates:
        raise job.error("precision", f"{job.precision} is native on none of the devices; use auto")
    needs = Needs(rates, 1, 1, asked.mixed is not False, least=least, timed=model_shape is not None)
    if pinned:
        if stranger := next((each for each in pinned if kinds.pools[each].kind not in rates), None):
            raise job.error("scheduling.chips", f"leaves out {stranger}, which the layout names; remove it")
        return replace(needs, min_devices=len(pinned), max_devices=len(pinned), mixed=True, pinned=pinned)
    if isinstance(job.layout, EvenLayout):
        if (count := most_devices(job)) > len(cost.devices):
            replicas_of(job, model_shape, cost.devices)  # Refuses it in the layout's own terms.
        return _settled(job, replace(needs, min_devices=count, max_devices=count, balanced=False), kinds)
    rows = InferenceCost(cost).count if job.inference else job.global_batch_size
    useful = rows * (model_shape.most_stages * max(model_shape.tensor_degrees) if model_shape else 1)
    if least:  # Under full sharding, a device without a sample still holds a part of the model.
        useful = max(useful, math.ceil(2 * max(least.values())))
    fewest = asked.min_devices or asked.devices or 1
    if job.recovery == "peers":
        useful = max(useful, 2)
    return _settled(job, replace(needs, min_devices=fewest, max_devices=asked.devices or max(fewest, useful)), kinds)


def _training_alone(cost: CostModel, place: Place) -> tuple[float, int]:
    """The seconds of a step on one device, and the least memory for it."""
    job = cost.job
    size = min(job.microbatch_size or 4, job.global_batch_size)
    stage = Stage(cost.layers, place.devices, precision=place.precision, recompute=job.recompute != "none")
    memory = cost.memory(Replica(1, (stage,), job.microbatch_size or 1), 0, 1.0)
    return cost.sample_seconds(*place, size) * job.global_batch_size, memory.total_bytes


def _inferring_alone(model: InferenceCost, place: Place) -> tuple[float, int]:
    """The same for a row."""
    layers, rows = model.cost.layers, min(model.count, model.most_rows(place.devices))
    time = model.pass_time(place, layers, first=True, last=True)
    seconds = model.row_seconds(time, rows, model.most_read_tokens(place.devices))
    return seconds, model.memory_bytes(place, range(layers), model.cache_tokens(1), 1, 1)


def _pinned(cost: CostModel) -> tuple[str, ...]:
    return tuple(device for replica in replicas_of(cost.job, cost.shape, cost.devices) for device in replica.devices)


def _allowed(work: Job | Script, kinds: DeviceKinds) -> dict[str, Device]:
    """A device of each kind that the job may use. 'a100' also stands for 'a100-40gb' and 'a100-80gb'."""
    known, wanted = set(kinds.chips.values()), set[str]()
    for name in work.scheduling.chips:
        if not (matching := {chip for chip in known if chip == name or chip.startswith(f"{name}-")}):
            raise work.error("scheduling.chips", f"the fleet has no '{name}'; {suggest(name, known)}")
        wanted |= matching
    return {kind: members[0] for kind, members in kinds.members.items() if members[0].chip in (wanted or known)}


def _settled(work: Job | Script, needs: Needs, kinds: DeviceKinds) -> Needs:
    """Checks the count. A job of one chip type may still span that type's kinds."""
    by_chip = Counter[str]()
    for kind in needs.rates:
        by_chip[kinds.chips[kind]] += len(kinds.members[kind])
    commonest, count = by_chip.most_common(1)[0]
    there = by_chip.total() if needs.mixed else count
    if needs.min_devices > there:
        have = ", ".join(f"{count} {chip}" for chip, count in by_chip.most_common())
        mix = ", or allow mixed chip types" if by_chip.total() >= needs.min_devices else ""
        problem = f"{needs.min_devices} are asked for, but the fleet has {have}; ask for at most {there}{mix}"
        raise work.error("scheduling.devices", problem)
    needs = replace(needs, max_devices=min(needs.max_devices, there))
    if not needs.mixed and (len(by_chip) == 1 or all(len(kinds.members[k]) < needs.min_devices for k in needs.rates)):
        return replace(needs, mixed=True, rates={k: r for k, r in needs.rates.items() if kinds.chips[k] == commonest})
    return needs
