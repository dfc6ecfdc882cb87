"""Checks what a caller passes to a collective, before anything is sent."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch


def one(tensors: Sequence[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"TCCL takes one tensor per rank, but got {len(tensors)}; run one process per device")
    return tensors[0]


def rank_in(size: int, rank: int, what: str) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"the {what} must be a rank from 0 to {size - 1} within the group, but is {rank}")
    return rank


def counts_of(tensors: Sequence[torch.Tensor], size: int, what: str) -> list[int]:
    if len(tensors) != size:
        raise ValueError(f"{what} needs a tensor for each of the group's {size} ranks, but has {len(tensors)}")
    return [tensor.numel() for tensor in tensors]


def require_count(actual: int, expected: int, what: str) -> None:
    if actual != expected:
        raise ValueError(f"{what} must have {expected} elements, but has {actual}")


def split_counts(tensor: torch.Tensor, rows: Sequence[int], size: int, what: str) -> list[int]:
    """The elements per rank when the first dimension is cut into ``rows``, or evenly if there are none."""
    length = len(tensor) if tensor.dim() else 1
    if not rows:
        if length % size:
            raise ValueError(f"the {what} has {length} rows, which do not divide among {size} ranks; give split sizes")
        rows = [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"the {what}'s split sizes {list(rows)} must be {size} counts that add up to its {length} rows"
        )
    return [count * math.prod(tensor.shape[1:]) for count in rows]
