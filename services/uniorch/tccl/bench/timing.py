"""The clock of the collective benchmarks, for any backend."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

ROUNDS = 5
MAX_REPEATS = 200


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], budget_seconds: float, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median time of one call for each contender, on the slowest rank. All ranks of the world must call it.

    The contenders take turns in several rounds, so that a change in the machine's mood hits them alike.
    """
    repeats = {}
    for name, call in contenders.items():
        call()
        (seconds,) = _slowest(_timed(call, 1))
        repeats[name] = max(1, min(MAX_REPEATS, int(budget_seconds / rounds / seconds)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name] += _slowest(_timed(call, repeats[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _timed(call: Callable[[], object], repeats: int) -> list[float]:
    dist.barrier()
    marks = [time.perf_counter()]
    for _ in range(repeats):
        call()
        marks.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(marks)]


def _slowest(seconds: list[float]) -> list[float]:
    tensor = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
