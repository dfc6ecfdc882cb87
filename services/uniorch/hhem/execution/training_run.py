"""The run of a training job: its attempts, and what leads from each to the next."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from uniorch.core.plan import Plan
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Directive, Failure, Saved, StandbyReady, StepReport, Training, WorkerEnded
from uniorch.hhem.cost.mirrors import handover_seconds
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.account import Account, say
from uniorch.hhem.execution.launcher import Crew
from uniorch.hhem.execution.plans import Planned, node_of
from uniorch.hhem.execution.regrouping import TICK_SECONDS, Regrouping, review
from uniorch.hhem.execution.run import LAST_LINES_SECONDS, Run
from uniorch.hhem.execution.steering import Steering
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.wiring import Outcome, Wiring, failure_of, retry_while
from uniorch.hhem.state.jobs import Entry
from uniorch.hhem.state.store import StoreError
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.tasks import in_background

# An attempt's last events may come this long after the next has begun.
LATE_SECONDS = 10.0
# Until a job has shown how long it takes to regroup.
REGROUP_SECONDS = 1.0

log = logging.getLogger(__name__)


class TrainingRun(Run):
    """The run of a training job, which plans for its devices and keeps adjusting.

    In place, a failure or a move ends an attempt, and the next takes its workers over. Otherwise a move saves and
    starts all workers anew, and a failure ends the run.
    """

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
        if adopted and entry.status.plan:
            self.in_place = entry.status.in_place or self._changes_in_place(entry.status.plan)

    async def run(self) -> Outcome:
        try:
            try:
                async with in_background(self.regrouping.watch_cuts()):
                    outcome = await self._attempts()
            except Exception as error:
                if not self._supervisors:
                    raise
                outcome = Outcome(failure_of(error))
            await self._end_workers()
        finally:
            for task in self._retiring:
                task.cancel()
            await asyncio.gather(
                *self._retiring, *(each.close() for each in self._supervisors.values()), return_exceptions=True
            )
        self.entry.at_checkpoint, done = outcome.complete, outcome.complete and self._done
        if not done and not self.entry.record.cancelled and (outcome.failure or self.stopping):
            self._account.interrupted(
                outcome.failure.message if outcome.failure else self.stopping, planned=not outcome.failure
            )
        return Outcome(outcome.failure, done)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(device for device in self.entry.status.devices if device not in self.regrouping.releasing)

    @property
    def move_seconds(self) -> float:
        return self._fixed_move_seconds() + self._handover_seconds

    def resize(self, devices: set[str], reason: str) -> None:
        """Of the devices that it holds, the job goes on with these. One that cannot in time is stopped instead."""
        regrouping, released = self.regrouping, set(self.devices) - devices
        regrouping.releasing, regrouping.why_releasing = set(self.entry.status.devices) - devices, reason
        regrouping.missing -= devices
        regrouping.changed.set()

        def enforce() -> None:
            if released & regrouping.releasing and not self.stopping and not self.ended:
                self.stop(reason)

        if released:
            self.entry.note(preemptions=self.entry.status.preemptions + 1)
            asyncio.get_running_loop().call_later(self._grace_seconds if devices and self._has_state else 0, enforce)

    def expects(self, attempt: int, node: str | None) -> bool:
        """A node may be an attempt behind while the next is on its way to it."""
        supervisor, newest = self._supervisors.get(""), self.entry.status.attempt
        if not self.in_place or supervisor is None or node is None:
            return attempt == newest or (self.in_place and attempt < newest)
        return attempt <= newest and node in set(map(node_of, self._roster.busy))

    @property
    def _done(self) -> bool:
        return 0 < self.entry.status.steps <= self.entry.status.step

    @property
    def _has_state(self) -> bool:
        return super()._has_state or (self.in_place and self.entry.status.in_place and bool(self.entry.status.step))

    def _fixed_move_seconds(self) -> float:
        """What a move costs beyond the transfer of the state. In place, the last one tells."""
        if not self.in_place:
            return super().move_seconds
        moves = (each for each in reversed(self.entry.status.interruptions) if each.in_place and each.planned)
        return next((max(each.seconds - self._handover_seconds, each.seconds / 2) for each in moves), REGROUP_SECONDS)

    def _changes_in_place(self, plan: Plan) -> bool:
        """A single worker has no mirror, but can hand its state to one that joins."""
        return plan.recovery == "peers" or (len(plan.devices) == 1 and self._job.recovery == "peers")

    async def _attempts(self) -> Outcome:
        if self.adopted:
            outcome, steering = await self._adopt()
        else:
            planned = await self._unless_stopped(self._plans.search(self._nodes()))
            outcome, steering = await self._attempt(planned, None)
        while True:
            move, self._move = self._move, None
            if outcome.complete and move and not (self.in_place or self.stopping or self._done):
                if not move.plan.ranks.keys() <= set(self.devices):  # Idle ones may have gone to another job.
                    return outcome
                self._account.interrupted(move.reason, planned=True)
                say(self._wiring.jobs, self.entry, move.reason)
                await self._end_workers()
                outcome, steering = await self._attempt(move, None)
                continue
            following = await self._after(outcome, steering, move) if self.in_place else outcome
            if isinstance(following, Outcome):
                return following
            outcome, steering = await self._attempt(following, self._supervisors[""])

    async def _after(self, outcome: Outcome, steering: Steering, move: Planned | None) -> Planned | Outcome:
        """The plan of the next attempt in place, or else the run's outcome."""
        status, failure, regrouping = self.entry.status, outcome.failure, self.regrouping
        if self.aborted or outcome.complete or (failure and not failure.transient):
            return outcome
        if failure and status.saved_step == status.step > 0 and (self._done or self.stopping):
            return Outcome(complete=True)
        regrouping.take_losses(outcome, [device.id for device in self._supervisors[""].members])
        if failure:
            if not self._roster.holders or not (status.in_place or steering.plan.recovery == "peers"):
                return outcome
            if self.entry.record.consecutive_failures > self._job.scheduling.retries:
                return outcome
            self._fruitless.append(failure.message)
            if (more := len(self._fruitless) - 1) > self._job.scheduling.retries:
                message = f"{self._fruitless[0]} (then {more} more attempts failed; the last: {failure.message})"
                return Outcome(Failure(message))
            self._account.failed(failure.message)
            self._explain(f"recovering, since {failure.message}")
        elif move and regrouping.can_move_to(move.plan):
            self._account.interrupted(move.reason, planned=True)
            say(self._wiring.jobs, self.entry, move.reason)
            return move
        else:
            self._account.interrupted("it paused for a change that is no longer due", planned=True)
        present = await steering.present()
        return await regrouping.quick_plan(present) or await self._wait_for_devices(present)

    async def _wait_for_devices(self, present: Planned) -> Planned | Outcome:
        regrouping, notice = self.regrouping, "its other workers cannot hold the model, and wait for a replacement"
        self._explain(notice)
        say(self._wiring.jobs, self.entry, notice)
        self._wiring.jobs.advance(self.entry, state=JobState.STARTING, leavers=tuple(sorted(self._roster.holders)))
        self.waiting, tried = True, None
        self._wiring.fleet.on_change()
        try:
            while self._roster.holders and not self.stopping:
                regrouping.changed.clear()
                regrouping.give_back(self._supervisors[""].take_losses())
                news = tried != (tried := (regrouping.usable, review()))
                if news and (planned := await regrouping.quick_plan(present) or await regrouping.searched_plan()):
                    return planned
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(regrouping.changed.wait(), TICK_SECONDS)
            return Outcome()
        finally:
            self.waiting = False

    async def _adopt(self) -> tuple[Outcome, Steering]:
        status, plan = self.entry.status, self.entry.status.plan
        assert plan is not None
        held, ranks = set(status.devices), plan.ranks.keys()
        leavers = [device for name in status.leavers if name not in ranks for device in self._plans.devices([name])]
        crew = Crew(status.in_place, tuple(leavers), self._plans.devices(held & set(status.standbys)))
        self._roster.holders = held & {*ranks, *status.leavers}
        self._roster.hire(crew.standbys)
        if ranks <= held:
            return await self._supervise(plan, None, crew, adopt=True)
        self._supervisor(plan, crew, lambda event: None)  # The job waited for devices, and goes on doing so.
        self.regrouping.missing = ranks - held
        return Outcome(paused=True), self._steering(plan, None)

    async def _attempt(self, planned: Planned, before: Supervisor | None) -> tuple[Outcome, Steering]:
        """It takes over the workers of the attempt ``before``, if there is one."""
        plan = planned.plan
        if before:
            crew = self.regrouping.crew(plan, before)
            if plan.recovery != "peers" and plan.recovery_choice:
                say(self._wiring.jobs, self.entry, f"for now its state is kept once: {plan.recovery_choice.reason}")
        else:
            crew, self.in_place = Crew(), self._changes_in_place(plan)
            self._roster.holders = set(plan.ranks)
            self.regrouping.aim(planned._replace(reason=""))

        async def store() -> None:
            self._next_attempt(plan, crew)

        await retry_while(self.entry, StoreError, store)
        return await self._supervise(plan, planned.cost, crew, before=before)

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
            self._retiring.add(task := asyncio.ensure_future(self._retire(before, supervisor)))
            task.add_done_callback(self._retiring.discard)
        work = [steering.follow_steps(), steering.follow_lengths()]
        if self.in_place:
            work.append(self._regroup(supervisor, steering))
        async with in_background(*map(_logged, work)):
            outcome = await supervisor.outcome()
        steering.learn()
        return outcome, steering

    def _steering(self, plan: Plan, cost: CostModel | None) -> Steering:
        return Steering(self._wiring, self.entry, plan, cost, self._direct, self._propose, self._fixed_move_seconds)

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
            self.regrouping.aim(move)

    def _move_to(self, move: Planned) -> None:
        if self._move is None and not self._done and move.plan.ranks.keys() <= set(self.entry.status.devices):
            self._direct(Directive(pause=True) if self.in_place else Directive(stop=True, restart=True))
            self._move = move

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


async def _logged(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception:
        log.exception("a job is no longer steered, through a fault in the head")
