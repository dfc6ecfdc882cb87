"""How tensors travel between devices: what is native, what overlaps, and how gradients are cut into buckets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from uniorch.core.cluster import Device
from uniorch.core.job import Precision
from uniorch.core.plan import Replica

# A bucket takes whole layers until it is this large, so that a call's latency is small beside its bytes.
BUCKET_ELEMENTS = 1 << 25
# A ring pays a latency for each holder, so among very many a bucket grows to give each this much.
PART_ELEMENTS = 1 << 17
# A small model gets smaller buckets, since the last one cannot hide behind the backward pass.
SMALL_MODEL_BUCKETS = 8
# Every part begins on a boundary that vector loads like.
ALIGNMENT_ELEMENTS = 16
# Shares that differ by less are taken as equal, since only equal parts get a library's own reduce-scatter.
EQUAL_SHARES_RATIO = 1.05
# Buckets need no memory to travel, so all may be in flight. A sent activation does, until it has arrived.
SENDS_IN_FLIGHT = 4
# Samples are dealt by cost among at most this many replicas, so that dealing does not grow with the world.
POD_REPLICAS = 64
# Under full sharding each layer is a meeting point. Small layers get this much slack, so that a rank's pause, which
# may be longer than such a layer, does not stop the others.
SLACK_ELEMENTS, MAX_SLACK_LAYERS = 1 << 21, 2

Island = tuple[str, str]
Pace = tuple[int, ...]


def island_of(device: Device) -> Island:
    """Devices with one library in one version form an island, and those without any form one for each node."""
    return (device.library, device.library_version) if device.library else ("", device.node)


def is_native(a: Device, b: Device) -> bool:
    """Whether a library carries what the two send each other: collectives, and a pipeline's activations too."""
    return bool(a.library) and island_of(a) == island_of(b)


def hides_transfers(device: Device, *, across_nodes: bool) -> bool:
    """Whether the device can compute while its bytes move. Within a node, a CPU moves them with its own core."""
    return device.chip != "cpu" or across_nodes


def reduces_during_backward(tensor_degree: int, *, blocking_library: bool) -> bool:
    """Whether a bucket leaves as soon as it is complete.

    A blocking library takes all groups' calls in one queue. There a bucket would hold up its stage's tensor-parallel
    sums, and the stage's devices need not even send it at the same point among those.
    """
    return tensor_degree == 1 or not blocking_library


def wire_precision(precisions: Iterable[Precision]) -> Precision:
    """The type in which weights or activations pass between stages of these types. Gradients are always fp32."""
    distinct = set(precisions)
    return distinct.pop() if len(distinct) == 1 else "fp32"


def cut_buckets(layer_elements: Sequence[int], model_elements: int, holders: int) -> list[range]:
    """The layers of each bucket, for layers that the same ranks hold, in the order of the backward pass."""
    least = min(model_elements // SMALL_MODEL_BUCKETS, max(BUCKET_ELEMENTS, holders * PART_ELEMENTS))
    buckets, start, filled = [], 0, 0
    for stop, elements in enumerate(layer_elements, 1):
        filled += elements
        if filled >= least or stop == len(layer_elements):
            buckets.append(range(start, stop))
            start, filled = stop, 0
    return buckets


def are_equal(shares: Sequence[float]) -> bool:
    return max(shares) <= EQUAL_SHARES_RATIO * min(shares)


def part_edges(elements: int, shares: Sequence[float]) -> Sequence[int]:
    """Where each holder's part of a bucket begins, and where the last ends. Padding fills the bucket up to there."""
    blocks = -(-elements // ALIGNMENT_ELEMENTS)
    if are_equal(shares):
        part = -(-blocks // len(shares)) * ALIGNMENT_ELEMENTS
        return range(0, part * len(shares) + 1, part)
    sums = list(itertools.accumulate(shares, initial=0.0))
    return [round(blocks * before / sums[-1]) * ALIGNMENT_ELEMENTS for before in sums]


def layers_ahead(layer_elements: float) -> int:
    """Under full sharding, how many units are gathered beyond the one in use. It is the same on all ranks."""
    return max(1, _layers_of_slack(layer_elements))


def reductions_in_flight(layer_elements: float, *, hides: bool) -> int:
    """Under full sharding, how many units' gradients may still be on their way when the next unit's begin.

    ``hides`` is that of ``hides_transfers``. A device that gains nothing by overlap spends little memory on it.
    """
    return max(int(hides), _layers_of_slack(layer_elements))


def gathered_elements(layers: int, layer_elements: float, table_elements: float, *, hides: bool) -> tuple[float, float]:
    """Under full sharding, the most weights and the most gradients that a stage has whole at once.

    ``table_elements`` are those of its token table or its head, or 0 for a stage with neither.
    """

    def of_units(count: int) -> float:
        return max(min(count, layers) * layer_elements, min(count - 1, layers) * layer_elements + table_elements)

    return of_units(1 + layers_ahead(layer_elements)), of_units(1 + reductions_in_flight(layer_elements, hides=hides))


def pace_of(replica: Replica) -> Pace:
    """Under full sharding, replicas of one pace run their passes in lock step, and share each gather and each sum."""
    return replica.interleave, *(stage.layers for stage in replica.stages)


def lockstep_seconds(
    samples: Sequence[int], seconds: Sequence[float], rounds: int, moving: Sequence[float] = ()
) -> float:
    """How long replicas of one pace take together, if each alone takes ``seconds`` for its ``samples``.

    Each spreads its samples evenly over the rounds, the larger micro-batches first, and a round waits for its slowest.
    ``moving`` is what each spends beside that on the rounds' bytes, whatever its samples.
    """
    if not any(samples):
        return max(moving, default=0.0)
    replicas = [
        (count, each / max(1, count), extra / rounds)
        for count, each, extra in zip(samples, seconds, moving or [0.0] * len(samples), strict=True)
    ]
    edges = sorted({0, rounds, *(count % rounds for count in samples)})
    return sum(
        (stop - start) * max(each * (n // rounds + (start < n % rounds)) + extra for n, each, extra in replicas)
        for start, stop in itertools.pairwise(edges)
    )


def _layers_of_slack(layer_elements: float) -> int:
    return min(MAX_SLACK_LAYERS, int(SLACK_ELEMENTS // max(1, layer_elements)))
