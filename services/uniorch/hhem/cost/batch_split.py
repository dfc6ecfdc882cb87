"""Divides a batch among replicas so that the last one finishes soonest."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence


def split_samples(total: int, copies: Sequence[int], seconds: Callable[[int, int], float]) -> tuple[int, ...]:
    """The samples for each row of ``copies`` equal replicas. ``seconds(row, samples)`` is the time of one replica.

    Each portion goes to the row that would finish it soonest, which is optimal while time rises with samples. Portions
    start large, and stay small enough that all rows could still take one.
    """
    if len(copies) == 1:
        return (total,)
    each, totals, left = [0] * len(copies), [0] * len(copies), total
    while left:
        portion = max(1, left // (2 * sum(copies)))
        soonest = [(seconds(row, count + portion), row) for row, count in enumerate(each)]
        heapq.heapify(soonest)
        while left and (portion == 1 or left >= portion * sum(copies)):
            row = soonest[0][1]
            given = min(left, portion * copies[row])
            each[row], totals[row], left = each[row] + portion, totals[row] + given, left - given
            heapq.heapreplace(soonest, (seconds(row, each[row] + portion), row))
    return tuple(totals)


def split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]
