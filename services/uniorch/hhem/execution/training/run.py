"""The run of a training job: its attempts, and what leads from each to the next."""

from __future__ import annotations

import asyncio

from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.execution.account import say
from uniorch.hhem.execution.launcher import Crew
from uniorch.hhem.execution.plans import Planned, node_of
from uniorch.hhem.execution.run import StoppedError
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.training.regrouping import TICK_SECONDS, review
from uniorch.hhem.execution.training.steered_run import SteeredRun
from uniorch.hhem.execution.training.steering import Steering
from uniorch.hhem.execution.wiring import Outcome, Wiring, failure_of
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.tasks import in_background, wait_at_most


class TrainingRun(SteeredRun):
    """The run of a training job, which plans for its devices and keeps adjusting.

    In place, a failure or a move ends an attempt, and the next takes its workers over. Otherwise a move saves and
    starts all workers anew, and a failure ends the run.
    """

    def __init__(self, wiring: Wiring, entry: Entry, *, adopted: bool = False) -> None:
        super().__init__(wiring, entry, adopted=adopted)
        if adopted and entry.status.plan:
            self.in_place = entry.status.in_place or self._changes_in_place(entry.status.plan)

    async def run(self) -> Outcome:
        try:
            try:
                async with in_background(self._kept("the probing", self.regrouping.watch_cuts)):
                    outcome = await self._attempts()
            except Exception as error:
                if not self._supervisors:
                    raise
                outcome = Outcome() if isinstance(error, StoppedError) else Outcome(failure_of(error))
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

    def _changes_in_place(self, plan: Plan) -> bool:
        """A single worker has no mirror, but can hand its state to one that joins."""
        return plan.recovery == "peers" or (len(plan.devices) == 1 and self._job.recovery == "peers")

    async def _attempts(self) -> Outcome:
        if self.adopted:
            outcome, steering = await self._adopt()
        else:
            await self._read_files()
            planned = await self._unless_stopped(self._plans.search(self._nodes()))
            outcome, steering = await self._attempt(planned, None)
        while True:
            move, self._move = self._move, None
            if outcome.complete and move and not (self._stays_for(move) or self.stopping or self._done):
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
                await wait_at_most(regrouping.changed, TICK_SECONDS)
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
            self.regrouping.aim(Planned(planned.plan, planned.cost))

        await self._store_attempt(plan, crew)
        return await self._supervise(plan, planned.cost, crew, before=before)
