"""The ranks of each running attempt, and when its agent last answered for each."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

from uniorch.core.errors import NotFoundError, StaleAttemptError
from uniorch.core.worker_protocol import DEFAULT_STALL_SECONDS
from uniorch.rpc.tasks import Signal
from uniorch.tccl.topology import LinkSpeed, Rank, Topology, derive_topology

# An agent of release 0.1.0 speaks for its ranks only once they have started, which can take minutes.
START_SECONDS = 600.0


@dataclass
class RankTable:
    """One attempt's ranks, topology and secret, which the protos call its communicator.

    The ``overdue`` ranks have waited for others far longer than any step took.
    """

    attempt: int
    topology: Topology
    due: dict[int, float]
    stall_seconds: float
    overdue: set[int] = field(default_factory=set)
    secret: str = field(default_factory=lambda: secrets.token_hex(32))


class RankTables:
    """The newest rank table of each job."""

    def __init__(self, stall_seconds: float = DEFAULT_STALL_SECONDS) -> None:
        self.stall_seconds = stall_seconds
        self._by_job: dict[str, RankTable] = {}
        self._removed = Signal()

    def create(self, job_id: str, attempt: int, ranks: Sequence[Rank], links: Iterable[LinkSpeed]) -> RankTable:
        if job_id not in self._by_job or self._by_job[job_id].attempt < attempt:
            due = dict.fromkeys(range(len(ranks)), time.monotonic() + START_SECONDS)
            self._by_job[job_id] = RankTable(attempt, derive_topology(ranks, links), due, self.stall_seconds)
            self._removed.notify()
        return self._get(job_id, attempt)

    def delete(self, job_id: str, attempt: int) -> None:
        if job_id in self._by_job:
            self._get(job_id, attempt)
            del self._by_job[job_id]
            self._removed.notify()

    def beat(self, job_id: str, attempt: int, ranks: Iterable[int], overdue: Iterable[int] = ()) -> bool:
        """Returns whether all ranks are now overdue, which is a deadlock."""
        table = self._get(job_id, attempt)
        heard = table.due.keys() & set(ranks)
        table.due.update(dict.fromkeys(heard, time.monotonic() + self.stall_seconds))
        table.overdue -= heard
        table.overdue |= heard.intersection(overdue)
        return len(table.overdue) == len(table.due)

    async def watch(self, job_id: str, attempt: int) -> AsyncIterator[list[int]]:
        """The stalled ranks: at once, and then whenever they change."""
        table, reported = self._get(job_id, attempt), None
        interval = min(2.0, self.stall_seconds / 4)
        while self._by_job.get(job_id) is table:
            now = time.monotonic()
            stalled = [rank for rank, due in table.due.items() if due < now]
            if stalled != reported:
                yield (reported := stalled)
            slept_from = time.monotonic()
            await self._removed.wait(interval)
            # If this process was suspended, it heard nobody through no fault of the ranks.
            if (overslept := time.monotonic() - slept_from - interval) > interval:
                table.due = {rank: due + overslept for rank, due in table.due.items()}

    def _get(self, job_id: str, attempt: int) -> RankTable:
        table = self._by_job.get(job_id)
        if table is None or table.attempt < attempt:
            raise NotFoundError(f"job {job_id} has no communicator for attempt {attempt}")
        if table.attempt > attempt:
            raise StaleAttemptError(f"job {job_id} is at attempt {table.attempt}, not {attempt}")
        return table
