"""Samples as the tensors of one micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from uniorch.train.data.rows import IGNORED
from uniorch.train.data.store import Sample


@dataclass(frozen=True)
class Microbatch:
    """``targets[i]`` is the token that position ``i`` should predict. ``mask`` is None if nothing is padded."""

    input_ids: torch.Tensor
    targets: torch.Tensor
    mask: torch.Tensor | None


def collate(samples: Sequence[Sample], device: torch.device) -> Microbatch:
    """Pads on the right, where a causal model never looks. No samples make one token without a target."""
    rows, length = max(1, len(samples)), max((len(sample.input_ids) for sample in samples), default=1)
    input_ids = np.zeros((rows, length), dtype=np.int64)
    targets = np.full((rows, length), IGNORED, dtype=np.int64)
    mask = np.ones((rows, length), dtype=np.int64)
    for row, sample in enumerate(samples):
        size = len(sample.input_ids)
        input_ids[row, :size] = sample.input_ids
        targets[row, : size - 1] = sample.labels[1:]
        mask[row, size:] = 0
    return Microbatch(
        torch.from_numpy(input_ids).to(device),
        torch.from_numpy(targets).to(device),
        None if mask.all() else torch.from_numpy(mask).to(device),
    )
