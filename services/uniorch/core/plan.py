"""A plan: replicas of the model, each a pipeline of stages on devices. It is not a mesh, since chips are unequal."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from uniorch.core.cluster import Device, Source
from uniorch.core.job import Precision, Recovery, Sharding


def loss_chunk_tokens(*, on_cpu: bool) -> int:
    """How many targets have their logits in memory at once. With fewer, the head's weights are read too often."""
    return 256 if on_cpu else 2048


@dataclass(frozen=True)
class Stage:
    """Consecutive layers on one device, or on several in tensor parallel.

    ``memory_bytes`` is the estimated peak of each device. The replicas that hold a weight divide its optimizer state
    in proportion to their stages' ``optimizer_share``. The seconds are predicted for one micro-batch from ``source``.
    """

    layers: int
    devices: tuple[str, ...]
    memory_bytes: int = 0
    precision: Precision = "fp32"
    recompute: bool = False
    optimizer_share: float = 1.0
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    transfer_seconds: float = 0.0
    source: Source = "assumed"


class Pass(NamedTuple):
    """One micro-batch's way through one of a stage's chunks, in one direction."""

    backward: bool
    chunk: int
    microbatch: int


@dataclass(frozen=True)
class ForwardOnly:
    """How a replica does inference. ``in_flight`` micro-batches pass through it, whose rows share ``cache_tokens``.

    On its slowest stage, one is predicted to take ``pass_seconds``, and more for each token that is read or new.
    """

    in_flight: int
    cache_tokens: int
    pass_seconds: float
    read_token_seconds: float
    new_token_seconds: float

    def seconds(self, read_tokens: float, new_tokens: float, passes: float) -> float:
        return passes * self.pass_seconds + read_tokens * self.read_token_seconds + new_tokens * self.new_token_seconds


