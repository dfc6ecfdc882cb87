"""Runs: each is a job's time on one allocation of devices, in one or more attempts."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Directive, Saved, StepReport, Training
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.supervisor import ADOPT_SECONDS, Outcome, Supervisor, Wiring, retry_while_unavailable
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.rebalance.balancer import Balancer
from uniorch.hhem.state.jobs import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.convert import to_message, work_fields
from uniorch.rpc.tasks import in_background
from uniorch.v1 import hal_pb2

# Until a job has shown how long it takes to start.
RESTART_SECONDS = 15.0
STEER_SECONDS = 0.1
LEARN_SECONDS = 60.0
# A script has this long from SIGTERM to save and end.
SCRIPT_GRACE_SECONDS = 30.0

T = TypeVar("T")


class PlanningError(UniOrchError):
    """A planning failure: the job does not fit the devices that it was given."""


class StoppedError(Exception):
    """The end of a run that was told to stop before it had any worker."""


class Run(ABC):
    """A job on the devices that it was given, until it gives them up.

    ``stopping`` is why it was told to stop. An ``adopted`` run goes on with the workers of an earlier head.
    """

    def __init__(self, wiring: Wiring, entry: Entry, *, adopted: bool = False) -> None:
        self.entry, self.stopping, self.adopted = entry, "", adopted
        self.start_seconds = 0.0
        self._wiring = wiring
        self._supervisors: dict[str, Supervisor] = {}
        self._stopped = asyncio.Event()

    @abstractmethod
    async def run(self) -> Outcome:
        """``complete`` in the outcome means that the whole job is done."""

    def stop(self, reason: str, *, force: bool = False) -> None:
        """Workers that are running save first, unless forced. Any others have nothing to save."""
        first, self.stopping = not self.stopping, reason
        self.entry.note(reason=f"stopping: {reason}")
        self._stopped.set()
        for supervisor in self._supervisors.values():
            if force or self.entry.state is not JobState.RUNNING:
                supervisor.abort()
            elif first:
                self._ask_to_stop(supervisor)

    def _ask_to_stop(self, supervisor: Supervisor) -> None:
        supervisor.direct(Directive(stop=True, restart=True))

    def _nodes(self) -> list[Node]:
        devices = self.entry.status.devices
        nodes = (self._wiring.fleet.member(name).node for name in dict.fromkeys(d.split("/")[0] for d in devices))
        return list(map(self._wiring.modeller.catalogue().completed, narrowed(nodes, devices)))

    def _next_attempt(self, plan: Plan | None) -> None:
        """Stored before any worker starts, so that no later head starts the same attempt again."""
        attempt = self.entry.status.attempt + 1
        self._wiring.jobs.update(self.entry, state=JobState.STARTING, attempt=attempt, plan=plan, workers=())

    async def _run_workers(
        self, plan: Plan, note: Callable[[object], None], *, adopt: bool = False, part: str = "", **details: Any
    ) -> Outcome:
        """``part`` tells apart the sets of workers that one attempt has at a time."""
        entry, status = self.entry, self.entry.status
        if self.stopping and not adopt:
            raise StoppedError
        fields = {"job_id": status.id + part, "attempt": status.attempt, "plan": plan, "output": status.output}
        fields |= {"resume": entry.resume, "team": status.team, "unix_user": self._wiring.teams.unix_user(status.team)}
        request = to_message({**fields, **details}, hal_pb2.StartWorkersRequest)
        request.MergeFrom(hal_pb2.StartWorkersRequest(**work_fields(entry.work)))
        supervisor = self._supervisors[part] = Supervisor(self._wiring, entry, request, plan.devices, note)
        if self.stopping:
            self._ask_to_stop(supervisor)
        try:
            return await supervisor.run(adopt=adopt)
        finally:
            del self._supervisors[part]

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

    async def _cost(self, job: Job, nodes: Sequence[Node]) -> CostModel:
        try:
            links = await retry_while_unavailable(self.entry, lambda: self._wiring.fleet.links(nodes))
        except UniOrchError as error:
            raise UnavailableError(str(error)) from None
        return await self._wiring.modeller.cost(job, nodes, links)

    async def _plan(self, job: Job, nodes: Sequence[Node]) -> tuple[Plan, CostModel]:
        cost = await self._cost(job, nodes)
        try:
            return await asyncio.to_thread(plan_job, cost, compare=False), cost
        except InputError as error:
            raise PlanningError(str(error)) from None

    def _add_worker(self, worker: Worker) -> None:
        workers = {each.device: each for each in (*self.entry.status.workers, worker)}
        self.entry.note(workers=tuple(sorted(workers.values(), key=lambda each: (each.rank, each.device))))

    def _now_running(self, **changes: Any) -> None:
        self.start_seconds = self.start_seconds or (0 if self.adopted else time.time() - self.entry.record.launched_at)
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
            self._next_attempt(None)
        outcome = await self._run_workers(Plan((), tuple(devices)), self._note, adopt=self.adopted)
        return Outcome() if self.stopping and outcome.failure else outcome

    def _ask_to_stop(self, supervisor: Supervisor) -> None:
        super()._ask_to_stop(supervisor)
        asyncio.get_running_loop().call_later(SCRIPT_GRACE_SECONDS, supervisor.abort)

    def _note(self, event: object) -> None:
        if isinstance(event, Worker):
            self._add_worker(event)
            status = self.entry.status
            if len(status.workers) == len(status.devices) and self.entry.state is not JobState.RUNNING:
                self._now_running()


class TrainingRun(Run):
    """The run of a training job, which plans for its devices and keeps adjusting.

    Each move of layers ends one attempt, and the next resumes.
    """

    def __init__(self, wiring: Wiring, entry: Entry, *, adopted: bool = False) -> None:
        super().__init__(wiring, entry, adopted=adopted)
        assert isinstance(entry.work, Job)
        self._job = entry.work
        self._balancer: Balancer | None = None
        self._next: Balancer | None = None
        self._stepped = asyncio.Event()

    async def run(self) -> Outcome:
        if self.adopted:
            assert self.entry.status.plan is not None
            outcome = await self._attempt(self.entry.status.plan, adopt=True)
        else:
            self._next, outcome = Balancer(*await self._unless_stopped(self._plan(self._job, self._nodes()))), None
        while self._next and (not outcome or (outcome.complete and not self.stopping and not self._done)):
            self._balancer, self._next = self._next, None
            self._next_attempt(self._balancer.plan)
            outcome = await self._attempt(self._balancer.plan)
        assert outcome is not None
        self.entry.at_checkpoint = outcome.complete
        return Outcome(outcome.failure, outcome.complete and self._done)

    @property
    def _done(self) -> bool:
        return self.entry.status.step >= self._job.steps

    async def _attempt(self, plan: Plan, *, adopt: bool = False) -> Outcome:
        async with in_background(self._steer(plan)):
            outcome = await self._run_workers(plan, self._note, adopt=adopt)
        if self._balancer:
            self._wiring.modeller.factors.learn(self._balancer.learnt(time.time()))
        return outcome

    async def _steer(self, plan: Plan) -> None:
        """Acts on the newest steps, but not more often than would keep this process busy."""
        if self._balancer is None:
            await self._wiring.fleet.wait_until_up({device.node for device in plan.devices}, ADOPT_SECONDS)
            self._balancer = Balancer(plan, await self._wiring.modeller.cost(self._job, self._nodes()))
        balancer, learnt_at = self._balancer, time.monotonic()
        while self._next is None:
            await self._stepped.wait()
            self._stepped.clear()
            if self.stopping or not self._supervisors:
                return
            if directive := balancer.directive():
                self._supervisors[""].direct(directive)
            # Saving and loading a checkpoint is taken to cost as much again as half a start.
            move_seconds = 1.5 * (self.start_seconds or RESTART_SECONDS)
            if move := balancer.better_cut(self._job.steps - self.entry.status.step, move_seconds, time.time()):
                self._next = Balancer(*move)
                self._ask_to_stop(self._supervisors[""])
            if time.monotonic() - learnt_at > LEARN_SECONDS:
                self._wiring.modeller.factors.learn(balancer.learnt(time.time()))
                learnt_at = time.monotonic()
            await asyncio.sleep(STEER_SECONDS)

    def _note(self, event: object) -> None:
        if isinstance(event, Worker):
            self._add_worker(event)
        elif isinstance(event, Training):
            self._now_running(step=event.step, saved_step=event.step)
        elif isinstance(event, StepReport):
            self.entry.note(step=event.step)
            if self._balancer:
                self._balancer.observe(event)
                self._stepped.set()
        elif isinstance(event, Saved):
            self._saved(event.step)
