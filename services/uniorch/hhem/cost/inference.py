"""The time and memory of forward passes: those that read prompts, and those that add a token to each row."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from uniorch.core.cluster import Device
from uniorch.core.job import Lengths, Precision
from uniorch.core.job_keys.inference import MEAN_RESERVE, reserved_tokens
from uniorch.core.plan import loss_chunk_tokens
from uniorch.hhem.cost.memory import ALLOCATOR_SLACK, ELEMENT_BYTES, LOGIT_BYTES, layer_activation_bytes, runtime_bytes
from uniorch.hhem.cost.memory.weights import held_bytes, stage_weights
from uniorch.hhem.cost.model import CostModel, Group

# Beyond this many rows in a micro-batch, and this many tokens read at once, a device gains little.
CPU_ROWS, ACCELERATOR_ROWS = 128, 256
CPU_READ_TOKENS, ACCELERATOR_READ_TOKENS = 512, 4096
# A CPU's profiled bandwidth is that of its caches. To fetch weights from memory takes it as long as so many rows do.
CPU_FETCH_ROWS = 32


class Place(NamedTuple):
    """The devices of a stage."""

    devices: Group
    precision: Precision


class PassTime(NamedTuple):
    """A pass takes ``fixed`` seconds, mostly to read the weights, and more for each token that is read or new."""

    fixed: float
    read: float
    new: float


class InferenceCost:
    """For the ``count`` rows of a job of inference, each of which is taken to run to its ``new_tokens``.

    A pass that adds tokens reads all weights and each row's keys and values for little arithmetic, so the memory's
    bandwidth sets its pace.
    """

    def __init__(self, cost: CostModel) -> None:
        job = cost.job
        assert job.inference is not None
        self.cost, self.shape, self.job, self._asked = cost, cost.shape, job, job.inference
        self.new_tokens, self.lengths = job.inference.new_tokens, cost.lengths
        self.count = 1 if job.inference.prompt is not None else cost.lengths.samples or job.steps
        reading = cost.lengths.model_copy(update={"mean_targets": 1}) if self.new_tokens else cost.lengths
        one_token = Lengths(mean_tokens=1, mean_squared_tokens=1, mean_targets=1, most_tokens=1)
        self._reading, self._adding = (
            CostModel(job.model_copy(update={"lengths": each}), cost.shape, cost.nodes, cost.links, cost.factors)
            for each in (reading, one_token)
        )
        self._parts: dict[tuple[int, Precision], list[PassTime]] = {}
        self._sharers = Counter[str]()

    def among(self, devices: Iterable[str]) -> InferenceCost:
        """The same model, in which these devices divide each memory that they share in equal parts."""
        other = copy.copy(self)
        other._sharers = Counter(self.cost.devices[device].memory_pool for device in devices)
        return other

    def most_rows(self, group: Group) -> int:
        return self._asked.batch_size or (CPU_ROWS if self._is_cpu(group) else ACCELERATOR_ROWS)

    def most_read_tokens(self, group: Group) -> int:
        return CPU_READ_TOKENS if self._is_cpu(group) else ACCELERATOR_READ_TOKENS

    def cache_tokens(self, rows: int) -> int:
        """For so many typical rows, or for the longest alone."""
        if not self.new_tokens:
            return 0
        typical, longest = (each + self.new_tokens for each in (self.lengths.mean_tokens, self.lengths.most_tokens))
        return max(round(rows * max(reserved_tokens(1), typical * MEAN_RESERVE)), reserved_tokens(longest))

    def pass_time(self, place: Place, layers: float, *, first: bool, last: bool) -> PassTime:
        parts, counts = self._part_times(place), (first, layers, last)
        return PassTime(*(sum(map(operator.mul, column, counts)) for column in zip(*parts, strict=True)))

    def row_seconds(self, time: PassTime, rows: float, read_tokens: int) -> float:
        """What one row takes of a stage, in micro-batches of ``rows``."""
        tokens = self.lengths.mean_tokens
        passes = self.new_tokens / rows if self.new_tokens else max(1 / rows, min(1.0, tokens / read_tokens))
        return passes * time.fixed + tokens * time.read + self.new_tokens * time.new

    def memory_bytes(self, place: Place, layers: range, cache_tokens: int, rows: int, read_tokens: int) -> int:
        """Of each of the stage's devices."""
        if (shape := self.shape) is None:
            return 0
        element, degree, last = ELEMENT_BYTES[place.precision], len(place.devices), layers.stop == shape.layers
        weights = stage_weights(
            self.job, shape, shape.weight_in_layers(layers), degree, first=not layers.start, last=last
        )
        held = held_bytes(self.job, shape, weights, element) + weights.trained * element
        cache = cache_tokens * self._cached_elements(layers, degree) * element
        longest = self.lengths.most_tokens + self.new_tokens  # A row that has yielded its place is read again.
        tokens = min(rows * longest, max(read_tokens, longest) + rows * bool(self.new_tokens))
        activations = tokens * layer_activation_bytes(shape, longest, element, degree) / longest
        scored = rows if self.new_tokens else min(tokens, loss_chunk_tokens(on_cpu=self._is_cpu(place.devices)))
        logits = scored * shape.vocabulary * LOGIT_BYTES if last else 0
        runtime = runtime_bytes(self.cost.devices[place.devices[0]])
        return int(runtime + held + (cache + activations + logits) * (1 + ALLOCATOR_SLACK))

    def room_bytes(self, place: Place) -> int:
        def room(device: Device) -> int:
            sharers = self._sharers[device.memory_pool] if device.memory_pool else 1
            return min(device.memory_bytes, (device.pool_bytes or device.memory_bytes) // max(1, sharers))

        return min(room(self.cost.devices[device]) for device in place.devices)

    def hop_seconds(self, source: Place, target: Place, tokens: float) -> float:
        hidden_bytes = tokens * (self.shape.hidden if self.shape else 0) * ELEMENT_BYTES[source.precision]
        return self.cost.hop(source.devices, target.devices).seconds(hidden_bytes)

    def _is_cpu(self, group: Group) -> bool:
        return self.cost.devices[group[0]].chip == "cpu"

    def _cached_elements(self, layers: range, degree: int) -> float:
        """For each token, on one device. A layer with a sliding window keeps all of them too."""
        attentions = (self.shape.parts[layer].attention for layer in layers if self.shape)
        return sum(max(1, a.kv_heads / degree) * (a.head_size + a.value_head_size) for a in attentions if a)

    def _part_times(self, place: Place) -> list[PassTime]:
        """Of the embedding, a mean layer and the head: the line through a pass of one row and a full one."""
        key = self.cost.group_kind(place.devices), place.precision
        if key not in self._parts:
            rows, tokens = max(2, self.most_rows(place.devices)), self.lengths.mean_tokens
            samples = max(1, round(self.most_read_tokens(place.devices) / tokens))
            passes = self._adding.part_times(*place, 1), self._adding.part_times(*place, rows)
            parts = []
            for index, (read, _) in enumerate(self._reading.part_times(*place, samples)[:3]):
                one, full = (each[index][0] for each in passes)
                new = max(0.0, full - one) / (rows - 1)
                profiled = max(0.0, one - new)
                fixed = max(profiled, CPU_FETCH_ROWS * new) if self._is_cpu(place.devices) else profiled
                cached = self._cache_read_seconds(place) if index == 1 else 0.0
                parts.append(PassTime(fixed, max(0.0, read - profiled) / (samples * tokens), new + cached))
            self._parts[key] = parts
        return self._parts[key]

    def _cache_read_seconds(self, place: Place) -> float:
        """For one new token in a mean layer."""
        profiles = [self.cost.devices[device].profile for device in place.devices]
        elements = self._cached_elements(range(self.cost.layers), len(place.devices)) / self.cost.layers
        moved_bytes = (self.lengths.mean_tokens + self.new_tokens / 2) * elements * ELEMENT_BYTES[place.precision]
        return moved_bytes / min(each.memory_bytes_per_second for each in profiles if each)
