"""When a worker counts as hung: a pure rule over samples of its progress."""

from __future__ import annotations

import math
from dataclasses import dataclass

from uniorch.core.worker_protocol import Phase

# A step may go without progress for this long, or for this many times the longest such stretch of the last steps.
STEP_SECONDS, STEP_FACTOR, RECENT_STEPS = 90.0, 5, 20
# A process's first steps have no history, and may compile in ways that do not show.
FIRST_STEPS, FIRST_STEP_SECONDS = 2, 1800.0
# Any other phase may take as long as it likes, but not do nothing for this long.
INERT_SECONDS = 600.0
# Below both of these within a window, only the threads that keep a worker in touch have run.
WINDOW_SECONDS, MIN_CPU_SHARE, MIN_IO_BYTES = 30.0, 0.05, 64 << 10

_DOING = {"start": "starting", "load": "loading", "step": "in a step", "evaluate": "evaluating", "save": "saving"}


@dataclass(frozen=True)
class Sample:
    """A worker, ``seconds`` after the sample before. The counters only ever grow.

    ``ticks`` and ``steps`` are its own word. ``waiting`` means for other ranks. A ``frozen`` one was stopped all the
    time, which a throttled one never is. ``cpu_seconds`` and ``io_bytes`` include its descendants.
    """

    seconds: float = 0.0
    phase: Phase = "start"
    ticks: int = 0
    steps: int = 0
    waiting: bool = False
    compiling: bool = False
    frozen: bool = False
    cpu_seconds: float = 0.0
    io_bytes: int = 0


class _Stretches:
    """The length of the present stretch without progress, and the longest in each of the last steps that were seen."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._by_step: dict[int, float] = {}

    @property
    def longest_seconds(self) -> float:
        return max(self._by_step.values(), default=0.0)

    def remember(self, step: int) -> None:
        self._by_step[step] = max(self.seconds, self._by_step.get(step, 0.0))
        if len(self._by_step) > RECENT_STEPS:
            del self._by_step[next(iter(self._by_step))]


class HangRule:
    """Judges one worker. Time in which it waits for other ranks is never held against it.

    ``hang_seconds`` is the job's own limit for a step, where 0 means none. ``throttle`` is its share of a core.
    """

    def __init__(self, frozen_seconds: float, hang_seconds: float | None = None, throttle: float = 1.0) -> None:
        self._frozen_limit_seconds = frozen_seconds
        self._hang_seconds = math.inf if hang_seconds == 0 else hang_seconds
        self._min_cpu_share = min(MIN_CPU_SHARE, throttle / 2)
        self._last = self._window_start = Sample()
        self._working, self._waiting = _Stretches(), _Stretches()
        self._frozen_seconds = self._inert_seconds = 0.0
        self._window_seconds = self._waited_in_window_seconds = 0.0

    @property
    def overdue(self) -> bool:
        """Whether it has waited for others far longer than ever in a step. If all ranks have, they are deadlocked."""
        return self._last.phase == "step" and self._waiting.seconds >= self._limit_seconds(self._waiting)

    def observe(self, sample: Sample) -> str | None:
        """Why the worker counts as hung, if it does."""
        self._frozen_seconds = self._frozen_seconds + sample.seconds if sample.frozen else 0.0
        if sample.frozen:
            if self._frozen_seconds < self._frozen_limit_seconds:
                return None
            return f"is frozen: its process has been stopped for {self._frozen_seconds:.0f} s"
        self._time_stretches(sample)
        self._time_inertia(sample)
        self._last = sample
        if sample.phase == "step" and self._working.seconds >= self._limit_seconds(self._working):
            return (
                f"hangs: its step has made no progress for {self._working.seconds:.0f} s; "
                "if a step may take that long, raise hang_seconds"
            )
        if self._inert_seconds >= max(INERT_SECONDS, self._hang_seconds or STEP_FACTOR * self._working.longest_seconds):
            return (
                f"hangs: it has not computed, read or written for {self._inert_seconds:.0f} s "
                f"while {_DOING[sample.phase]}"
            )
        return None

    def _limit_seconds(self, stretches: _Stretches) -> float:
        limit_seconds = self._hang_seconds or max(STEP_SECONDS, STEP_FACTOR * stretches.longest_seconds)
        return max(limit_seconds, FIRST_STEP_SECONDS) if self._last.steps <= FIRST_STEPS else limit_seconds

    def _time_stretches(self, sample: Sample) -> None:
        last = self._last
        if sample.compiling:
            self._working.seconds = 0.0
            return
        if sample.ticks != last.ticks or sample.waiting != last.waiting:
            for stretches in (self._working, self._waiting):
                if last.phase == "step" and last.steps > 1:
                    stretches.remember(last.steps)
                stretches.seconds = 0.0
        (self._waiting if sample.waiting else self._working).seconds += sample.seconds

    def _time_inertia(self, sample: Sample) -> None:
        self._window_seconds += sample.seconds
        if sample.waiting:
            self._waited_in_window_seconds += sample.seconds
        if sample.ticks != self._last.ticks or sample.phase == "idle":
            self._inert_seconds = 0.0
        elif self._window_seconds >= WINDOW_SECONDS:
            active = (
                sample.cpu_seconds - self._window_start.cpu_seconds >= self._min_cpu_share * self._window_seconds
                or sample.io_bytes - self._window_start.io_bytes >= MIN_IO_BYTES
                # One that is stuck may still exchange a word with the others now and then.
                or self._waited_in_window_seconds >= self._window_seconds / 2
            )
            self._inert_seconds = 0.0 if active else self._inert_seconds + self._window_seconds
        else:
            return
        self._window_start = sample
        self._window_seconds = self._waited_in_window_seconds = 0.0
