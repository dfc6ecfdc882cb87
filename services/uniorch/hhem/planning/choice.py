"""Runs the searches, under each sharding that the job allows, and picks the best of what they found."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from uniorch.core.cluster import Device
from uniorch.core.errors import InputError
from uniorch.core.job import EvenLayout
from uniorch.core.plan import Replica
from uniorch.hhem.cost.memory.weights import frozen_bytes, least_state_bytes
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.step import rows_of
from uniorch.hhem.planning import few_devices
from uniorch.hhem.planning.classes import DeviceClass, device_classes
from uniorch.hhem.planning.layout import even_replicas, replicas_of
from uniorch.hhem.planning.many_devices import MAX_PIPELINE_CLASSES, PipelineSearch, search_data_parallel
from uniorch.hhem.planning.search import FULL_SHARDING_MARGIN, Search, exactly, score
from uniorch.hhem.planning.shares import is_cramped
from uniorch.hhem.planning.tune import Candidate, polish, tune

FINALISTS = 3
# Polishing tries every pair of stages and every sample, so it is for small plans.
POLISHED, MAX_POLISHED_STAGES, MAX_POLISHED_BATCH, POLISH_WITHIN = 16, 8, 256, 1.2


def completed(cost: CostModel, replicas: Sequence[Replica]) -> Candidate:
    """The given replicas with all that they leave open, the sharding too."""
    rows = rows_of(cost, replicas)
    first = tune(cost, rows, split=False)
    if not (may_choose_full(cost) and (first.shortfall or (len(replicas) > 1 and is_cramped(cost, first.rows)))):
        return first
    return min(first, tune(cost.with_sharding("full"), rows, split=False), key=lambda c: (score(c), shortness(c)))


def shortness(candidate: Candidate) -> float:
    """The memory that it needs where that is scarcest, over what there is. 0 if it fits."""
    short = candidate.shortfall
    return short.needed_bytes / max(1, short.available_bytes) if short else 0.0


def fits(cost: CostModel) -> bool:
    """Quickly. It tries only what planning would, so it may miss a plan, but never promises one in vain."""
    if cost.job.layout is not None:
        with suppress(InputError):
            return not completed(cost, replicas_of(cost.job, cost.shape, cost.devices)).shortfall
        return False
    classes = device_classes(cost)
    memory_bytes = sum(device.memory_bytes for each in classes for device in each.devices)
    if not classes or (cost.shape and memory_bytes < least_state_bytes(cost.job, cost.shape)):
        return False
    for each in [cost.with_sharding("full"), cost] if may_choose_full(cost) else [cost]:
        search = _searched(Search(each, any_will_do=True), classes)
        if any(not exactly(cost, candidate).shortfall for candidate in search.ranked()):
            return True
    return False


def search_all(cost: CostModel, classes: Sequence[DeviceClass], singles: Sequence[Candidate] = ()) -> Search:
    """Full sharding gets a whole search if nothing else fits, and a brief one if more free memory might help."""
    search = _searched(Search(cost), classes, singles)
    ranked, devices = search.ranked(), sum(len(each.devices) for each in classes)
    if not may_choose_full(cost) or (ranked and _is_at_ease(cost, ranked[0], devices)):
        return search
    fully = Search(cost.with_sharding("full"), search.best_seconds / FULL_SHARDING_MARGIN)
    for candidate in ranked[:FINALISTS]:
        fully.attempt([[spread.groups for spread in row.spreads] for row in candidate.open_rows])
    search.tried += _searched(fully, classes, singles).tried
    return search


def best_of(cost: CostModel, search: Search) -> Candidate | None:
    """Each sharding has its own finalists, so that neither crowds out the other's."""
    ranked = search.ranked()
    finalists = []
    for sharding in dict.fromkeys(each.sharding for each in ranked):
        own = [each for each in ranked if each.sharding == sharding]
        finalists += own[:FINALISTS]
        if cost.job.global_batch_size <= MAX_POLISHED_BATCH:
            most = POLISHED if sharding == cost.sharding else FINALISTS
            near = (each for each in own[:most] if each.seconds <= POLISH_WITHIN * ranked[0].seconds)
            finalists += [polish(cost, c) for c in near if sum(len(r.spreads) for r in c.rows) <= MAX_POLISHED_STAGES]
    exact = (exactly(cost, each) for each in finalists if each.sharding == "full" or not each.has_idle)
    best = min((each for each in exact if not each.shortfall), key=score, default=None)
    return best or next((each for each in (exactly(cost, c) for c in ranked) if not each.shortfall), None)


