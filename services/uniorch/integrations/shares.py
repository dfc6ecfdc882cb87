"""Learns the ranks' speeds from their steps, and deals each batch so that all finish together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uniorch.core.balancing.median_filter import MedianFilter
from uniorch.train.parallel.sample_split import split_batch


class Timing(NamedTuple):
    """A rank's passes over rows of some ``cost`` took ``seconds``. They began ``delay_seconds`` after the last."""

    cost: float
    seconds: float
    delay_seconds: float


class Shares:
    """Every rank has one, and feeds it the same timings, so all deal alike.

    The delay is mostly the optimizer's step, which takes a slow rank longer whatever its share.
    """

    def __init__(self, ranks: int) -> None:
        self._seconds_per_cost = [MedianFilter(1.0) for _ in range(ranks)]
        self._delays = [MedianFilter(0.0) for _ in range(ranks)]

    def observe(self, timings: Sequence[Timing]) -> None:
        for timing, pace, delay in zip(timings, self._seconds_per_cost, self._delays, strict=True):
            pace.add(max(timing.seconds, 1e-9) / timing.cost)
            delay.add(timing.delay_seconds)

    def deal(self, costs: np.ndarray) -> list[list[int]]:
        """The positions of each rank's rows. Each gets one if there are enough, as it must join the backward pass."""
        speeds = 1 / np.array([each.value for each in self._seconds_per_cost])
        delays = np.array([each.value for each in self._delays])
        end_seconds = (costs.sum() + speeds @ delays) / speeds.sum()
        shares = np.maximum(end_seconds - delays, 0) * speeds
        dealt = [part.tolist() for part in split_batch(costs, [0] * len(shares), shares.tolist())]
        for own in (own for own in dealt if not own):
            if spare := [(costs[at], at, rank) for rank, part in enumerate(dealt) if len(part) > 1 for at in part]:
                _, at, rank = min(spare)
                own.append(dealt[rank].pop(dealt[rank].index(at)))
        return dealt
