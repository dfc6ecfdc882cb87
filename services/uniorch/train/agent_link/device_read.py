"""A step's one read from its device. It has a file of its own, by which a stack shows that the rank is waiting."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def read_after_collectives(values: torch.Tensor) -> list[float]:
    """On an accelerator this waits for the queued collectives, and so for other ranks, which is no hang of this one."""
    return values.tolist()
