"""Rotary embeddings whose frequencies follow the length of the input: dynamic NTK scaling and LongRoPE.

transformers sets them by the longest row of a batch, and dynamic scaling also remembers earlier batches. Here each
sample gets the frequencies that a freshly loaded model would give it alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from uniorch.train.model.packing import continued_positions, packed_lengths


def scale_rotary_by_sample(model: nn.Module) -> bool:
    """Returns whether the model has such embeddings. Its rows must then be packed, or all of one length."""
    found = False
    for module in model.modules():
        rope_type = getattr(module, "rope_type", "")
        kinds = [str(kind) for kind in (rope_type.values() if isinstance(rope_type, dict) else [rope_type])]
        dynamic = any("dynamic" in kind for kind in kinds)
        if dynamic or "longrope" in kinds:
            if getattr(module.forward, "func", None) is not _by_sample:
                module.forward = partial(_by_sample, module.forward, dynamic)
            found = True
    return found


class _KnownLength(TorchFunctionMode):
    """Gives a sample's last position from the host. Dynamic scaling branches on it, and would wait for the device."""

    def __init__(self, positions: torch.Tensor, last: int) -> None:
        super().__init__()
        self._positions, self._last = positions, last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.max and len(args) == 1 and args[0] is self._positions and not kwargs:
            return torch.tensor(self._last)
        return func(*args, **(kwargs or {}))


def _by_sample(
    forward: Callable[..., Any],
    dynamic: bool,
    values: torch.Tensor,
    position_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def angles_of(positions: torch.Tensor, last: int) -> Any:
        with _KnownLength(positions, last) if dynamic else nullcontext():
            return forward(values, positions, *args, **kwargs)

    angles = []
    starts, lengths = _samples(position_ids)
    for start, positions in zip(starts, position_ids.split(lengths, dim=-1), strict=False):
        angles_of(torch.zeros_like(positions[..., :1]), 0)  # A short input makes it forget the longer ones.
        angles.append(angles_of(positions, start + positions.shape[-1] - 1))
    if torch.is_tensor(angles[0]):
        return torch.cat(angles, dim=-2)
    return tuple(torch.cat(each, dim=-2) for each in zip(*angles, strict=True))


def _samples(position_ids: torch.Tensor) -> tuple[list[int], list[int]]:
    """The first position and the length of each. They are read from the device only outside a packed pass."""
    if lengths := packed_lengths():
        return [*continued_positions(), *[0] * len(lengths)], list(lengths)
    positions = position_ids.reshape(-1, position_ids.shape[-1])[0].tolist()
    edges = [0, *(index for index, position in enumerate(positions) if index and not position), len(positions)]
    return [positions[edge] for edge in edges[:-1]], [end - start for start, end in itertools.pairwise(edges)]
