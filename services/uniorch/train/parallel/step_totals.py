"""All that the ranks must agree on after a pass. It travels in one small all-reduce."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from uniorch.core.worker_protocol import OPERATOR_CLASSES, Directive, RankTiming
from uniorch.train.parallel.rank_layout import RankLayout

_TIMING = np.dtype(
    [
        *((name, "f8") for name in ("busy_seconds", "pass_seconds", "input_tokens", "update_seconds", "work")),
        ("operator_shares", "f8", (len(OPERATOR_CLASSES),)),
    ]
)


@dataclass(frozen=True)
class StepTotals:
    """One pass over the global batch. ``used`` says for each weight whether any rank computed a gradient for it."""

    loss_sum: float
    targets: float
    input_tokens: int
    squared_norm: float
    ranks: tuple[RankTiming, ...]
    used: list[bool]
    directive: Directive


def all_reduce_totals(own: StepTotals, layout: RankLayout) -> StepTotals:
    """Collective. ``own`` is this rank's part, with its timing alone. Rank 0's split counts, and any rank's stop."""
    replicas, directive = len(layout.plan.replicas), own.directive
    scalars = ("loss_sum", "targets", "input_tokens", "squared_norm", "stop", "restart", "predicted_step_seconds")
    record = np.zeros(
        1,
        [
            *((name, "f8") for name in scalars),
            ("samples", "f8", (replicas,)),
            ("shares", "f8", (replicas,)),
            ("ranks", _TIMING, (len(layout.plan.devices),)),
            ("used", "f8", (len(own.used),)),
        ],
    )
    shared = record[0]
    if layout.reports_loss:
        for name in ("loss_sum", "targets", "input_tokens"):
            shared[name] = getattr(own, name)
    shared["squared_norm"] = own.squared_norm
    shared["used"] = own.used
    shared["stop"] = directive.stop
    shared["restart"] = directive.restart
    if layout.rank == 0 and len(directive.samples) == replicas:
        shared["predicted_step_seconds"] = directive.predicted_step_seconds
        shared["samples"] = directive.samples
        shared["shares"] = directive.shares or 0
    shared["ranks"][layout.rank] = tuple(getattr(own.ranks[0], name) or 0 for name in _TIMING.names or ())
    dist.all_reduce(torch.from_numpy(record.view(np.float64)))
    return StepTotals(
        loss_sum=float(shared["loss_sum"]),
        targets=float(shared["targets"]),
        input_tokens=int(shared["input_tokens"]),
        squared_norm=float(shared["squared_norm"]),
        ranks=tuple(
            RankTiming(busy, ended, int(tokens), update, tuple(shares.tolist()) if shares.any() else (), work)
            for busy, ended, tokens, update, work, shares in shared["ranks"].tolist()
        ),
        used=(shared["used"] > 0).tolist(),
        directive=Directive(
            samples=tuple(map(int, shared["samples"])),
            predicted_step_seconds=float(shared["predicted_step_seconds"]),
            stop=bool(shared["stop"]),
            restart=bool(shared["restart"]),
            shares=tuple(shared["shares"].tolist()) if shared["shares"].any() else (),
        ),
    )
