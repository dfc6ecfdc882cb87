"""A training job during one attempt: what its workers report, and the moves that this leads to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from uniorch.core.plan import Plan
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Directive, Failure, Saved, StandbyReady, StepReport, Training, WorkerEnded
from uniorch.hhem.cost.mirrors import handover_seconds
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.account import Account, say
from uniorch.hhem.execution.launcher import Crew
from uniorch.hhem.execution.plans import Planned
from uniorch.hhem.execution.run import LAST_LINES_SECONDS, Run
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.training.regrouping import Regrouping
from uniorch.hhem.execution.training.steering import Steering
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.tasks import in_background, spawn

# An attempt's last events may come this long after the next has begun.
LATE_SECONDS = 10.0
# Until a job has shown how long it takes to regroup.
REGROUP_SECONDS = 1.0


class SteeredRun(Run):
    """The half of a training run that follows an attempt. A move that falls due ends it, and waits in ``_move``."""

    def __init__(self, wiring: Wiring, entry: Entry, *, adopted: bool = False) -> None:
        super().__init__(wiring, entry, adopted=adopted)
        self.regrouping, self._account = Regrouping(wiring, entry), Account(wiring.jobs, entry)
        self._roster = self.regrouping.roster
        self._move: Planned | None = None
        self._handover_seconds = 0.0
        self._training = asyncio.Event()
        # The causes of the failures since the last step.
        self._fruitless: list[str] = []
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(device for device in self.entry.status.devices if device not in self.regrouping.releasing)

    @property
    def move_seconds(self) -> float:
        return self._fixed_move_seconds() + self._handover_seconds

    @property
    def _done(self) -> bool:
        return 0 < self.entry.status.steps <= self.entry.status.step

    @property
    def _has_state(self) -> bool:
        return super()._has_state or (self.in_place and self.entry.status.in_place and bool(self.entry.status.step))

    def _fixed_move_seconds(self) -> float:
        """What a move costs beyond the transfer of the state. In place, the last one tells."""
        if not self.in_place:
            return self._restart_seconds()
        moves = (each for each in reversed(self.entry.status.interruptions) if each.in_place and each.planned)
        return next((max(each.seconds - self._handover_seconds, each.seconds / 2) for each in moves), REGROUP_SECONDS)

    async def _supervise(
        self, plan: Plan, cost: CostModel | None, crew: Crew, *, adopt: bool = False, before: Supervisor | None = None
    ) -> tuple[Outcome, Steering]:
        self._training.clear()
        if adopt and self.entry.state is JobState.RUNNING:
            self._training.set()
        self._handover_seconds = handover_seconds(cost, plan) if cost else 0.0
        steering = self._steering(plan, cost)
        supervisor = self._supervisor(plan, crew, partial(self._note, self.entry.status.attempt, steering))
        supervisor.begin(adopt=adopt)
        if before:
            self._retiring.add(task := spawn(self._retire(before, supervisor)))
            task.add_done_callback(self._retiring.discard)
        work = [self._kept("the balancer", steering.follow_steps), self._kept("the planner", steering.follow_lengths)]
        if self.in_place:
            work.append(self._kept("the regrouping", partial(self._regroup, supervisor, steering)))
        async with in_background(*work):
            outcome = await supervisor.outcome()
        steering.learn()
        return outcome, steering

    async def _kept(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        await self._wiring.vitals.keep_running(f"{name} of job {self.entry.status.id}", work)

    def _steering(self, plan: Plan, cost: CostModel | None) -> Steering:
        prices = self._fixed_move_seconds, self._restart_seconds
        return Steering(self._wiring, self.entry, plan, cost, self._direct, self._propose, *prices)

    async def _retire(self, old: Supervisor, new: Supervisor) -> None:
        """The nodes that the next attempt leaves out would never hear of it."""
        await asyncio.gather(old.stop(set(old.nodes) - set(new.nodes)), old.close(LATE_SECONDS))

    async def _end_workers(self) -> None:
        supervisor = self._supervisors[""]
        await supervisor.stop()
        await supervisor.close(LAST_LINES_SECONDS)
        if self._retiring:
            await asyncio.wait(self._retiring, timeout=LATE_SECONDS)
        self._roster.forget(self._roster.busy)
        del self._supervisors[""]

    async def _regroup(self, supervisor: Supervisor, steering: Steering) -> None:
        await self._training.wait()
        if move := await self.regrouping.next_move(supervisor, steering):
            self._move_to(move)
        elif not self.stopping:
            self.stop(self.regrouping.why_releasing)

    def _direct(self, directive: Directive) -> None:
        """Not once the workers have been asked to stop or pause, which a new directive would undo."""
        if not self.stopping and self._move is None:
            self._supervisors[""].direct(directive)

    def _propose(self, move: Planned) -> None:
        plan = self.entry.status.plan
        if not self.in_place:
            self._move_to(move)
        elif plan and not self.regrouping.growing(plan):
            (self._move_to if move.by_checkpoint else self.regrouping.aim)(move)

    def _move_to(self, move: Planned) -> None:
        if self._move is None and not self._done and move.plan.ranks.keys() <= set(self.entry.status.devices):
            self._direct(Directive(pause=True) if self._stays_for(move) else Directive(stop=True, restart=True))
            self._move = move

    def _stays_for(self, move: Planned) -> bool:
        """Whether the workers stay alive through it."""
        return self.in_place and not move.by_checkpoint

    def _explain(self, reason: str) -> None:
        if not self.stopping:
            self.entry.note(reason=reason)

    def _note(self, attempt: int, steering: Steering, event: object) -> None:
        entry, roster = self.entry, self._roster
        if isinstance(event, Saved):
            self._saved(event.step)
        elif attempt != entry.status.attempt:
            return
        elif isinstance(event, Worker) and event.device in steering.plan.ranks:
            self._add_worker(event)
        elif isinstance(event, Training):
            self._began(event, steering)
        elif isinstance(event, StepReport):
            self._stepped(event)
            steering.observe(event)
        elif isinstance(event, StandbyReady) and event.device in roster.starting:
            roster.starting.remove(event.device)
            roster.ready.add(event.device)
            self.regrouping.changed.set()
        elif isinstance(event, Failure) and event.device in roster.starting | roster.ready:
            say(self._wiring.jobs, entry, f"the standby on {event.device} failed: {event.message}")
            self.regrouping.failed([event.device], standby=True)
        elif isinstance(event, WorkerEnded):
            roster.forget([event.device])
            self.regrouping.changed.set()

    def _began(self, event: Training, steering: Steering) -> None:
        entry, in_place = self.entry, self.entry.status.in_place
        if self._wiring.jobs.learn_lengths(entry, event.lengths):
            steering.lengths_changed.set()
        if entry.state is not JobState.RUNNING:
            self._account.resumed(event, steering.plan, in_place=in_place)
            saved_step = max(event.saved_step, entry.status.saved_step) if event.source == "peers" else event.step
            if event.source != "peers" and in_place and entry.status.started_at:
                entry.record = replace(entry.record, consecutive_failures=entry.record.consecutive_failures + 1)
            self._explain("")
            self._now_running(step=event.step, saved_step=saved_step, leavers=())
        self._roster.settle(steering.plan, time.monotonic())
        self._training.set()

    def _stepped(self, report: StepReport) -> None:
        """Only a step that the job never reached before makes up for a return to its checkpoint."""
        entry = self.entry
        entry.note(step=report.step)
        self._account.stepped(report)
        self._roster.steps += 1
        self._fruitless.clear()
        if report.step > entry.furthest_step:
            entry.furthest_step = report.step
            if self.in_place and entry.record.consecutive_failures:
                self._wiring.jobs.advance(entry, {"consecutive_failures": 0}, announce=False)
