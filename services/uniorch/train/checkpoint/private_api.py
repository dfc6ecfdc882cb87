"""The private names of torch that writing a checkpoint needs."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo


def default_store() -> dist.Store:
    """The one that the process group was made with."""
    return dist.distributed_c10d._get_default_store()


def place_in_file(name: str, offset: int, length: int) -> Any:
    """What a distributed checkpoint's metadata holds for each piece."""
    return _StorageInfo(name, offset, length)
