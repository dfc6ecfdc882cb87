"""Plans a job of inference: which devices form ``pipelines``, and which of those are worth having as replicas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from uniorch.core.errors import InputError
from uniorch.core.formats.units import format_bytes
from uniorch.core.plan import LeftOut, Plan, StepBreakdown
from uniorch.core.quantized_base import unable_error
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.cost.inference import InferenceCost, Place
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.classes import DeviceClass, device_classes, holds_base
from uniorch.hhem.planning.inference.pipelines import Pipeline, Pipelines
from uniorch.hhem.planning.layout import replicas_of

# A pipeline is closed as soon as it has room for this part of a full micro-batch. Each is tried.
ROW_FRACTIONS = (1.0, 0.25, 0.0)
# A plan with more devices in a stage or a pipeline must be this much faster.
MIN_GAIN = 0.03


def plan_inference(cost: CostModel) -> Plan:
    model = InferenceCost(cost)
    if cost.shape and not cost.job.generates and 0 < cost.shape.learned_positions < cost.lengths.most_tokens:
        raise cost.job.error(
            "sequence_length", f"the model has {cost.shape.learned_positions} positions; use at most that"
        )
    if cost.job.layout is not None:
        return _described(model, list(_given(model)), keep_idle=True)
    if not any(holds_base(cost, device) for device in cost.devices.values()):
        raise unable_error(cost.job, next(iter(cost.devices.values())))
    if not (classes := device_classes(cost)):
        raise cost.job.error("precision", f"{cost.job.precision} is native on none of the devices; use auto")
    best: Plan | None = None
    for places in (each for some in _ways_to_share(classes) for each in _ways_to_group(model, some)):
        pipelines = Pipelines(model.among(device for place in places for device in place.devices))
        for fraction in ROW_FRACTIONS[::-1]:
            if found := _chained(pipelines, places, fraction):
                plan = _described(model, found, keep_idle=False)
                if best is None or plan.step_seconds < (1 - MIN_GAIN) * best.step_seconds:
                    best = plan
    if best is None:
        raise _does_not_fit(model, Place((classes[0].devices[0].id,), classes[0].precision))
    return best


def _given(model: InferenceCost) -> Iterator[Pipeline]:
    """A stage's layers are consecutive here, whatever the layout interleaves in training."""
    replicas = replicas_of(model.job, model.shape, model.cost.devices)
    pipelines = Pipelines(model.among(device for replica in replicas for device in replica.devices))
    for index, replica in enumerate(replicas):
        places = [Place(stage.devices, stage.precision) for stage in replica.stages]
        if (found := pipelines.with_layers(places, [stage.layers for stage in replica.stages])) is None:
            raise model.job.error(
                "layout",
                f"replica {index} has no room for its layers and the cache of the longest row; lower max_new_tokens, "
                "or leave the layout to the planner with --set layout=null",
            )
        yield found


def _ways_to_share(classes: Sequence[DeviceClass]) -> Iterator[list[DeviceClass]]:
    """Of the devices that share a memory: the fastest one, the fastest two, four and so on, and at last all."""
    sharers, turns = Counter[str](), {}
    for device in (device for each in classes for device in each.devices):
        turns[device.id] = sharers[device.memory_pool] if device.memory_pool else 0
        sharers[device.memory_pool] += 1
    for doublings in range(max(turns.values()).bit_length() + 1):
        yield [
            replace(each, devices=tuple(d for d in each.devices if turns[d.id] < 1 << doublings)) for each in classes
        ]


def _ways_to_group(model: InferenceCost, classes: Sequence[DeviceClass]) -> Iterator[list[Place]]:
    """For each tensor degree, the stages that the devices form, fastest first. Those left over stand alone."""
    shape = model.shape
    for degree in shape.tensor_degrees if shape and shape.by_layer else [1]:
        places = []
        for each in classes:
            groups = each.groups(degree)
            grouped = {device for group in groups for device in group}
            alone = [(device.id,) for device in each.devices if device.id not in grouped]
            places += [Place(group, each.precision) for group in (*groups, *alone)]
        if any(len(place.devices) == degree for place in places):
            yield places


def _chained(pipelines: Pipelines, places: Sequence[Place], fraction: float) -> list[Pipeline]:
    """Takes stages in turn until they hold the model. Those left at the end may lengthen a pipeline."""
    found: list[Pipeline] = []
    chain: list[Place] = []
    for place in places:
        chain = [*chain, place][-pipelines.most_stages :]
        if pipeline := pipelines.best(chain, fraction):
            found.append(pipeline)
            chain = []
    if chain and (pipeline := pipelines.best(chain, 0.0)):
        return [*found, pipeline]
    for turn, place in enumerate(chain if found else ()):
        before = found[at := -1 - turn % len(found)]
        longer = pipelines.best([*before.places, place], fraction)
        if longer and longer.seconds(before.share_of(found)) < (1 - MIN_GAIN) * before.seconds(before.share_of(found)):
            found[at] = longer
    return found


def _described(model: InferenceCost, pipelines: Sequence[Pipeline], *, keep_idle: bool) -> Plan:
    shares = split_samples(model.count, [1] * len(pipelines), lambda index, count: pipelines[index].seconds(count))
    working = [(each, count) for each, count in zip(pipelines, shares, strict=True) if count or keep_idle]
    seconds = max(each.seconds(count) for each, count in working) / model.count
    replicas = tuple(replace(each.replica(), samples=count) for each, count in working)
    used = {device for replica in replicas for device in replica.devices}
    devices = model.cost.devices.values()
    unused = [] if keep_idle else [device.id for device in devices if device.id not in used]
    return Plan(
        replicas=replicas,
        devices=tuple(device for device in devices if device.id in used),
        step_seconds=seconds,
        tokens_per_second=(model.new_tokens or model.lengths.mean_tokens) / seconds,
        left_out=tuple(LeftOut(device, "the job would be done no sooner with it") for device in unused),
        breakdown=StepBreakdown(compute_seconds=seconds),
    )


def _does_not_fit(model: InferenceCost, place: Place) -> InputError:
    cost, tokens = model.cost, model.lengths.most_tokens + model.new_tokens
    needed = model.memory_bytes(place, range(cost.layers), model.cache_tokens(1), 1, 1)
    lacking = needed - model.room_bytes(place)
    remedies = ["add devices"]
    if model.shape and model.shape.most_stages == 1:
        remedies = ["use a larger device, since this model cannot be cut into stages"]
    if model.new_tokens:
        remedies.append("lower max_new_tokens")
    if place.precision == "fp32":
        remedies.append("set precision to bf16")
    return model.job.error(
        "model",
        f"with a row of {tokens:,} tokens it needs {format_bytes(needed)} on one device, {format_bytes(lacking)} more "
        f"than {place.devices[0]} has, and no split fits; {', or '.join(remedies)}",
    )
