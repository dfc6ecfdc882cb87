"""Times collectives and verifies their values. ``uniorch bench collectives`` runs this module on every rank."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import uniorch.tccl.torch as tccl
from uniorch.core.errors import UniOrchError
from uniorch.tccl.bench.spec import BUS_FACTORS, BenchSpec, Row
from uniorch.tccl.bench.timing import median_seconds
from uniorch.tccl.conformance import Case, select_local_device
from uniorch.tccl.launcher import adopt_launcher
from uniorch.tccl.settings import PREFIX


def _prepare(collective: str, case: Case) -> tuple[Callable[[], object], torch.Tensor, torch.Tensor]:
    """The call, the tensor that it fills, and what that must hold after the first call. ``count`` is per rank."""
    group, rank, ranks = case.group, case.rank, range(case.size)
    whole = dataclasses.replace(case, count=case.count * case.size)
    if collective in ("all_reduce", "reduce", "broadcast"):
        tensor = whole.given(whole.values(rank))
        if collective == "all_reduce":
            return lambda: dist.all_reduce(tensor, group=group), tensor, whole.reduced()
        if collective == "broadcast":
            return lambda: dist.broadcast(tensor, 0, group), tensor, whole.values(0)
        # Gloo leaves partial sums on the other ranks, so only the root's result counts.
        checked = slice(None if rank == 0 else 0)
        return lambda: dist.reduce(tensor, 0, group=group), tensor[checked], whole.reduced()[checked]
    if collective == "all_gather":
        output, tensor = whole.blank(), case.given(case.values(rank))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return lambda: gather(output, tensor, group), output, torch.cat([case.values(other) for other in ranks])
    tensor = case.given(torch.cat([case.values(rank, part) for part in ranks]))
    if collective == "reduce_scatter":
        output, scatter = case.blank(), getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return lambda: scatter(output, tensor, group=group), output, case.reduced(rank)
    output, expected = whole.blank(), torch.cat([case.values(other, rank) for other in ranks])
    return lambda: dist.all_to_all_single(output, tensor, group=group), output, expected


def measure(spec: BenchSpec) -> Iterator[Row]:
    size, dtype = dist.get_world_size(), getattr(torch, spec.dtype)
    groups = {name: dist.group.WORLD if name == "tccl" else dist.new_group(backend=name) for name in spec.backends}
    for collective in spec.collectives:
        for count in dict.fromkeys(max(1, size_bytes // dtype.itemsize // size) for size_bytes in spec.sizes_bytes):
            calls, wrong = {}, {}
            for name, group in groups.items():
                assert group is not None
                calls[name], output, expected = _prepare(collective, Case(group, dtype, count, device=spec.device))
                calls[name]()
                mistakes = (output.cpu() != expected).sum()
                dist.all_reduce(mistakes)
                wrong[name] = int(mistakes)
            size_bytes = count * size * dtype.itemsize
            for name, seconds in median_seconds(calls, spec.seconds_per_size).items():
                rate = size_bytes / seconds
                bus_rate = rate * BUS_FACTORS[collective](size)
                yield Row(collective, name, size_bytes, count * size, spec.dtype, seconds, rate, bus_rate, wrong[name])


def main(spec_json: str, result_path: str) -> int:
    spec = BenchSpec(**json.loads(spec_json))
    adopt_launcher()
    # The values that can be verified are small integers, which compress far better than any real tensor.
    os.environ.setdefault(PREFIX + "COMPRESSION", "off")
    try:
        if spec.device != "cpu":
            select_local_device(spec.device)
        dist.init_process_group("tccl", timeout=timedelta(minutes=2))
        rows = [dataclasses.asdict(row) for row in measure(spec)]
    except UniOrchError as error:
        if not Path(result_path).exists():
            Path(f"{result_path}.{os.getpid()}").write_text(
                json.dumps({"error": str(error), "exit": error.exit_status})
            )
            Path(f"{result_path}.{os.getpid()}").replace(result_path)
        return error.exit_status
    if os.environ.get("LOCAL_RANK", "0") == "0":
        status = tccl.status()
        result = {
            "ranks": dist.get_world_size(),
            "hosts": len({rank.host for rank in status.topology.ranks}),
            "transports": sorted(set(status.transports.values())),
            "links": [dataclasses.asdict(link) for link in status.topology.links],
            "rows": rows,
        }
        Path(result_path).write_text(json.dumps(result))
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
