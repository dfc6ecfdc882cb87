import subprocess

import pytest
import torch.distributed as dist

from tests.needs import need_root
from uniorch.core.formats import checkpoints
from uniorch.train.checkpoint import saver


@pytest.fixture
def one_rank(monkeypatch):
    """Makes this process a world of its own, which does not pause between tries."""
    monkeypatch.setattr(saver, "WRITE_PAUSES_SECONDS", (0.0, 0.0))
    monkeypatch.setattr(checkpoints, "READ_PAUSES_SECONDS", (0.0, 0.0))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def small_disk(tmp_path):
    need_root()
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
