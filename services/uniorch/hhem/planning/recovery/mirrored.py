"""Gives a candidate mirrors, and makes room for them where it must."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from uniorch.hhem.cost.mirrors import Mirrors, estimate_mirrored, mirror_price
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row, optimizer_fractions
from uniorch.hhem.planning.cut import Room, fit_replica, leanest, with_open_microbatch
from uniorch.hhem.planning.recovery.free_memory import FreeMemory
from uniorch.hhem.planning.recovery.placement import place_mirrors
from uniorch.hhem.planning.shares import is_mixed, shortfall_of
from uniorch.hhem.planning.tune import Candidate

# Mirrors may take this part of a step longer than they need, to survive more double failures.
SAFETY_SLACK = 0.005
# Shares are evened out, by these powers of them, where the mirrors take more than this part of a step and gain as much.
EVENING_POWERS, EVENING_GAIN = (0.5, 0.0), 0.01


def with_mirrors(cost: CostModel, candidate: Candidate, *, apart: bool = True) -> Candidate | None:
    """The same devices, layers and samples. None if there is no room, or only one device.

    Unless ``apart``, a mirror for which no other node has room may stay on its own.
    """
    if candidate.shortfall or candidate.device_count < 2:
        return None
    cost, best = cost.with_sharding(candidate.sharding), None
    for rows in _ever_evener(candidate.rows):
        found = _placed(cost, rows, SAFETY_SLACK * candidate.seconds, apart=apart)
        seconds = estimate_mirrored(cost, *found).seconds if found else 0.0
        if found and (best is None or seconds < best.seconds * (1 - EVENING_GAIN)):
            best = replace(candidate, rows=found[0], mirrors=found[1], seconds=seconds)
        if best and best.seconds < candidate.seconds * (1 + EVENING_GAIN):
            break
    return best


def _ever_evener(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """The largest share sets the mirrors' traffic, and needs the roomiest holder."""
    yield rows
    shares = [row.replica.stages[0].optimizer_share for row in rows]
    for power in EVENING_POWERS if max(shares) > 1.05 * min(shares) else ():
        yield [row.with_share(share**power) for row, share in zip(rows, shares, strict=True)]


def _placed(
    cost: CostModel, rows: Sequence[Row], slack_seconds: float, *, apart: bool
) -> tuple[tuple[Row, ...], Mirrors] | None:
    """In the memory that is free; or else in what smaller micro-batches and recomputation can free."""
    if not shortfall_of(cost, rows) and (mirrors := place_mirrors(cost, rows, slack_seconds, apart=apart)):
        return tuple(rows), mirrors
    opened = [with_open_microbatch(cost, row.replica) for row in rows]
    lean = [replace(row, replica=leanest(cost, replica)) for row, replica in zip(rows, opened, strict=True)]
    if shortfall_of(cost, lean) or not (mirrors := place_mirrors(cost, lean, slack_seconds, apart=apart)):
        return None
    free, mixed, fitted = FreeMemory(cost, lean), is_mixed(rows), []
    free.take_all(mirror_price(cost, lean, mirrors).memory_bytes)
    for row, replica, fraction in zip(lean, opened, optimizer_fractions(rows), strict=True):
        budgets = [
            min(free.used[device] + free.fair_part(device) for group in spread.groups for device in group)
            for spread in row.spreads
        ]
        fitted.append(replace(row, replica=fit_replica(cost, replica, Room(budgets, fraction, mixed)) or row.replica))
    return tuple(fitted), mirrors
