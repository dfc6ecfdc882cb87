"""Finds the newest checkpoint that is intact, and loads it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from uniorch.core.errors import InputError
from uniorch.core.formats.checkpoints import DamagedError, StoredFile, manifest_of
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.train.checkpoint.commit import verify_in_home
from uniorch.train.checkpoint.dcp import SavedTensors
from uniorch.train.checkpoint.manager import Manifest, state_pieces
from uniorch.train.files import home
from uniorch.train.parallel.host_group import (
    ends_soon,
    from_first_rank,
    holds_everywhere,
    host_group,
    in_background,
    on_first_rank,
    to_first_rank,
)
from uniorch.train.parallel.zero_optimizer import Parameters, ZeroOptimizer


def verify_share(folder: Path, files: Mapping[str, StoredFile] | None, reader: int = 0, readers: int = 1) -> None:
    """Raises if this reader's part of the checkpoint is damaged. ``files`` is the manifest's, if it lists any."""
    if files is None:
        SavedTensors(folder).verify_archives(reader, readers)
    else:
        verify_in_home(folder, dict(list(files.items())[reader::readers]))


def damage_of(folder: Path) -> str:
    """Collective. What is wrong with a checkpoint, alike on all ranks. Between them they read it once."""

    def listed() -> tuple[str, dict[str, StoredFile] | None]:
        try:
            return "", manifest_of(folder).get("files")
        except DamagedError as error:
            return str(error), None

    damage, files = on_first_rank(listed)
    if damage:
        return damage
    rank, size = dist.get_rank(), host_group().size()
    pending = in_background(lambda: verify_share(folder, files, rank, size))
    while not holds_everywhere([ends_soon(pending)])[0]:
        pass
    try:
        pending.result()
    except DamagedError as error:
        damage = str(error)
    return from_first_rank(next(filter(None, to_first_rank(damage)), ""))


def load_checkpoint(
    run: OutputFolder,
    manifest: Manifest,
    weights: Parameters,
    optimizer: ZeroOptimizer,
    buffers: Mapping[str, torch.Tensor],
) -> None:
    """Collective. The checkpoint has been verified."""
    folder = run.checkpoint(manifest.step)
    if differing := manifest.updates.keys() ^ weights.shapes.keys():
        raise InputError(f"{folder}: only it or only the model has {min(differing)}; use the model it came from")
    SavedTensors(folder).load(state_pieces(weights, optimizer, buffers))
    optimizer.restore_updates(manifest.updates)
    weights.gather()
    home().release(folder)
