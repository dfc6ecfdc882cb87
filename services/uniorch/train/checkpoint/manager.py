"""What a checkpoint holds, whatever the layout. docs/checkpoints.md describes the format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from uniorch.core.formats.checkpoints import manifest_of
from uniorch.train.checkpoint.dcp import SavedPiece
from uniorch.train.parallel.zero_optimizer import Parameters, ZeroOptimizer

BUFFER = "buffer"


@dataclass(frozen=True)
class Manifest:
    """``identity`` holds the settings that decide which samples come next and what the saved tensors mean."""

    step: int
    identity: dict[str, Any]
    updates: dict[str, int]
    loss_scale: float
    good_steps: int


def read_manifest(folder: Path) -> Manifest:
    document = manifest_of(folder)
    return Manifest(**{key: document[key] for key in Manifest.__dataclass_fields__})


def state_pieces(
    weights: Parameters, optimizer: ZeroOptimizer, buffers: Mapping[str, torch.Tensor]
) -> Iterator[SavedPiece]:
    """The master weights and moments that this rank owns, and its buffers. They are the tensors themselves."""
    for kind, piece, values in optimizer.tensors():
        yield SavedPiece(f"{kind}/{piece.name}", weights.shapes[piece.name], piece.offsets, values)
    for name, values in buffers.items():
        yield SavedPiece.whole(f"{BUFFER}/{name}", values)
