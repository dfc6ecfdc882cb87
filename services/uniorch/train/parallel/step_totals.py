"""What the hosts tell each other in a step: the totals that all must agree on, and their timings to rank 0."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from uniorch.core.worker_protocol import OPERATOR_CLASSES, RankTiming
from uniorch.train.parallel.host_group import host_group

_SUMS = ("squared_norm", "loss_sum", "targets", "input_tokens")
_FLAGS = ("stop", "restart", "pause", "save", "new_split")
_TIMING = np.dtype(
    [
        *((name, "f8") for name in ("busy_seconds", "pass_seconds", "update_seconds", "mirror_seconds")),
        *((name, "f8") for name in ("work", "peak_seconds")),
        *((name, "i8") for name in ("input_tokens", "peak_memory_bytes", "samples")),
        ("operator_shares", "f8", (len(OPERATOR_CLASSES),)),
    ]
)


@dataclass(frozen=True)
class StepTotals:
    """One pass over the global batch. Numbers add up over the ranks, and a flag is set if any rank sets it.

    ``used`` says for each weight whether a gradient was computed for it, and ``new_split`` that rank 0 has a directive.
    """

    used: list[bool]
    squared_norm: float
    loss_sum: float = 0.0
    targets: float = 0.0
    input_tokens: float = 0.0
    stop: bool = False
    restart: bool = False
    pause: bool = False
    save: bool = False
    new_split: bool = False


def all_reduce_totals(own: StepTotals) -> StepTotals:
    """Collective. Its size depends on the model alone."""
    record = np.zeros(1, [*((name, "f8") for name in _SUMS + _FLAGS), ("used", "f8", (len(own.used),))])
    for name, value in vars(own).items():
        record[name] = value
    dist.all_reduce(torch.from_numpy(record.view(np.float64)), group=host_group())
    totals = {name: float(record[0][name]) for name in _SUMS} | {name: bool(record[0][name]) for name in _FLAGS}
    return StepTotals(used=(record[0]["used"] > 0).tolist(), **totals)  # type: ignore[arg-type]


def gather_timings(own: RankTiming, samples: int, peak_seconds: float | None) -> np.ndarray:
    """Collective. Rank 0 gets a record of these for each rank, and the others none."""
    values = {**vars(own), "samples": samples, "peak_seconds": -1 if peak_seconds is None else peak_seconds}
    record = np.array([tuple(values[name] or 0 for name in _TIMING.names or ())], _TIMING)
    records = np.zeros((host_group().size() if dist.get_rank() == 0 else 0, 1), _TIMING)
    places = list(torch.from_numpy(records.view(np.int64))) if len(records) else None
    dist.gather(torch.from_numpy(record.view(np.int64)), places, 0, host_group())
    return records[:, 0]


def rank_timings(records: np.ndarray, step_seconds: float) -> tuple[RankTiming, ...]:
    return tuple(
        RankTiming(
            busy_seconds=busy,
            pass_seconds=ended,
            input_tokens=tokens,
            update_seconds=update,
            mirror_seconds=mirror,
            operator_shares=tuple(shares.tolist()) if shares.any() else (),
            work=work,
            peak_memory_bytes=memory,
            mfu=None if at_peak < 0 else at_peak / step_seconds,
        )
        for busy, ended, update, mirror, work, at_peak, tokens, memory, _, shares in records.tolist()
    )
