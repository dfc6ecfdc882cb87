"""torch's own parallel wrappers run unchanged, and compute what one process does."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.tccl.job import Job, on_hosts


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 1200), nn.Tanh(), nn.Linear(1200, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    return model, torch.randn(8, 64), torch.randn(8, 64)


def train(model, inputs, targets, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def assert_trained_alike(model):
    reference, inputs, targets = problem()
    train(reference, inputs, targets)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, theirs)


def ddp(rank, folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    for hook in (None, allreduce_hook):
        model, inputs, targets = problem()
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1, find_unused_parameters=hook is None)
        if hook:
            wrapped.register_comm_hook(None, hook)
        train(wrapped, inputs.chunk(4)[rank], targets.chunk(4)[rank])
        assert_trained_alike(model)


def fsdp2_and_checkpoint(rank, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard

    model, inputs, targets = problem()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model, inputs.chunk(4)[rank], targets.chunk(4)[rank])
    assert_trained_alike(model)
    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    loaded = problem()[0]
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    assert_trained_alike(loaded)


def dtensor(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, parallel

    model, inputs, targets = problem()
    mesh = dist.init_device_mesh("cpu", (4,))
    parallel.parallelize_module(model, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()})
    train(model, inputs, targets)
    assert_trained_alike(model)
    ragged = inputs[:7, :9]
    assert torch.equal(distribute_tensor(ragged, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).full_tensor(), ragged)


def pipelining(rank, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    reference, inputs, targets = problem()
    mine = slice(*[(0, 2), (2, 3), (3, 4), (4, 5)][rank])
    part = copy.deepcopy(reference[mine])
    schedule = Schedule1F1B(PipelineStage(part, rank, 4, torch.device("cpu")), 4, nn.functional.mse_loss)
    schedule.step(*[inputs] * (rank == 0), target=targets if rank == 3 else None)
    nn.functional.mse_loss(reference(inputs), targets).backward()
    for ours, theirs in zip(part.parameters(), reference[mine].parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def all_of_them(rank, folder):
    for feature in (ddp, fsdp2_and_checkpoint, dtensor, pipelining):
        feature(rank, folder)


def test_ddp_fsdp2_dtensor_checkpoints_and_pipelining(tmp_path):
    Job(4, topology=on_hosts("aabb")).run(all_of_them, tmp_path)


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist, uniorch.tccl.torch
if os.environ["TORCHELASTIC_RESTART_COUNT"] + os.environ["RANK"] == "01":
    time.sleep(1)  # Rank 0 is left half way through its start.
    os._exit(1)
dist.init_process_group("tccl")
tensor = torch.ones(1_000_000)
dist.all_reduce(tensor, async_op=True).get_future().wait()
dist.irecv(torch.ones(1), 1 - dist.get_rank())
dist.broadcast(tensor, 0, async_op=True)
sys.stdout.write(f"{int(tensor.min())} {'grpc' in sys.modules or 'google.protobuf' in sys.modules}\\n")
"""


def test_under_stock_torchrun_a_script_survives_a_restart_and_exits_with_work_outstanding(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--max-restarts=1"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "2 False\n" * 2), done.stderr


def bench(*flags, **variables):
    command = [sys.executable, "-c", "from uniorch.cli.main import main; main()", "bench", "collectives", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env={**os.environ, **variables})


def test_the_bench_command_verifies_times_and_plots(tmp_path):
    flags = [
        "--collective=all",
        "--compare",
        "--min-bytes=1K",
        "--max-bytes=256KiB",
        "--factor=256",
        "--seconds=0.001",
        "--json",
    ]
    done = bench(*flags, "--plot", tmp_path / "plot.png")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert len(rows) == 6 * 2 * 2 and {row["size_bytes"] for row in rows} == {1024, 256 << 10}
    assert all(row["wrong"] == 0 and row["seconds"] > 0 for row in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_bench_command_prints_a_table():
    lines = bench("--max-bytes=4K", "--seconds=0.001", "--transport=tcp", "--dtype=bfloat16").stdout.splitlines()
    assert lines[0] == "# 2 ranks on one host, over tcp" and "busbw" in lines[1]
    assert lines[3].split()[:5] == ["all_reduce", "tccl", "4096", "2048", "bfloat16"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--collective allreduce", "did you mean 'all_reduce'"),
        ("--max-bytes lots", "--max-bytes"),
        ("--min-bytes 1G", "more than --max-bytes"),
        ("--nodes 2", "--head HOST:PORT"),
        ("--plot plot.txt", ".png"),
        ("--device xpu --ranks 1", "sees 0 xpu devices"),
        ("--ranks 1 --transport pigeon", "pigeon is not known"),
    ],
)
def test_the_bench_command_refuses_bad_flags(flags, words):
    done = bench(*flags.split())
    assert done.returncode == 2 and words in done.stderr and not done.stdout
