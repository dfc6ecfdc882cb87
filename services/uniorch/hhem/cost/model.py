"""The time and memory of stages and replicas on given devices."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uniorch.core.cluster import Device, Node, Source
from uniorch.core.data_plane.kernels import attention_kernels
from uniorch.core.formats.layer_times import LayerTiming
from uniorch.core.job import Job, Lengths, Precision, Sharding
from uniorch.core.plan import Replica, SampleCost
from uniorch.core.worker_protocol import OPERATOR_CLASSES
from uniorch.hhem.cost import operators
from uniorch.hhem.cost.factors import Factors, chip_key
from uniorch.hhem.cost.memory import (
    ELEMENT_BYTES,
    LinearMemory,
    MemoryUse,
    StageWork,
    Terms,
    base_bits,
    microbatches_in_flight,
    runtime_bytes,
    stage_memory,
)
from uniorch.hhem.cost.memory.weights import stage_weights
from uniorch.hhem.cost.model_shape import ModelShape
from uniorch.hhem.cost.network import Network, Spread, Transfer
from uniorch.hhem.cost.operators import ByClass, MicrobatchSpec, Rates
from uniorch.hhem.cost.schedule import StageTime, pipeline_seconds
from uniorch.tccl.topology import LinkSpeed

# Unless its datasheet says, an accelerator multiplies fp32 matrices this many times more slowly than 16-bit ones.
FP32_SLOWDOWN = 16
# An accelerator multiplies whole tiles of this many rows, so an expert's last tile is half empty on average.
TILE_ROWS = 128
# Stands in for a model whose size is unknown. Only the ratios between devices matter then, until timings arrive.
NOMINAL_SAMPLE_FLOPS = 1e9

Group = tuple[str, ...]
Pair = tuple[float, float]


class PartTimes(NamedTuple):
    """Forward and backward seconds for one micro-batch. ``tensor`` is the part of ``layer`` that is traffic."""

    embedding: Pair
    layer: Pair
    head: Pair
    tensor: Pair = (0.0, 0.0)

    def of_stage(self, layers: int, first: bool, last: bool, recompute: bool) -> tuple[float, float, float]:
        (embedding_f, embedding_b), (layer_f, layer_b), (head_f, head_b), (tensor_f, tensor_b) = self
        return (
            layers * layer_f + first * embedding_f + last * head_f,
            layers * (layer_b + recompute * layer_f) + first * embedding_b + last * head_b,
            layers * (tensor_f * (1 + recompute) + tensor_b),
        )


class CostModel:
    """The cost of one job on some nodes, each of whose devices has a profile.

    ``shape`` is None for a model that we know nothing about. A sample is a typical one of the job's data, or a full
    row if nobody has read that.
    """

    datasheets_fuse = True

    def __init__(
        self,
        job: Job,
        shape: ModelShape | None,
        nodes: Sequence[Node],
        links: Iterable[LinkSpeed] = (),
        factors: Factors | None = None,
        timings: Iterable[LayerTiming] = (),
    ) -> None:
        self.job, self.shape, self.nodes, self.factors = job, shape, nodes, factors or Factors()
        self.links = tuple(links)
        self.lengths = job.lengths or _of_one_length(job.sequence_length, targets=job.sequence_length)
        self.timings = tuple(each for each in timings if each.sequence_length == job.sequence_length)
        self.layers = shape.layers if shape else 1
        self.devices: Mapping[str, Device] = {device.id: device for node in nodes for device in node.devices}
        self.network = Network(nodes, self.links, self.factors.links)
        named = {device for each in self.timings for device in each.devices}
        kinds: dict[object, int] = {}
        # Devices of one kind cost the same, so they share their entries in the caches.
        self.kind_of = {
            name: kinds.setdefault(
                (d.chip, d.description, d.profile, d.library, self.factors.of_device(name), name in named and name),
                len(kinds),
            )
            for name, d in self.devices.items()
        }
        # The first devices of the replicas whose layout gives a microbatch_size.
        self._counting_samples: Collection[str] = ()
        if isinstance(job.layout, tuple):
            self._counting_samples = {each.stages[0].devices[0] for each in job.layout if each.microbatch_size}
        elif job.layout and job.layout.microbatch_size:
            self._counting_samples = self.devices
        self._asked_sharding = job.sharding
        self._room_for_mirrors = False
        self._linear_memory: dict[object, dict[object, LinearMemory]] = {}
        self._group_kinds: dict[Group, int] = {}
        self._kinds_of_groups: dict[object, int] = {}
        self._parts: dict[tuple[int, Precision, int], PartTimes] = {}
        self._measured: dict[tuple[int, Precision], list[LayerTiming]] = {}
        self._hops: dict[tuple[Group, Group], Transfer] = {}
        self._spreads: dict[tuple[Group, ...], Spread] = {}

    @property
    def sharding(self) -> Sharding:
        return "full" if self.job.sharding == "full" else "optimizer"

    def with_sharding(self, sharding: Sharding) -> CostModel:
        """The same model for a job with that key. The two share their caches."""
        return self._with_key(sharding)

    def _with_key(self, sharding: str) -> CostModel:
        other = copy.copy(self)
        other.job = self.job.model_copy(update={"sharding": sharding})
        return other

    def with_room_for_mirrors(self) -> CostModel:
        """The same model, in which each device also keeps a mirror as large as its own share."""
        other = copy.copy(self)
        other._room_for_mirrors = True
        return other

    def as_asked(self) -> CostModel:
        """Undoes ``with_sharding``."""
        return self if self.job.sharding == self._asked_sharding else self._with_key(self._asked_sharding)

    def with_factors(self, factors: Factors) -> CostModel:
        other = CostModel(self.job, self.shape, self.nodes, self.links, factors, self.timings)
        other._asked_sharding = self._asked_sharding
        return other

    def spread(self, groups: tuple[Group, ...]) -> Spread:
        if (spread := self._spreads.get(groups)) is None:
            spread = self._spreads[groups] = Spread(groups, self.devices, self.network)
        return spread

    def group_kind(self, group: Group) -> int:
        """Equal for groups of devices that cost the same as a stage."""
        if group not in self._group_kinds:
            traffic = self.network.all_reduce([self.devices[device] for device in group])
            key = (tuple(sorted(self.kind_of[device] for device in group)), traffic.seconds(0), traffic.seconds(1e9))
            self._group_kinds[group] = self._kinds_of_groups.setdefault(key, len(self._kinds_of_groups))
        return self._group_kinds[group]

    def hop(self, source: Group, target: Group) -> Transfer:
        if (hop := self._hops.get((source, target))) is None:
            ends = self.devices[source[0]], self.devices[target[0]]
            hop = self._hops[source, target] = self.network.between(*ends, min(len(source), len(target)))
        return hop

    def part_times(self, group: Group, precision: Precision, size: int) -> PartTimes:
        key = self.group_kind(group), precision, size
        if key not in self._parts:
            self._parts[key] = self._part_times(group, precision, size)
        return self._parts[key]

    def sample_seconds(self, group: Group, precision: Precision, size: int) -> float:
        """For the whole model on these devices, were memory no object."""
        return sum(self.part_times(group, precision, size).of_stage(self.layers, True, True, False)[:2]) / size

    def stage_times(self, replica: Replica, samples: int) -> list[StageTime]:
        """The trainer makes its micro-batches as equal as it can, so their mean size lies between two whole ones."""
        return self.microbatch_times(replica, max(1.0, samples / max(1, replica.microbatch_count(samples))))

    def microbatch_times(self, replica: Replica, size: float) -> list[StageTime]:
        smaller, excess, stages = int(size), size % 1, replica.stages
        wire = {ELEMENT_BYTES[stages[0].precision] if stage.precision == stages[0].precision else 4 for stage in stages}
        boundary_bytes = size * self.lengths.mean_tokens * (self.shape.hidden if self.shape else 0) * max(wire)
        times, last, known = [], len(stages) - 1, dict[object, Sequence[float]]()
        for position, stage in enumerate(stages):
            role = stage.layers, position == 0, position == last, stage.recompute
            key = self.group_kind(stage.devices), stage.precision, role
            if (seconds := known.get(key)) is None:  # A long pipeline has few kinds of stages.
                seconds = self.part_times(stage.devices, stage.precision, smaller).of_stage(*role)
                if excess:
                    larger = self.part_times(stage.devices, stage.precision, smaller + 1).of_stage(*role)
                    seconds = [low + (high - low) * excess for low, high in zip(seconds, larger, strict=True)]
                known[key] = seconds
            following = stages[position + 1 if position < last else 0]
            transfer = self.hop(stage.devices, following.devices).seconds(boundary_bytes) if last else 0.0
            times.append(StageTime(seconds[0], seconds[1], seconds[2], transfer))
        return times

    def pass_seconds(self, replica: Replica, samples: int, slowdowns: Sequence[float] | None = None) -> float:
        """The forward and backward pass over ``samples``. ``slowdowns`` multiply the stages' times."""
        if samples == 0:
            return 0.0
        times = self.stage_times(replica, samples)
        if slowdowns:
            pairs = zip(times, slowdowns, strict=True)
            times = [StageTime(t.forward * by, t.backward * by, t.tensor * by, t.transfer) for t, by in pairs]
        return pipeline_seconds(times, replica.microbatch_count(samples), replica.interleave)[0]

    def memory(self, replica: Replica, position: int, optimizer_fraction: float, mixed: bool = False) -> MemoryUse:
        """``mixed`` says that the plan has stages in several precisions."""
        if self.shape is None:
            return MemoryUse()
        return stage_memory(self.job, self.shape, self.stage_work(replica, position, optimizer_fraction, mixed))

    def memory_terms(self, replica: Replica, optimizer_fraction: float, mixed: bool) -> Iterator[tuple[Terms, Terms]]:
        """Each stage's, without and with recomputation."""
        assert self.shape is not None
        depth, count = len(replica.stages), self._most_microbatches(replica)
        common = self._most_microbatch_tokens(replica), self.sharding, mixed, self._room_for_mirrors
        known = self._linear_memory.setdefault(common, {})
        for position, stage in enumerate(replica.stages):
            memory_bytes = self.devices[stage.devices[0]].memory_bytes
            key = self.group_kind(stage.devices), memory_bytes, stage.precision, position == 0, position == depth - 1
            if (memory := known.get(key)) is None:
                memory = known[key] = LinearMemory(self.job, self.shape, self.stage_work(replica, position, 0, mixed))
            yield memory.terms(microbatches_in_flight(position, depth, count, replica.interleave), optimizer_fraction)

    def _most_microbatches(self, replica: Replica) -> int:
        """The samples of an adaptive plan may rise, so micro-batches count as full however few there are now."""
        samples = self.job.global_batch_size if self.job.layout is None else replica.samples
        return max(1, replica.microbatch_count(samples))

    def stage_work(self, replica: Replica, position: int, optimizer_fraction: float, mixed: bool = False) -> StageWork:
        stage, depth = replica.stages[position], len(replica.stages)
        measured = self._timings_of(stage.devices, stage.precision)[-1:]
        return StageWork(
            stage.layers,
            self._mean_layers(replica, position),
            position == 0,
            position == depth - 1,
            len(stage.devices),
            stage.precision,
            stage.recompute,
            self._most_microbatch_tokens(replica),
            self.lengths.most_tokens,
            self.devices[stage.devices[0]].chip == "cpu",
            microbatches_in_flight(position, depth, self._most_microbatches(replica), replica.interleave),
            optimizer_fraction,
            self.sharding,
            mixed and self.sharding == "full",
            self._room_for_mirrors,
            runtime_bytes(self.devices[stage.devices[0]]),
            attention_kernels(self.devices[stage.devices[0]], stage.precision),
            *(
                size and size / (each.microbatch_size * each.sequence_length)
                for each in measured
                for size in (each.layer_activation_bytes, each.head_activation_bytes)
            ),
        )

    def _mean_layers(self, replica: Replica, position: int) -> float:
        if self.shape is None or self.shape.is_uniform:
            return replica.stages[position].layers
        return sum(self.shape.weight_in_layers(span) for at, span in replica.chunks() if at == position)

    def trained_elements(self, replica: Replica, position: int) -> float:
        """Of one of the stage's devices; 1 for a model of unknown size."""
        if self.shape is None:
            return 1.0
        layers, degree = self._mean_layers(replica, position), len(replica.stages[position].devices)
        first, last = position == 0, position == len(replica.stages) - 1
        return stage_weights(self.job, self.shape, layers, degree, first=first, last=last).trained

    def fixes_microbatch(self, replica: Replica) -> bool:
        """Whether the job gives the replica's ``microbatch_size``."""
        return bool(self.job.microbatch_size) or replica.stages[0].devices[0] in self._counting_samples

    def microbatch_tokens(self, replica: Replica) -> int:
        """The limit that stands for the replica's ``microbatch_size``; 0 where the job itself counts samples."""
        if self.shape is None or self.fixes_microbatch(replica):
            return 0
        return math.ceil(replica.microbatch_size * self.lengths.mean_tokens)

    def _most_microbatch_tokens(self, replica: Replica) -> int:
        longest = self.lengths.most_tokens
        limit = self.microbatch_tokens(replica) or replica.microbatch_size * longest
        return min(max(limit, longest), self.job.global_batch_size * longest)

    def sample_cost(self, device: Device, precision: Precision) -> SampleCost | None:
        """How a sample's time on ``device`` grows with its tokens, their square and its targets."""
        if self.shape is None:
            return None
        factors, weights = self.factors.of_chip(device, precision), (1, self.layers, 1)

        def seconds(lengths: Lengths) -> float:
            """For one more sample in a micro-batch that is large enough to hide the starting of kernels."""
            few, more = (self.static_by_class(device, precision, size, 1, lengths) for size in (1024, 1025))
            extra = (np.array(more) - np.array(few)).sum(axis=1)
            return float(np.dot(weights, extra @ factors))

        short, long = (seconds(_of_one_length(tokens, targets=0)) for tokens in (256, 512))
        per_squared_token = max(0.0, long - 2 * short) / (2 * 256**2)
        per_token = short / 256 - per_squared_token * 256
        per_target = (seconds(_of_one_length(256, targets=256)) - short) / 256
        typical = seconds(self.lengths)
        return SampleCost(per_token / typical, per_squared_token / typical, per_target / typical)

    def source(self, group: Group, precision: Precision) -> Source:
        device = self.devices[group[0]]
        if self._timings_of(group, precision):
            return "profiled"
        if self.shape and chip_key(device, precision) in self.factors.chips:
            return "learnt"
        return device.profile.source if device.profile else "assumed"

    def fuses(self, device: Device) -> bool:
        """Whether norms, rotations and gates are priced as one kernel each.

        They are under ``compile``, and in all the published runs that datasheets were checked against. The range of
        a prediction allows for an uncompiled job on such chips.
        """
        described = self.datasheets_fuse and device.profile is not None and device.profile.source == "datasheet"
        return device.chip != "cpu" and (self.job.compile or described)

    def static_by_class(
        self, device: Device, precision: Precision, size: int, degree: int, lengths: Lengths | None = None
    ) -> list[list[ByClass]]:
        """For the embedding, a layer and the head: forward and backward seconds by operator class, without factors."""
        assert device.profile is not None
        profile, accelerator = device.profile, device.chip != "cpu"
        flops_per_second = profile.flops_per_second
        if precision == "fp32" and len(device.native_precisions) > 1:
            flops_per_second *= profile.fp32_share or 1 / FP32_SLOWDOWN
        elif precision == "bf16":
            flops_per_second = profile.bf16_flops_per_second or flops_per_second
        rates = Rates(flops_per_second, profile.memory_bytes_per_second, profile.kernel_seconds, accelerator)
        if self.shape is None:
            parts = [[], [operators.Operator("matmul", size * NOMINAL_SAMPLE_FLOPS / 3, 0)], []]
        else:
            kernels = attention_kernels(device, precision)
            work = MicrobatchSpec(
                self.shape,
                lengths or self.lengths,
                size,
                degree,
                ELEMENT_BYTES[precision],
                frozen=bool(self.job.lora),
                attention=kernels,
                lora_rank=self.job.lora.rank if self.job.lora else 0,
                base_bits=base_bits(self.job, self.shape),
                fused=self.fuses(device),
                tile_rows=TILE_ROWS if accelerator else 1,
                attention_speed=(kernels.varlen and profile.attention_share) or operators.FUSED_ATTENTION_SHARE,
            )
            makers = operators.embedding_operators, operators.layer_operators, operators.head_operators
            parts = [list(make(work)) for make in makers]
        return [list(operators.seconds_by_class(part, rates)) for part in parts]

    def _part_times(self, group: Group, precision: Precision, size: int) -> PartTimes:
        members = [self.devices[device] for device in group]
        if measured := self._timings_of(group, precision):
            slowdown = max(map(self.factors.of_device, group))
            full_rows = size * self.lengths.mean_tokens / self.job.sequence_length
            scales = slowdown, slowdown, slowdown * self.lengths.mean_targets / self.lengths.mean_tokens
            pairs = zip(_interpolated(measured, full_rows), scales, strict=True)
            return PartTimes(*((f * scale, b * scale) for (f, b), scale in pairs))
        slowest = [(0.0, 0.0)] * 3
        for device in {self.kind_of[device.id]: device for device in members}.values():
            chip = self.factors.of_chip(device, precision) if self.shape else (1.0,) * len(OPERATOR_CLASSES)
            factors = [factor * self.factors.of_device(device.id) for factor in chip]
            for index, part in enumerate(self.static_by_class(device, precision, size, len(group))):
                forward, backward = (math.fsum(map(operator.mul, seconds, factors)) for seconds in part)
                slowest[index] = max(slowest[index][0], forward), max(slowest[index][1], backward)
        hidden_bytes = size * self.lengths.mean_tokens * (self.shape.hidden if self.shape else 0)
        one = self.network.all_reduce(members).seconds(hidden_bytes * ELEMENT_BYTES[precision])
        sums = ((1, 0), (2, 2), (0, 1))  # How often the embedding, a layer and the head sum, forward and backward.
        embedding, layer, head = ((f + m * one, b + n * one) for (f, b), (m, n) in zip(slowest, sums, strict=True))
        return PartTimes(embedding, layer, head, (2 * one, 2 * one))

    def _timings_of(self, group: Group, precision: Precision) -> list[LayerTiming]:
        """By rising micro-batch size. Those that name the device come before those for its chip."""
        if not self.timings:
            return []
        key = self.group_kind(group), precision
        if key not in self._measured:
            chips = {self.devices[device].chip for device in group}
            found = [
                t for t in self.timings if ({t.chip}, t.precision, t.tensor_degree) == (chips, precision, len(group))
            ]
            found = [t for t in found if group[0] in t.devices] or [t for t in found if not t.devices]
            self._measured[key] = [t for _, t in sorted({t.microbatch_size: t for t in found}.items())]
        return self._measured[key]


def _of_one_length(tokens: int, *, targets: int) -> Lengths:
    return Lengths(mean_tokens=tokens, mean_squared_tokens=tokens**2, mean_targets=targets, most_tokens=tokens)


def _interpolated(timings: Sequence[LayerTiming], size: float) -> list[Pair]:
    """On the line between the two nearest measured sizes, or in proportion to the nearest if there is only one."""
    below = next((each for each in reversed(timings) if each.microbatch_size <= size), timings[0])
    above = next((each for each in timings if each.microbatch_size >= size), timings[-1])
    if below is above:
        low, high = size / below.microbatch_size, 0.0
    else:
        high = (size - below.microbatch_size) / (above.microbatch_size - below.microbatch_size)
        low = 1 - high
    parts = (
        (getattr(below, name), getattr(above, name)) for name in ("embedding_seconds", "layer_seconds", "head_seconds")
    )
    return [(low * a[0] + high * b[0], low * a[1] + high * b[1]) for a, b in parts]
