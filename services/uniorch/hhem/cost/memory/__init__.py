"""The peak memory of one device of a stage."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from uniorch.core.cluster import Device
from uniorch.core.data_plane.kernels import ASSUMED_ATTENTION, AttentionKernels
from uniorch.core.data_plane.mirrors import kept_bytes
from uniorch.core.data_plane.transfers import SENDS_IN_FLIGHT, gathered_elements
from uniorch.core.job import Job, Precision, Sharding
from uniorch.core.plan import loss_chunk_tokens
from uniorch.hhem.cost.memory.weights import (
    base_bits,
    held_bytes,
    optimizer_moments,
    part_weights,
    stage_weights,
    table_degree,
    trained_parameters,
)
from uniorch.hhem.cost.model_shape import ModelShape
from uniorch.hhem.cost.operators import attention_saved_bytes

__all__ = [
    "ELEMENT_BYTES",
    "LinearMemory",
    "MemoryUse",
    "StageWork",
    "Terms",
    "base_bits",
    "layer_activation_bytes",
    "microbatches_in_flight",
    "optimizer_moments",
    "runtime_bytes",
    "stage_memory",
    "trained_parameters",
]

ELEMENT_BYTES: dict[Precision, int] = {"fp32": 4, "bf16": 2, "fp16": 2}
# Python, torch and transformers in a CPU worker; or the vendor's context, workspaces and collective buffers.
CPU_RUNTIME_BYTES = 400 << 20
ACCELERATOR_RUNTIME_BYTES = 4 << 30
# Workspaces grow with the card, from this much and by this part of its memory.
BASE_RUNTIME_BYTES, RUNTIME_GROWTH = 5 << 29, 1 / 64
# A small card or a MIG instance has fewer peers to keep buffers for.
MAX_RUNTIME_SHARE = 0.25
# By the devices' library: a part of the runtime that is the driver's, where the memory on offer already lacks it.
WITHHELD_BYTES = {"hccl": 1 << 30}
# An allocator holds this much more than the tensors that come and go.
ALLOCATOR_SLACK = 0.15
# Saved activations are freed in the reverse of their order, which leaves an accelerator's allocator fewer holes.
SAVED_SLACK = 0.06
# A chunk's logits in fp32, which become their own gradient, and a copy in the head's type or for the slope of a cap.
LOGIT_BYTES = 8


class StageWork(NamedTuple):
    """What one device of a stage does. It owns ``optimizer_fraction`` of its weights' state.

    A micro-batch has at most ``microbatch_tokens``, in samples of at most ``sample_tokens``. The stage's ``layers``
    weigh as much as ``mean_layers`` of the model's mean. With ``mixed_precisions``, other replicas have another type.
    A ``mirroring`` device keeps as much for another as it owns itself.
    """

    layers: int
    mean_layers: float
    first: bool
    last: bool
    degree: int
    precision: Precision
    recompute: bool
    microbatch_tokens: int
    sample_tokens: int
    on_cpu: bool
    in_flight: float
    optimizer_fraction: float
    sharding: Sharding
    mixed_precisions: bool
    mirroring: bool
    runtime_bytes: int
    attention: AttentionKernels
    # For one token, where they were measured.
    layer_activation_bytes: float | None = None
    head_activation_bytes: float | None = None


@dataclass(frozen=True)
class MemoryUse:
    weight_bytes: float = 0
    gradient_bytes: float = 0
    optimizer_bytes: float = 0
    mirror_bytes: float = 0
    activation_bytes: float = 0
    logit_bytes: float = 0
    runtime_bytes: float = 0

    @property
    def total_bytes(self) -> int:
        return int(sum(vars(self).values()))


def runtime_bytes(device: Device) -> int:
    if device.chip == "cpu":
        return CPU_RUNTIME_BYTES
    usual = min(ACCELERATOR_RUNTIME_BYTES, BASE_RUNTIME_BYTES + RUNTIME_GROWTH * device.memory_bytes)
    return int(min(usual - WITHHELD_BYTES.get(device.library, 0), MAX_RUNTIME_SHARE * device.memory_bytes))


def microbatches_in_flight(position: int, stages: int, microbatches: int, interleave: int) -> float:
    """How many micro-batches' activations the stage at ``position`` holds at once under a 1F1B schedule."""
    if interleave == 1:
        return min(microbatches, stages - position)
    per_round = microbatches // max(1, microbatches // stages)
    return min(microbatches, ((interleave - 1) * per_round + 2 * (stages - 1 - position) + 1) / interleave)


