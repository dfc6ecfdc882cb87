"""One rank of the all-reduce that ``uniorch doctor`` verifies."""

from __future__ import annotations

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import uniorch.tccl.torch  # noqa: F401  (registers the backend)
from uniorch.core.errors import UniOrchError

ELEMENTS = 1 << 20


def check() -> None:
    dist.init_process_group("tccl", timeout=timedelta(seconds=30))
    ranks = dist.get_world_size()
    pattern = torch.arange(ELEMENTS, dtype=torch.float32)
    values = pattern * (dist.get_rank() + 1)
    dist.all_reduce(values)
    dist.destroy_process_group()
    if wrong := int((values != pattern * (ranks * (ranks + 1) // 2)).sum()):
        raise UniOrchError(f"{wrong:,} of {ELEMENTS:,} sums are wrong")


if __name__ == "__main__":
    try:
        check()
    except UniOrchError as error:
        sys.exit(str(error))