@dataclass(frozen=True)
class Replica:
    """One copy of the model, as a pipeline of stages, and its share of the batch in samples of typical length.

    With ``interleave`` above 1, each stage's layers are that many chunks, dealt to the stages in turn. A micro-batch
    holds up to ``microbatch_tokens``, which is ``microbatch_size`` typical samples; with 0, up to that many samples.
    In inference it has up to ``microbatch_size`` rows, and reads up to ``microbatch_tokens`` unless one row has more.
    """

    samples: int
    stages: tuple[Stage, ...]
    microbatch_size: int = 1
    interleave: int = 1
    microbatch_tokens: int = 0
    forward_only: ForwardOnly | None = None

    @property
    def devices(self) -> list[str]:
        return [device for stage in self.stages for device in stage.devices]

    def chunks(self) -> list[tuple[int, range]]:
        """The stage and the layers of each chunk, in the model's order."""
        chunks, start = [], 0
        for turn in range(self.interleave):
            for index, stage in enumerate(self.stages):
                size = stage.layers // self.interleave + (turn < stage.layers % self.interleave)
                chunks.append((index, range(start, start + size)))
                start += size
        return chunks

    def microbatch_count(self, samples: int) -> int:
        """How many micro-batches run for ``samples``."""
        return self.whole_rounds(-(-samples // self.microbatch_size))

    def passes(self, position: int, microbatches: int) -> list[Pass]:
        """What the stage at ``position`` runs, in the order of torch's 1F1B schedules, or of GPipe for too few."""
        depth, interleave = len(self.stages), self.interleave
        if interleave > 1:
            per_round = microbatches // max(1, microbatches // depth)
            ahead = (interleave - 1) * per_round + 2 * (depth - 1 - position)
        else:
            per_round = microbatches
            ahead = depth - 1 - position if microbatches >= depth else microbatches

        def nth(index: int, *, backward: bool) -> Pass:
            round_number, within = divmod(index, per_round * interleave)
            turn, offset = divmod(within, per_round)
            return Pass(backward, interleave - 1 - turn if backward else turn, round_number * per_round + offset)

        total, passes = microbatches * interleave, []
        for index in range(total + ahead):
            if index < total:
                passes.append(nth(index, backward=False))
            if index >= ahead:
                passes.append(nth(index - ahead, backward=True))
        return passes

    def whole_rounds(self, count: int) -> int:
        """At least ``count`` micro-batches: torch's interleaved schedule needs equal rounds of them."""
        while self.interleave > 1 and count % max(1, count // len(self.stages)):
            count += 1
        return count


@dataclass(frozen=True)
class LeftOut:
    device: str
    reason: str


@dataclass(frozen=True)
class StepBreakdown:
    """Where a step's time goes, as the stage that sets the pace sees it."""

    compute_seconds: float = 0.0
    tensor_parallel_seconds: float = 0.0
    transfer_seconds: float = 0.0
    bubble_seconds: float = 0.0
    gradient_seconds: float = 0.0
    update_seconds: float = 0.0
    straggler_seconds: float = 0.0
    mirror_seconds: float = 0.0

    @property
    def total_seconds(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Alternative:
    name: str
    step_seconds: float


@dataclass(frozen=True)
class Affinity:
    """A chip's speed on each part of the model, as a fraction of the best chip's on that part."""

    chip: str
    embedding: float
    layer: float
    head: float


@dataclass(frozen=True)
class SampleCost:
    """What a sample costs, as a multiple of the typical one that was planned for. Attention costs the square."""

    per_token: float = 0.0
    per_squared_token: float = 0.0
    per_target: float = 0.0

    def of(self, tokens: Any, targets: Any) -> Any:
        """Takes numbers, or arrays of them."""
        return (self.per_token + self.per_squared_token * tokens) * tokens + self.per_target * targets


@dataclass(frozen=True)
class ModelSize:
    """A token meets the ``active_parameters``. ``estimate`` says why the counts are only estimates, if they are.

    ``base_bits`` is 0 unless the frozen weights are held quantized.
    """

    parameters: int
    active_parameters: int
    trained_parameters: int
    estimate: str = ""
    base_bits: int = 0


@dataclass(frozen=True)
class Doubt:
    """One reason why a prediction may be off, and what would remove it."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Uncertainty:
    """The range in which a step's time is expected, with the ``doubts`` behind it, the largest first."""

    low_seconds: float
    high_seconds: float
    doubts: tuple[Doubt, ...] = ()


@dataclass(frozen=True)
class RecoveryChoice:
    """Why a plan has its ``recovery``, and what its mirrors cost.

    The bytes are those of the device that keeps the most for others, and of the one that sends its mirror the most in
    a step. ``checkpoint_step_seconds`` is the step under ``recovery: checkpoint``. All are 0 without mirrors.
    """

    reason: str
    memory_bytes: int = 0
    traffic_bytes: int = 0
    checkpoint_step_seconds: float = 0.0


@dataclass(frozen=True)
class Plan:
    """Where and how a job runs, and what that is predicted to take.

    ``devices`` is in rank order. An ``adaptive`` plan's samples and layers follow the live timings. ``in_bf16`` is
    the same job with ``precision: bf16``, where it runs in fp32 on CPUs that have that type. With ``sharding`` full,
    the stages' ``optimizer_share`` divides weights and gradients too.

    With ``recovery`` peers, ``mirrors[rank]`` is the rank that keeps a copy of the master weights and moments that
    ``rank`` owns. It need not hold those layers, and a rank may keep the copies of several ranks, or of none. With
    ``recovery`` checkpoint, ``mirrors`` is empty.
    """

    replicas: tuple[Replica, ...]
    devices: tuple[Device, ...]
    step_seconds: float = 0.0
    tokens_per_second: float = 0.0
    adaptive: bool = False
    left_out: tuple[LeftOut, ...] = ()
    breakdown: StepBreakdown = field(default_factory=StepBreakdown)
    best_single_type: Alternative | None = None
    even_split: Alternative | None = None
    affinities: tuple[Affinity, ...] = ()
    network_source: Source | None = None
    sample_cost: SampleCost | None = None
    in_bf16: Alternative | None = None
    sharding: Sharding = "optimizer"
    model: ModelSize | None = None
    uncertainty: Uncertainty | None = None
    recovery: Recovery = "checkpoint"
    mirrors: tuple[int, ...] = ()
    recovery_choice: RecoveryChoice | None = None

    @property
    def samples(self) -> tuple[int, ...]:
        return tuple(replica.samples for replica in self.replicas)

    @property
    def ranks(self) -> dict[str, int]:
        return {device.id: rank for rank, device in enumerate(self.devices)}

    def with_samples(self, samples: tuple[int, ...]) -> Plan:
        pairs = zip(self.replicas, samples, strict=True)
        return replace(self, replicas=tuple(replace(replica, samples=count) for replica, count in pairs))
