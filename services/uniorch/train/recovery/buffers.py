"""A model's buffers as they were when the last step was committed."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch

ALIGNMENT_BYTES = 16


class Packed:
    """One stretch of bytes, ``flat``, with a place for a copy of each of some tensors."""

    def __init__(self, like: Sequence[torch.Tensor], device: torch.device) -> None:
        sizes = (-(-each.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for each in like)
        starts = list(itertools.accumulate(sizes, initial=0))
        self.flat = torch.empty(starts[-1], dtype=torch.uint8, device=device)
        self.places = [
            self.flat[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(starts, like, strict=False)
        ]

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for place, values in zip(self.places, tensors, strict=True):
            place.copy_(values.detach())


class CommittedBuffers:
    """Rank 0's buffers, which are those that count. Only it and its mirror have them ``kept``.

    A pass changes batch norm's statistics in place, whether or not its step is then committed. So a copy is taken
    after each pass, which replaces the one before at the commit. ``frozen`` weights are the same on all ranks for ever.
    """

    def __init__(
        self, buffers: Mapping[str, torch.Tensor], frozen: Collection[str], device: torch.device, *, kept: bool
    ) -> None:
        self.shapes = {name: tuple(values.shape) for name, values in buffers.items()}
        self._frozen = {name: values for name, values in buffers.items() if kept and name in frozen}
        self._changing = {name: values for name, values in buffers.items() if kept and name not in frozen}
        self._committed, self.pending = (Packed(list(self._changing.values()), device) for _ in range(2))

    def take(self) -> None:
        self.pending.fill(list(self._changing.values()))

    def commit(self) -> None:
        self._committed, self.pending = self.pending, self._committed

    def values(self) -> dict[str, torch.Tensor]:
        return self._frozen | dict(zip(self._changing, self._committed.places, strict=True))
