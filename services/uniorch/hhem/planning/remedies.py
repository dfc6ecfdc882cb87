"""The refusal of a job that does not fit. Each remedy that it offers has been planned, and does fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError
from uniorch.core.job import Job, Lora
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.choice import fits, shortness
from uniorch.hhem.planning.tune import Candidate

SHORTEST_SEQUENCE = 128
MORE_NODES = (2, 4, 8)
MAX_IMAGINED_DEVICES = 1024
# Memory is offered in whole GiB, or in these parts of one for devices that have only a few.
SMALL_DEVICE_BYTES, SMALL_STEP_BYTES = 4 << 30, 1 << 27
MAX_DOUBLINGS, HALVINGS = 12, 5


class Change(NamedTuple):
    """Other values for some of a job's keys, and how to say so."""

    words: str
    values: dict[str, Any]


def does_not_fit(cost: CostModel, tried: Sequence[Candidate]) -> InputError:
    """Names the shortfall of the candidate that came nearest."""
    shortfall = min((each for each in tried if each.shortfall), key=shortness).shortfall
    assert shortfall is not None
    remedies = [*_job_remedies(cost), *_more_nodes(cost), *_more_memory(cost, shortfall.missing_bytes)]
    if cost.job.recovery == "peers":  # The remedies were planned without mirrors.
        remedies = [f"'recovery: auto' and {each}" for each in remedies]
    return cost.job.error(
        "model" if cost.job.layout is None else "layout",
        f"the model does not fit in memory: {shortfall}; "
        + (f"it would fit with {', or with '.join(remedies)}" if remedies else "use a smaller model"),
    )


def _job_remedies(cost: CostModel) -> list[str]:
    """The mildest change of each key that suffices. If none does alone, a few together."""

    def work(changes: Sequence[Change]) -> bool:
        job = cost.job.model_copy(update={key: value for each in changes for key, value in each.values.items()})
        return fits(CostModel(job, cost.shape, cost.nodes, cost.links, cost.factors, cost.timings))

    def mildest(ladder: Sequence[Change], others: Sequence[Change] = ()) -> Change:
        return next((each for each in ladder[:-1] if work([*others, each])), ladder[-1])

    ladders = [ladder for ladder in _ladders(cost) if ladder]
    if alone := [mildest(ladder).words for ladder in ladders if work(ladder[-1:])]:
        return alone
    chosen = {index: ladder[-1] for index, ladder in enumerate(ladders)}
    if len(chosen) < 2 or not work(list(chosen.values())):
        return []
    for index in reversed(range(len(ladders))):
        del chosen[index]
        if not work(others := list(chosen.values())):
            chosen[index] = mildest(ladders[index], others)
    return [" and ".join(chosen[index].words for index in sorted(chosen))]


def _ladders(cost: CostModel) -> Iterator[list[Change]]:
    """For each key that could free memory, its ever stronger changes. Those that change the result come last."""
    job = cost.job
    if job.sharding != "auto":
        yield [Change("'sharding: auto'", {"sharding": "auto"})]
    if job.recompute == "none":
        yield [Change("'recompute: auto'", {"recompute": "auto"})]
    if (job.microbatch_size or 1) > 1:
        yield [Change("'microbatch_size: 1'", {"microbatch_size": 1})]
    if job.layout is not None:
        yield [Change("no layout", {"layout": None})]
    if job.precision == "fp32" and any(device.chip != "cpu" for device in cost.devices.values()):
        yield [Change("'precision: auto'", {"precision": "auto"})]
    elif job.precision in ("auto", "fp32") and all(device.chip == "cpu" for device in cost.devices.values()):
        yield [Change("'precision: bf16'", {"precision": "bf16"})]
    yield list(_leaner_bases(cost))
    if not job.layer_times:  # They hold for one length.
        longest = cost.lengths.most_tokens - 1
        powers = (1 << power for power in reversed(range(longest.bit_length())))
        yield [_shorter(job, tokens) for tokens in powers if tokens >= SHORTEST_SEQUENCE]


def _leaner_bases(cost: CostModel) -> Iterator[Change]:
    lora, shape = cost.job.lora, cost.shape
    if shape is None or (shape.outline and shape.outline.why_no_lora):
        return
    if lora is None:
        yield Change("'lora: {}'", {"lora": Lora()})
    # A quantized checkpoint keeps its bits, but the key applies them to its experts too.
    for bits in [shape.stored_bits] if shape.stored_bits else [8, 4]:
        if lora is None:
            yield Change(f"'lora: {{base_bits: {bits}}}'", {"lora": Lora(base_bits=bits)})
        elif bits < (lora.base_bits or math.inf):
            yield Change(f"'base_bits: {bits}' under lora", {"lora": lora.model_copy(update={"base_bits": bits})})


def _shorter(job: Job, tokens: int) -> Change:
    lengths = job.lengths
    if lengths:
        mean = min(lengths.mean_tokens, tokens)
        cut = {
            "most_tokens": tokens,
            "mean_tokens": mean,
            "mean_squared_tokens": min(lengths.mean_squared_tokens, mean * tokens),
            "mean_targets": min(lengths.mean_targets, mean),
        }
        lengths = lengths.model_copy(update=cut)
    return Change(f"'sequence_length: {tokens}'", {"sequence_length": tokens, "lengths": lengths})


def _more_nodes(cost: CostModel) -> Iterator[str]:
    for times in MORE_NODES if cost.job.layout is None else ():
        nodes = [_copy_of(node, copy) for copy in range(times) for node in cost.nodes]
        if times * len(cost.devices) <= MAX_IMAGINED_DEVICES and _fits_on(cost, nodes):
            yield f"{times} times as many such nodes"
            return


def _copy_of(node: Node, copy: int) -> Node:
    name = f"{node.name}-{copy}"
    devices = (
        replace(device, id=f"{name}/{index}", memory_pool=device.memory_pool and f"{device.memory_pool}-{copy}")
        for index, device in enumerate(node.devices)
    )
    return replace(node, name=name, devices=tuple(devices))


def _more_memory(cost: CostModel, missing_bytes: int) -> Iterator[str]:
    """About the least that suffices. Spreading the model otherwise may need less than is missing now."""
    devices = cost.devices.values()
    step = SMALL_STEP_BYTES if max(device.memory_bytes for device in devices) < SMALL_DEVICE_BYTES else 1 << 30

    def suffice(steps: int) -> bool:
        nodes = [replace(n, devices=tuple(_enlarged(each, steps * step) for each in n.devices)) for n in cost.nodes]
        return _fits_on(cost, nodes)

    guesses = (-(-missing_bytes // step) << doublings for doublings in range(MAX_DOUBLINGS))
    too_few, enough = 0, next(filter(suffice, guesses), None)
    if enough is None:
        return
    for _ in range(HALVINGS):
        if (middle := (too_few + enough) // 2) > too_few:
            too_few, enough = (too_few, middle) if suffice(middle) else (middle, enough)
    size = f"{enough:,} GiB" if step == 1 << 30 else f"{enough * step >> 20:,} MiB"
    where = "node" if all(each.memory_pool and not each.pool_bytes for each in devices) else "device"
    yield f"{size} more memory on each {where}"


def _enlarged(device: Device, more_bytes: int) -> Device:
    pool_bytes = device.pool_bytes and device.pool_bytes + more_bytes
    return replace(device, memory_bytes=device.memory_bytes + more_bytes, pool_bytes=pool_bytes)


def _fits_on(cost: CostModel, nodes: Sequence[Node]) -> bool:
    return fits(CostModel(cost.job, cost.shape, nodes, (), cost.factors, cost.timings))