def single_types(cost: CostModel, classes: Sequence[DeviceClass]) -> dict[str, tuple[Candidate | None, Search]]:
    """For each type, what would be planned if there were no other."""
    types, found = defaultdict(list), {}
    for each in classes:
        types[each.name].append(each)
    for name, own in itertools.islice(types.items(), MAX_PIPELINE_CLASSES):
        search, members = search_all(cost, own), {device.id for each in own for device in each.devices}
        even = best_even_split(cost, {name: device for name, device in cost.devices.items() if name in members})
        found[name] = fastest([best_of(cost, search), even]), search
    return found


def best_even_split(cost: CostModel, devices: Mapping[str, Device]) -> Candidate | None:
    """Of the grids that use every device, with equal samples and equal layers."""
    first = _best_grid(cost, devices, cost.layers)
    if not may_choose_full(cost) or (first and _is_at_ease(cost, first, len(devices))):
        return first
    # Pipelines gather for each of their many micro-batches, so they are tried only if nothing else fits.
    fully = _best_grid(cost.with_sharding("full"), devices, 1 if first else cost.layers)
    return min(filter(None, (first, fully)), key=score, default=None)


def _best_grid(cost: CostModel, devices: Mapping[str, Device], most_stages: int) -> Candidate | None:
    job, shape, candidates = cost.job, cost.shape, []
    # However the optimizer is sharded, weights and gradients need this much; under LoRA, the weights alone.
    needed = (frozen_bytes(job, shape, 2) if job.lora else 6 * shape.parameters) if shape else 0
    roomiest = max(device.memory_bytes for device in devices.values())
    for degree, depth in itertools.product(shape.tensor_degrees if shape else [1], range(1, most_stages + 1)):
        copies, rest = divmod(len(devices), degree * depth)
        sharers = len(devices) if cost.sharding == "full" else degree * depth
        if not rest and copies <= job.global_batch_size and needed <= sharers * roomiest:
            with suppress(InputError):  # Such as a stage that would span two vendors.
                replicas = even_replicas(job, shape, devices, EvenLayout(dp=copies, pp=depth, tp=degree))
                candidates.append(tune(cost, rows_of(cost, replicas), split=False))
    return fastest(candidates)


def fastest(candidates: Sequence[Candidate | None]) -> Candidate | None:
    return min(
        (each for each in candidates if each and not each.shortfall), key=lambda each: each.seconds, default=None
    )


def _searched(search: Search, classes: Sequence[DeviceClass], singles: Sequence[Candidate] = ()) -> Search:
    shape, devices = search.cost.shape, [device.id for each in classes for device in each.devices]
    search_data_parallel(search, classes)
    for count in range(len(singles), 1, -1):  # Each type's own best replicas, side by side.
        search.attempt([[s.groups for s in row.spreads] for single in singles[:count] for row in single.open_rows])
    if len(devices) > few_devices.MAX_EXHAUSTIVE_DEVICES and shape and shape.by_layer:
        PipelineSearch(search, classes).run()
    if len(devices) <= few_devices.MAX_DEVICES:
        few_devices.search_few(search, devices)
    return search


def may_choose_full(cost: CostModel) -> bool:
    return cost.job.sharding == "auto" and cost.shape is not None and cost.shape.can_shard_fully


def _is_at_ease(cost: CostModel, candidate: Candidate, devices: int) -> bool:
    """Whether each device has a whole copy of the model, and all the room that it wants."""
    return sum(row.copies for row in candidate.rows) == devices and not is_cramped(cost, candidate.rows)
