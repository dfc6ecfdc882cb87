"""A copy of a rank's state in host memory, from which its checkpoint is written while training goes on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from uniorch.core.chip import host_memory
from uniorch.core.plan import Plan
from uniorch.train.checkpoint.dcp import SavedPiece

# The rest of the free memory is for the page cache that writing needs, and for whatever else runs on the node.
FREE_MEMORY_SHARE = 0.5


def snapshot_room(plan: Plan, rank: int) -> float:
    """The bytes that a rank's snapshot may take. A CPU's comes out of the device's own memory."""
    device = plan.devices[rank]
    room = FREE_MEMORY_SHARE * host_memory().free_bytes / sum(each.node == device.node for each in plan.devices)
    stages = (stage for replica in plan.replicas for stage in replica.stages if device.id in stage.devices)
    planned_bytes = max((stage.memory_bytes for stage in stages), default=0)
    return min(room, device.memory_bytes - planned_bytes if device.backend == "cpu" else math.inf)


class Snapshot:
    """Its memory is taken at the first save, and used again by the later ones."""

    def __init__(self, room_bytes: float) -> None:
        self._room_bytes = room_bytes
        self._copies: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}

    def take(self, pieces: Sequence[SavedPiece]) -> list[SavedPiece] | None:
        """None if there is no room."""
        if sum(piece.values.nbytes for piece in pieces) > self._room_bytes:
            return None
        try:
            for piece in pieces:
                if (piece.key, piece.offsets) not in self._copies:
                    self._copies[piece.key, piece.offsets] = torch.empty(piece.values.shape, dtype=piece.values.dtype)
        except (RuntimeError, MemoryError):
            self._copies, self._room_bytes = {}, 0
            return None
        return [
            replace(piece, values=self._copies[piece.key, piece.offsets].copy_(piece.values.detach()))
            for piece in pieces
        ]


class SideStream:
    """Lets another thread read a device's tensors as they are after what has been queued so far, beside later work."""

    def __init__(self, pieces: Sequence[SavedPiece]) -> None:
        self._device = next((piece.values.device for piece in pieces if not piece.values.is_cpu), None)
        self._module: Any = self._device and torch.get_device_module(self._device)
        if self._module:
            self._queued = self._module.Event()
            self._queued.record(self._module.current_stream(self._device))

    @contextmanager
    def reading(self) -> Iterator[None]:
        if not self._module:
            yield
            return
        self._module.set_device(self._device)  # This thread would otherwise open device 0.
        stream = self._module.Stream(self._device)
        stream.wait_event(self._queued)
        with self._module.stream(stream):
            yield