def _keeps_master(job: Job, element: int) -> bool:
    """Weights in fp32 are their own master, unless another replica cuts them by another tensor degree."""
    if element < 4:
        return True
    replicas = job.layout if isinstance(job.layout, tuple) and len(job.layout) > 1 else ()
    return len({len(stage.devices) for replica in replicas for stage in replica.stages}) > 1


def layer_activation_bytes(
    shape: ModelShape, sequence_length: int, element: int, degree: int, kernels: AttentionKernels = ASSUMED_ATTENTION
) -> float:
    """What Hugging Face's layer saves for the backward pass, per sample."""
    norms = 2 * shape.hidden * (4 + 2 * element if shape.gated_mlp else 2 * element + 1)
    attention = shape.attention_share * attention_saved_bytes(shape, kernels, sequence_length, element, degree)
    mlp = shape.saved_mlp_tensors * shape.active_ffn * element
    routed = 2 * shape.routed_copies * shape.hidden * element  # Each expert's copy of its input, and its output.
    return sequence_length * (norms + attention + mlp / degree + routed)


def stage_memory(job: Job, shape: ModelShape, work: StageWork) -> MemoryUse:
    """Linear in the layers, the micro-batches in flight and the owned fraction, which the planner relies on."""
    element, tokens, length = ELEMENT_BYTES[work.precision], work.microbatch_tokens, work.sample_tokens
    layer = tokens * (
        work.layer_activation_bytes
        or layer_activation_bytes(shape, length, element, work.degree, work.attention) / length
    )
    columns = shape.vocabulary / table_degree(shape, work.degree)
    chunk = min(tokens, loss_chunk_tokens(on_cpu=work.on_cpu)) * columns * LOGIT_BYTES
    head = tokens * work.head_activation_bytes if work.head_activation_bytes else chunk
    boundary = tokens * shape.hidden * element
    kept = work.in_flight * (work.layers * (boundary if work.recompute else layer) + boundary * (not work.last))
    travelling = 0 if work.first and work.last else SENDS_IN_FLIGHT * boundary
    activations, logits = kept + travelling + layer * work.recompute, work.last * head
    slack = ALLOCATOR_SLACK * (travelling + layer + logits) + (ALLOCATOR_SLACK if work.on_cpu else SAVED_SLACK) * kept
    state = _sharded_state(job, shape, work) if work.sharding == "full" else _replicated_state(job, shape, work)
    return MemoryUse(
        weight_bytes=state.weight_bytes + _dequantized_bytes(job, shape, work),
        gradient_bytes=state.gradient_bytes + _table_gradient_bytes(job, shape, work, layer),
        optimizer_bytes=state.optimizer_bytes,
        mirror_bytes=_mirror_bytes(job, shape, work) if work.mirroring else 0,
        activation_bytes=activations,
        logit_bytes=logits,
        runtime_bytes=work.runtime_bytes + slack,
    )


class Terms(NamedTuple):
    """A stage's bytes: ``fixed``, the weights and their state for each mean layer, and each layer's activations."""

    fixed: float
    state: float
    activations: float

    def most_layers(self, budget_bytes: float) -> int:
        return int((budget_bytes - self.fixed) / (self.state + self.activations)) if budget_bytes > self.fixed else 0


