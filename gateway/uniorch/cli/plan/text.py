"""A plan in words and tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console

from uniorch.cli.output.terminal import make_table, printable
from uniorch.core.cluster import Device
from uniorch.core.formats.units import format_bytes
from uniorch.core.plan import Alternative, ModelSize, Plan, Replica

MAX_SEPARATE_REPLICAS = 8
# A job that would be this much faster without mirrors is told so.
MUCH_FASTER = 1.1
_LARGE_NUMBERS = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k"))
_SOURCES = {
    "datasheet": "a datasheet",
    "measured": "measured matrix and memory rates",
    "learnt": "measured rates, corrected by earlier runs",
    "profiled": "this model's measured layers",
    "assumed": "an assumption",
}


def chip_label(device: Device) -> str:
    return f"{device.chip} (emulated)" if device.emulated else device.chip


def alike_replicas(plan: Plan) -> list[list[Replica]]:
    """A large plan is shown one kind of replica at a time."""
    if len(plan.replicas) <= MAX_SEPARATE_REPLICAS:
        return [[replica] for replica in plan.replicas]
    chips, kinds = {device.id: chip_label(device) for device in plan.devices}, defaultdict(list)
    for replica in plan.replicas:
        kinds[tuple((chips[s.devices[0]], len(s.devices), s.layers, s.recompute) for s in replica.stages)].append(
            replica
        )
    return list(kinds.values())


def show_plan(console: Console, plan: Plan, *, explain: bool = False) -> None:
    headers = ("replica", "devices", "chip", "precision", "speed from", "samples", "micro-batch", "layers", "memory")
    full = plan.sharding == "full"
    console.print(make_table((*headers, "owns") if full else headers, _rows(plan), left_columns=5))
    if full:
        console.print("Sharding: full. A stage keeps the share of its weights that it owns, and gathers the rest.")
    if plan.model and (explain or plan.model.base_bits):
        console.print(printable(_model(plan.model)), soft_wrap=True)
    reasons = defaultdict(list)
    for each in plan.left_out:
        reasons[each.reason].append(each.device)
    for reason, devices in reasons.items():
        console.print(printable(f"Left out: {_some(devices)}, since {reason}."), soft_wrap=True)
    for line in _recovery(plan):
        console.print(printable(line), soft_wrap=True)
    if not any(stage.memory_bytes for replica in plan.replicas for stage in replica.stages):
        console.print("The model's size is unknown, so its samples are split by the devices' speeds alone.")
        return
    console.print(f"Predicted: {plan.step_seconds:.3g} s a step, {plan.tokens_per_second:,.0f} tokens/s.")
    if plan.uncertainty:
        console.print(f"Likely between {plan.uncertainty.low_seconds:.3g} and {plan.uncertainty.high_seconds:.3g} s.")
    if explain:
        _explain(console, plan)


def _recovery(plan: Plan) -> Iterator[str]:
    if (choice := plan.recovery_choice) is None:
        return
    if plan.recovery == "checkpoint":
        yield f"Recovery: checkpoint, since {choice.reason}. A failure loses the steps since the last checkpoint."
        return
    yield f"Recovery: peers. No failure of one device loses a step, since {choice.reason}."
    if not plan.model:
        return
    more_seconds = plan.step_seconds - choice.checkpoint_step_seconds
    sent = f", up to {format_bytes(choice.traffic_bytes)} more to send in a step," if choice.traffic_bytes else ""
    yield (
        f"That costs up to {format_bytes(choice.memory_bytes)} of a device's memory{sent} and {more_seconds:.2g} s a "
        f"step ({more_seconds / choice.checkpoint_step_seconds:.1%})."
    )
    if (gain := plan.step_seconds / choice.checkpoint_step_seconds) >= MUCH_FASTER:
        yield (
            f"With 'recovery: checkpoint' this job would be {gain:.2f}x as fast ({choice.checkpoint_step_seconds:.3g} "
            "s a step), but a failure would lose the steps since the last checkpoint."
        )


def _model(model: ModelSize) -> str:
    parts = [f"{_count(model.parameters)} parameters"]
    if model.active_parameters < model.parameters:
        parts.append(f"{_count(model.active_parameters)} active for a token")
    if model.trained_parameters < model.parameters:
        parts.append(f"{_count(model.trained_parameters)} trained")
    if model.base_bits:
        parts.append(f"the base in {model.base_bits} bits")
    return f"Model: {', '.join(parts)}. {model.estimate}".rstrip()


def _count(number: int) -> str:
    size, letter = next(((size, letter) for size, letter in _LARGE_NUMBERS if number >= 0.9995 * size), (1, ""))
    return f"{number / size:.3g}{letter}"


def _owned(plan: Plan, replica: Replica, position: int) -> str:
    """Of the stage's first layer. Replicas that are cut differently may hold that layer in different stages."""
    layer = next(layers.start for stage, layers in replica.chunks() if stage == position)
    holders = (each.stages[stage] for each in plan.replicas for stage, layers in each.chunks() if layer in layers)
    return f"{replica.stages[position].optimizer_share / sum(stage.optimizer_share for stage in holders):.1%}"


