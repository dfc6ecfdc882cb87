"""When a checkpoint is due by time."""

from __future__ import annotations

import math
import time

RETRY_SECONDS = 60.0


class CheckpointClock:
    """The age of the work that no checkpoint holds. A worker keeps one across its attempts.

    Clocks differ, so a rank's answer is only a vote, and one is enough. ``step`` is that of the last save that began.
    """

    def __init__(self) -> None:
        self.step = 0
        self._since: float | None = None
        self._retry_at = math.inf

    @property
    def unsaved_seconds(self) -> float:
        return 0.0 if self._since is None else time.monotonic() - self._since

    def set(self, step: int, unsaved_seconds: float = 0.0) -> None:
        self.step = step
        self._since = time.monotonic() - unsaved_seconds
        self._retry_at = math.inf

    def make_up_for(self, step: int, *, at_once: bool = False) -> None:
        """That step's checkpoint has come to nothing. Unless a later one has begun, another is due soon."""
        if step == self.step:
            self._retry_at = time.monotonic() + (0.0 if at_once else RETRY_SECONDS)

    def is_due(self, every_seconds: float) -> bool:
        """With 0, only to make up for one."""
        return 0 < every_seconds <= self.unsaved_seconds or time.monotonic() >= self._retry_at
