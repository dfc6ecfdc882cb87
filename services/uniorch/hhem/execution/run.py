"""Runs: each is a job's time on one allocation of devices, in one or more attempts."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from uniorch.core.cluster import Device, Node
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Directive
from uniorch.hhem.errands import OverdueError
from uniorch.hhem.execution.account import say
from uniorch.hhem.execution.launcher import Crew
from uniorch.hhem.execution.plans import Plans, state_bytes
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.wiring import Outcome, Wiring, retry_while
from uniorch.hhem.state.database import StoreError
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.convert import to_message, work_fields
from uniorch.v1 import hal_pb2

# Until a job has shown how long it takes to start.
RESTART_SECONDS = 15.0
# A script has this long from SIGTERM to save and end.
SCRIPT_GRACE_SECONDS = 30.0
# A training job has this long to stop, beyond the time for some of its longest steps and for a save to a slow disk.
STOP_SECONDS, STOP_STEPS = 60.0, 3
DISK_BYTES_PER_SECOND = 2e7
# Workers that have ended get this long to deliver their last lines.
LAST_LINES_SECONDS = 2.0
# A job from a backup skips so many numbers, since its output shuts out any attempt below the last that wrote there.
UNKNOWN_ATTEMPTS = 1000

T = TypeVar("T")


class StoppedError(Exception):
    """The end of a run that stops before it has had any worker."""


class Run(ABC):
    """A job on the devices that it was given, until it gives them up.

    ``stopping`` is why it was told to stop, and ``aborted`` says that it may not save. An ``adopted`` run goes on with
    the workers of an earlier head. One that changes ``in_place`` may be ``waiting`` for devices, with its workers idle.
    """

    def __init__(self, wiring: Wiring, entry: Entry, *, adopted: bool = False) -> None:
        self.entry, self.stopping, self.adopted = entry, "", adopted
        self.in_place = self.waiting = self.aborted = self.ended = False
        self._start_seconds = 0.0
        self._wiring, self._plans = wiring, Plans(wiring, entry)
        self._supervisors: dict[str, Supervisor] = {}
        self._stopped = asyncio.Event()

    @abstractmethod
    async def run(self) -> Outcome:
        """``complete`` in the outcome means that the whole job is done."""

    @property
    def devices(self) -> tuple[str, ...]:
        """Those that it holds, and is not about to give up."""
        return self.entry.status.devices

    @property
    def move_seconds(self) -> float:
        return self._restart_seconds()

    def _restart_seconds(self) -> float:
        """Saving and loading a checkpoint is taken to cost as much again as half a start."""
        return 1.5 * self._start_seconds or RESTART_SECONDS

    def expects(self, attempt: int, node: str | None) -> bool:
        """Whether that node's workers of that attempt are still of use."""
        return attempt == self.entry.status.attempt

    def stop(self, reason: str, *, force: bool = False) -> None:
        """Workers that have state save first, unless forced, and are killed if they have not by a deadline."""
        first, self.stopping = not self.stopping, reason
        self.entry.note(reason=f"stopping: {reason}")
        self._stopped.set()
        if force or not self._has_state:
            self._abort()
        elif first:
            for supervisor in self._supervisors.values():
                self._ask_to_stop(supervisor)
            asyncio.get_running_loop().call_later(seconds := self._grace_seconds, self._overdue, seconds)

    @property
    def _job(self) -> Job:
        return self._plans.job

    @property
    def _has_state(self) -> bool:
        return self.entry.state is JobState.RUNNING

    @property
    def _grace_seconds(self) -> float:
        plan = self.entry.status.plan
        if plan is None:
            return STOP_SECONDS
        step_seconds = max(self.entry.longest_seconds, plan.step_seconds)
        return STOP_SECONDS + STOP_STEPS * step_seconds + state_bytes(plan) / DISK_BYTES_PER_SECOND

    def _overdue(self, seconds: float) -> None:
        if not (self.ended or self.aborted):
            say(self._wiring.jobs, self.entry, f"the workers have not stopped within {seconds:.0f} s, and are killed")
            self._abort()

    def _abort(self) -> None:
        self.aborted = True
        for supervisor in self._supervisors.values():
            supervisor.abort()

    def _ask_to_stop(self, supervisor: Supervisor) -> None:
        supervisor.direct(Directive(stop=True, restart=True))

    def _nodes(self) -> list[Node]:
        return self._plans.nodes(self.entry.status.devices)

    def _next_attempt(self, plan: Plan | None, crew: Crew | None = None) -> None:
        """Stored before any worker starts, so that a later head knows what to look for."""
        crew = crew or Crew()
        unknown = UNKNOWN_ATTEMPTS if self.entry.record.restored and isinstance(self.entry.work, Job) else 0
        self._wiring.jobs.update(
            self.entry,
            {"restored": False},
            state=JobState.STARTING,
            attempt=self.entry.status.attempt + unknown + 1,
            plan=plan,
            workers=(),
            in_place=crew.in_place,
            leavers=tuple(device.id for device in crew.leavers),
            standbys=tuple(device.id for device in crew.standbys),
        )

    async def _store_attempt(self, plan: Plan | None, crew: Crew | None = None) -> None:
        """Waits out a full disk."""

        async def store() -> None:
            self._next_attempt(plan, crew)

        try:
            await store()
        except StoreError:
            await self._unless_stopped(retry_while(self.entry, StoreError, store))

    def _supervisor(
        self, plan: Plan, crew: Crew, note: Callable[[object], None], part: str = "", **details: Any
    ) -> Supervisor:
        """``part`` tells apart the sets of workers that one attempt has at a time."""
        entry, status = self.entry, self.entry.status
        fields = {"job_id": status.id + part, "attempt": status.attempt, "plan": plan, "output": status.output}
        fields |= {"resume": entry.resume, "team": status.team, "unix_user": self._wiring.teams.unix_user(status.team)}
        request = to_message({**fields, **details}, hal_pb2.StartWorkersRequest)
        request.MergeFrom(hal_pb2.StartWorkersRequest(**work_fields(entry.work)))
        supervisor = self._supervisors[part] = Supervisor(self._wiring, entry, request, plan, crew, note)
        if self.aborted:
            supervisor.abort()
        elif self.stopping:
            self._ask_to_stop(supervisor)
        return supervisor

    async def _run_workers(
        self, plan: Plan, note: Callable[[object], None], *, adopt: bool = False, part: str = "", **details: Any
    ) -> Outcome:
        """From their start to their end. Cancelling this leaves them running, for the next head to adopt."""
        if self.stopping and not adopt:
            raise StoppedError
        supervisor = self._supervisor(plan, Crew(), note, part, **details)
        try:
            supervisor.begin(adopt=adopt)
            outcome = await supervisor.outcome()
            await supervisor.stop()
            await supervisor.close(LAST_LINES_SECONDS)
            return outcome
        finally:
            del self._supervisors[part]
            await supervisor.close()

    async def _read_files(self) -> None:
        """They may have changed while the job waited. If they do not answer, it waits on without devices."""
        entry = self.entry
        if entry.facts is None or not entry.status.started_at:
            try:
                entry.facts = await self._unless_stopped(self._plans.read_again())
            except OverdueError:
                entry.facts = None
                raise StoppedError from None

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(work), asyncio.ensure_future(self._stopped.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done():
                raise StoppedError
            return tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()

    def _add_worker(self, worker: Worker) -> None:
        workers = {each.device: each for each in (*self.entry.status.workers, worker)}
        self.entry.note(workers=tuple(sorted(workers.values(), key=lambda each: (each.rank, each.device))))

    def _now_running(self, **changes: Any) -> None:
        if not (self._start_seconds or self.adopted):
            self._start_seconds = time.time() - self.entry.record.launched_at
        started_at = self.entry.status.started_at or time.time()
        self._wiring.jobs.advance(self.entry, state=JobState.RUNNING, started_at=started_at, **changes)

    def _saved(self, step: int) -> None:
        if step > self.entry.status.saved_step:
            self._wiring.jobs.advance(self.entry, {"consecutive_failures": 0}, announce=False, saved_step=step)


class ScriptRun(Run):
    """The run of a user's own command, once for each device."""

    async def run(self) -> Outcome:
        devices: list[Device] = [device for node in self._nodes() for device in node.devices]
        if not self.adopted:
            await self._store_attempt(None)
        outcome = await self._run_workers(Plan((), tuple(devices)), self._note, adopt=self.adopted)
        return Outcome() if self.stopping and outcome.failure else outcome

    @property
    def _grace_seconds(self) -> float:
        return SCRIPT_GRACE_SECONDS

    def _note(self, event: object) -> None:
        if isinstance(event, Worker):
            self._add_worker(event)
            status = self.entry.status
            if len(status.workers) == len(status.devices) and self.entry.state is not JobState.RUNNING:
                self._now_running()
