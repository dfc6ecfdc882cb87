"""What a mirror is sent and what it keeps, under ``recovery: peers``.

An owner sends the summed gradients of its part, point to point, before the step commits. The mirror applies the same
update to a copy of the master weights and moments, once its own new weights are on their way. Frozen weights have no
mirror, since they can be read again.
"""

from __future__ import annotations

from uniorch.core.cluster import Device
from uniorch.core.data_plane.kernels import has_fused_optimizer
from uniorch.core.data_plane.transfers import is_native
from uniorch.core.job import Sharding
from uniorch.core.plan import Plan

# Gradients, master weights and moments are all in fp32.
STATE_ELEMENT_BYTES = 4


def sent_bytes(elements: float) -> float:
    """In each step, for so many owned elements."""
    return STATE_ELEMENT_BYTES * elements


def state_bytes(elements: float, moments: int) -> float:
    """The master weights and moments, which are what a handover moves."""
    return STATE_ELEMENT_BYTES * elements * (1 + moments)


def kept_bytes(elements: float, moments: int) -> float:
    """On the mirror's device: the state, and room for the gradients."""
    return state_bytes(elements, moments) + sent_bytes(elements)


def twin_bytes(elements: float, moments: int, *, keeps_master: bool) -> float:
    """On a twin's device, which has the gradients anyway, and weights in fp32 too."""
    return STATE_ELEMENT_BYTES * elements * (keeps_master + moments)


def can_be_twins(a: Device, b: Device, sharding: Sharding) -> bool:
    """Whether the two compute the same update to the last bit, and hold whole weights to apply it to."""
    return sharding == "optimizer" and a.chip == b.chip and has_fused_optimizer(a) == has_fused_optimizer(b)


def twin_of(plan: Plan, rank: int) -> int | None:
    """The rank that mirrors ``rank`` and is mirrored by it, if the two can be twins.

    For a bucket that only twins hold, one all-reduce replaces the reduce-scatter, the transfer to the mirror and the
    all-gather, and each twin updates all of it.
    """
    if not plan.mirrors or plan.mirrors[other := plan.mirrors[rank]] != rank:
        return None
    return other if can_be_twins(plan.devices[rank], plan.devices[other], plan.sharding) else None


def sends_during_backward(owner: Device, mirror: Device, sharding: Sharding) -> bool:
    """Whether a bucket's sum goes on to the mirror at once, and not only after the passes.

    A library needs all ranks to call in one order, but a sum ends at another point of each one's backward pass.
    """
    return sharding == "optimizer" and not is_native(owner, mirror)


def parks_state_on_host(device: Device) -> bool:
    """Whether the old state leaves the device's memory during a handover. Otherwise it lies beside the new one."""
    return device.chip != "cpu"