def _rows(plan: Plan) -> Iterator[tuple[object, ...]]:
    devices, shown = {device.id: device for device in plan.devices}, 0
    for group in alike_replicas(plan):
        replica, counts = group[0], sorted({each.samples for each in group})
        number = f"{shown}" if len(group) == 1 else f"{len(group)} like"
        samples = f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else counts[0]
        shown += len(group)
        for position, stage in enumerate(replica.stages):
            first, chunks = devices[stage.devices[0]], f" in {replica.interleave}" if replica.interleave > 1 else ""
            memory = f"{format_bytes(stage.memory_bytes)} of {format_bytes(first.memory_bytes)}"
            row = (
                "" if position else number,
                _some(stage.devices, most=2),
                chip_label(first),
                stage.precision + (", recompute" if stage.recompute else ""),
                stage.source,
                "" if position else samples,
                "" if position else replica.microbatch_size,
                f"{stage.layers}{chunks}",
                memory if stage.memory_bytes else "unknown",
            )
            yield (*row, _owned(plan, replica, position)) if plan.sharding == "full" else row


def _explain(console: Console, plan: Plan) -> None:
    names = {
        "tensor_parallel": "tensor-parallel traffic",
        "transfer": "traffic between stages",
        "gradient": "weight and gradient traffic" if plan.sharding == "full" else "gradient traffic",
        "mirror": "mirrors' traffic and update",
        "straggler": "waiting for the last replica",
    }
    parts = {name.removesuffix("_seconds"): seconds for name, seconds in vars(plan.breakdown).items() if seconds > 0}
    rows = [(names.get(name, name), f"{s:.3g}", f"{s / plan.step_seconds:.1%}") for name, s in parts.items()]
    console.print()
    console.print(make_table(("the step's time", "seconds", "share"), rows))
    if len(plan.affinities) > 1:
        scores = [
            (each.chip, *(f"{x:.2f}" for x in (each.embedding, each.layer, each.head))) for each in plan.affinities
        ]
        console.print()
        console.print(make_table(("speed against the best chip", "embedding", "layer", "head"), scores))
    console.print()
    console.print(printable(_gain("the best single chip type", plan.best_single_type, plan)), soft_wrap=True)
    console.print(printable(_gain("the best even split", plan.even_split, plan)), soft_wrap=True)
    if plan.in_bf16:
        seconds, gain = plan.in_bf16.step_seconds, plan.step_seconds / plan.in_bf16.step_seconds
        console.print(
            f"These CPUs have native bf16: with 'precision: bf16' a step would take {seconds:.3g} s ({gain:.2f}x).",
            soft_wrap=True,
        )
    used = Counter(stage.source for replica in plan.replicas for stage in replica.stages for _ in stage.devices)
    sources = "; ".join(f"{_SOURCES[source]} ({count:,} of {used.total():,})" for source, count in used.items())
    console.print(f"The devices' speeds come from {sources}.", soft_wrap=True)
    if plan.network_source:
        network = {"datasheet": "as declared", "measured": "measured", "assumed": "assumed; declare network_gbps"}
        console.print(f"The network's speed is {network[plan.network_source]}.")
    if plan.uncertainty:
        causes = defaultdict(list)
        for doubt in plan.uncertainty.doubts:
            causes[doubt.remedy].append(doubt.cause)
        console.print("\nThe prediction may be off, since")
        for remedy, own in causes.items():
            console.print(printable(f"- {', and '.join(own)}. To narrow that, {remedy}."), soft_wrap=True)


def _gain(what: str, alternative: Alternative | None, plan: Plan) -> str:
    if alternative is None:
        return f"Against {what}: none can run this job."
    gain = alternative.step_seconds / plan.step_seconds
    unsafe = " without mirrors" if plan.mirrors and plan.adaptive and gain < 0.995 else ""
    return f"Against {what} ({alternative.name}, {alternative.step_seconds:.3g} s a step{unsafe}): {gain:.2f}x."


def _some(names: Sequence[str], most: int = 4) -> str:
    return " ".join(names) if len(names) <= most else f"{names[0]} and {len(names) - 1:,} more"
