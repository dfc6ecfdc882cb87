"""Errands: the work that a user's job causes in the head, such as reading its files and planning it.

None runs on the head's loop, so a job can hold up only itself.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from uniorch.core.errors import InputError
from uniorch.core.job import Job
from uniorch.rpc.tasks import Lanes

# How many run at once for one team, or for one running job.
READS_AT_ONCE, PLANS_AT_ONCE = 8, 4
LEAST_MEMORY_BYTES = 256 << 20

T = TypeVar("T")


class OverdueError(InputError):
    """An errand has passed its deadline."""


@dataclass(frozen=True)
class Bounds:
    file_seconds: float = 30.0
    plan_seconds: float = 600.0
    memory_bytes: int = 4 << 30


class Errands:
    """Runs them in threads, for a head that serves one command. Such a thread is given up, but cannot be stopped.

    ``lane`` says whose errand it is, and ``doing`` begins a sentence about it. ``work`` must be picklable.
    """

    def __init__(self, bounds: Bounds = Bounds()) -> None:
        self.bounds = bounds
        self._reads, self._plans = Lanes(READS_AT_ONCE), Lanes(PLANS_AT_ONCE)

    async def read(self, lane: str, doing: str, work: Callable[[], T], *, extra_seconds: float = 0.0) -> T:
        remedy = "check that its file system answers"
        return await self._by(self.bounds.file_seconds + extra_seconds, self._reads, lane, doing, remedy, work)

    async def plan(self, lane: str, doing: str, work: Callable[[], T]) -> T:
        remedy = "check the sizes in the job and its model, or give a layout"
        return await self._by(self.bounds.plan_seconds, self._plans, lane, doing, remedy, work)

    async def plan_for(self, lane: str, job: Job, work: Callable[[], T]) -> T:
        return await self.plan(lane, f"{job.source}: planning it", work)

    async def warm_up(self) -> None:
        """Makes the first errand as quick as the others."""

    async def aclose(self) -> None:
        """Ends whatever runs them."""

    async def _run(self, doing: str, work: Callable[[], T]) -> T:
        return await Lanes(1).in_thread(None, work)

    async def _by(self, seconds: float, lanes: Lanes, lane: str, doing: str, remedy: str, work: Callable[[], T]) -> T:
        async with lanes[lane]:
            running = asyncio.ensure_future(self._run(doing, work))
            try:
                if not (await asyncio.wait([running], timeout=seconds))[0]:
                    raise OverdueError(f"{doing} took over {seconds:.0f} s, which is the head's limit; {remedy}")
                return running.result()
            finally:
                running.cancel()
