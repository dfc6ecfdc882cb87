"""A level that is read with noise."""

from __future__ import annotations

import statistics
from collections import deque

WINDOW = 9
# Two readings in a row that are this far from the estimate, on one side, are a change of level and not noise.
SHIFT = 1.3


class MedianFilter:
    """A running median, which ignores single outliers, follows drift, and jumps to a new level in two readings."""

    def __init__(self, prior: float) -> None:
        self._readings: deque[float] = deque(maxlen=WINDOW)
        self._noise: deque[float] = deque(maxlen=4 * WINDOW)
        self.value = prior

    def add(self, reading: float) -> None:
        if self._readings:
            self._noise.append(abs(reading - self._readings[-1]) / max(reading, self._readings[-1], 1e-12))
        self._readings.append(reading)
        latest, shift = list(self._readings)[-2:], max(SHIFT, 1 + 4 * self._deviation)
        if min(latest) > self.value * shift or max(latest) < self.value / shift:
            self._readings = deque(latest, maxlen=WINDOW)
        few = len(self._readings) < 3  # Of two, the lower: a first step, or a pause, only ever adds time.
        self.value = min(self._readings) if few else statistics.median(self._readings)

    @property
    def relative_error(self) -> float:
        """The standard error of the median."""
        return 1.25 * self._deviation / max(1, len(self._readings)) ** 0.5

    @property
    def _deviation(self) -> float:
        """From the differences between neighbours, which a change of level hardly affects."""
        return statistics.median_low(self._noise) if len(self._noise) > 2 else 0.0
