"""Rotary embeddings whose frequencies follow the length of the input: dynamic NTK scaling and LongRoPE.

transformers sets them by the longest row of a batch, and dynamic scaling also remembers earlier batches. Here each
sample gets the frequencies that a freshly loaded model would give it alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


def scale_rotary_by_sample(model: nn.Module) -> bool:
    """Returns whether the model has such embeddings. Its rows must then be packed, or all of one length."""
    modules = [module for module in model.modules() if _follows_length(getattr(module, "rope_type", ""))]
    for module in modules:
        module.forward = partial(_by_sample, module.forward)
    return bool(modules)


def _follows_length(rope_type: str | dict[str, str]) -> bool:
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any("dynamic" in str(kind) or kind == "longrope" for kind in kinds)


def _by_sample(
    forward: Callable[..., Any], values: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    positions = position_ids.reshape(-1, position_ids.shape[-1])[0].tolist()
    edges = [0, *(index for index, position in enumerate(positions) if index and not position), len(positions)]
    angles = []
    for start, end in itertools.pairwise(edges):
        forward(values, position_ids[..., :1], *args, **kwargs)  # A short input makes it forget the longer ones.
        angles.append(forward(values, position_ids[..., start:end], *args, **kwargs))
    if torch.is_tensor(angles[0]):
        return torch.cat(angles, dim=-2)
    return tuple(torch.cat(each, dim=-2) for each in zip(*angles, strict=True))
