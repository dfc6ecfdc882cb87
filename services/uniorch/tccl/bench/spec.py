"""What the collective benchmark is asked and what it answers. It has no torch, so that the command line can use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

# Bus bandwidth scales a rate by the share of the data that must cross a rank's link, as nccl-tests does.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "reduce": lambda ranks: 1,
    "broadcast": lambda ranks: 1,
    "all_gather": lambda ranks: (ranks - 1) / ranks,
    "reduce_scatter": lambda ranks: (ranks - 1) / ranks,
    "all_to_all": lambda ranks: (ranks - 1) / ranks,
}
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")


@dataclass(frozen=True)
class BenchSpec:
    """What to measure."""

    collectives: list[str]
    backends: list[str]
    sizes_bytes: list[int]
    dtype: str
    device: str
    seconds_per_size: float


@dataclass(frozen=True)
class Row:
    """One line of the benchmark's table.

    ``size_bytes`` and ``count`` describe the larger of the call's tensors. ``wrong`` sums over all ranks.
    """

    collective: str
    backend: str
    size_bytes: int
    count: int
    dtype: str
    seconds: float
    bytes_per_second: float
    bus_bytes_per_second: float
    wrong: int