class LinearMemory:
    """``stage_memory`` for any layers, recomputation, micro-batches in flight and owned fraction, at little cost."""

    def __init__(self, job: Job, shape: ModelShape, work: StageWork) -> None:
        def total(layers: int, in_flight: int, recompute: bool = False, fraction: float = 0) -> float:
            sized = work._replace(layers=layers, mean_layers=layers, in_flight=in_flight)
            use = stage_memory(job, shape, sized._replace(recompute=recompute, optimizer_fraction=fraction))
            return math.fsum(vars(use).values())

        self._slopes = []
        for recompute in (False, True):
            none, flight, layer, both = (total(layers, count, recompute) for layers in (0, 1) for count in (0, 1))
            self._slopes.append((none, flight - none, layer - none, both - flight - layer + none))
        self._owned_ends = total(0, 0, fraction=1) - total(0, 0)
        self._owned_layer = total(1, 0, fraction=1) - total(1, 0) - self._owned_ends

    def terms(self, in_flight: float, fraction: float) -> tuple[Terms, Terms]:
        """Without and with recomputation."""
        ends, layer = fraction * self._owned_ends, fraction * self._owned_layer
        (fixed, per_flight, state, saved), (fixed_again, per_flight_again, state_again, saved_again) = self._slopes
        return (
            Terms(fixed + ends + in_flight * per_flight, state + layer, in_flight * saved),
            Terms(fixed_again + ends + in_flight * per_flight_again, state_again + layer, in_flight * saved_again),
        )


def _replicated_state(job: Job, shape: ModelShape, work: StageWork) -> MemoryUse:
    element = ELEMENT_BYTES[work.precision]
    held = stage_weights(job, shape, work.mean_layers, work.degree, first=work.first, last=work.last)
    copies = optimizer_moments(job) + _keeps_master(job, element)
    return MemoryUse(
        weight_bytes=held.trained * element + held_bytes(job, shape, held, element),
        gradient_bytes=held.trained * 4,
        optimizer_bytes=held.trained * work.optimizer_fraction * 4 * copies,
    )


def _sharded_state(job: Job, shape: ModelShape, work: StageWork) -> MemoryUse:
    """The owned part, of which trained weights exist only in fp32, and the few units that are whole at any time."""
    element, fraction = ELEMENT_BYTES[work.precision], work.optimizer_fraction
    held = stage_weights(job, shape, work.mean_layers, work.degree, first=work.first, last=work.last)
    frozen = held_bytes(job, shape, held, 4 if work.mixed_precisions else element)
    layer = part_weights(job, shape, shape.heaviest_layer, work.degree)
    elements = max(1.0, sum(layer))
    layer_bytes = layer.trained * element + held_bytes(job, shape, layer, element)
    table = max(work.first, work.last) * shape.embedding_parameters / table_degree(shape, work.degree)
    staying = table if shape.tied and work.first != work.last else 0  # A pipeline keeps a tied table whole.
    passing, hides = table - staying, not work.on_cpu
    weights, _ = gathered_elements(shape.layers, elements, passing * element * elements / layer_bytes, hides=hides)
    _, gradients = gathered_elements(shape.layers, elements, 0 if job.lora else passing, hides=hides)
    whole_gradients = gradients * layer.trained / elements + (0 if job.lora else staying)
    return MemoryUse(
        weight_bytes=fraction * (held.trained * 4 + frozen) + weights / elements * layer_bytes + staying * element,
        gradient_bytes=4 * (fraction * held.trained + whole_gradients),
        optimizer_bytes=fraction * held.trained * 4 * optimizer_moments(job),
    )


def _mirror_bytes(job: Job, shape: ModelShape, work: StageWork) -> float:
    held = stage_weights(job, shape, work.mean_layers, work.degree, first=work.first, last=work.last)
    return kept_bytes(held.trained * work.optimizer_fraction, optimizer_moments(job))


def _table_gradient_bytes(job: Job, shape: ModelShape, work: StageWork, layer_bytes: float) -> float:
    """Autograd makes a table's gradient whole before adding it to the sum.

    That of the head lies beside all activations. The token table's comes when those of a layer at least are gone.
    """
    if job.lora:
        return 0
    one = shape.embedding_parameters / table_degree(shape, work.degree) * ELEMENT_BYTES[work.precision]
    at_entry = work.first * (one * (1 + (shape.tied and work.last)) - layer_bytes)
    return max(work.last * one, at_entry, 0)


def _dequantized_bytes(job: Job, shape: ModelShape, work: StageWork) -> float:
    """One quantized weight at a time is unpacked, to be multiplied by."""
    if not base_bits(job, shape):
        return 0
    largest = max((each.parameters for each, _ in shape.projections if each.quantizable), default=0)
    return largest * ELEMENT_BYTES[work.precision] / work.degree
