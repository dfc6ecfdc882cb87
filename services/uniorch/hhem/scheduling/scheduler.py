"""The scheduler: asks the policy who should run, and makes it so."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection, Coroutine, Iterator, Mapping
from typing import Any

from uniorch.core.errors import LimitError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.scheduling import Decision, Demand, Policy, Snapshot
from uniorch.core.status import Problem
from uniorch.hhem.execution.account import say
from uniorch.hhem.execution.inference_run import InferenceRun
from uniorch.hhem.execution.lifecycle import OUT_OF_TIME, mark_output, time_lost, transition_after
from uniorch.hhem.execution.local_sgd import LocalSgdRun
from uniorch.hhem.execution.plans import PlanningError
from uniorch.hhem.execution.run import Run, ScriptRun, StoppedError
from uniorch.hhem.execution.training.run import TrainingRun
from uniorch.hhem.execution.wiring import Outcome, Wiring, failure_of
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.scheduling.decision import decide
from uniorch.hhem.scheduling.demands import Demands, usable_devices
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.resizing import Resizer
from uniorch.hhem.scheduling.snapshot import FreeDevices, is_preemptible, kept_without_restart
from uniorch.hhem.scheduling.suspects import Suspects
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.database import StoreError
from uniorch.hhem.state.entry import Entry, known_steps
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.tasks import spawn, wait_at_most

TICK_SECONDS = 1.0
# After a start of the head, the nodes that it knows get this long to come back before their work is given to others.
REJOIN_SECONDS = 5.0
# After a decision the scheduler rests for a multiple of the time that it took: a longer one if only new jobs have come.
REST_FACTOR, URGENT_REST_FACTOR = 12, 2
MAX_REST_SECONDS = 5.0
FORK_ROUND_SECONDS = 360.0
# With no turn of its loop for this long, the scheduler has stopped deciding.
STALLED_SECONDS = 60.0
TROUBLE_PAUSE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Scheduler:
    """The loop that starts and stops runs as the policy decides.

    A job that is being stopped shows to the policy as waiting. Its successor starts once the devices are free.
    """

    def __init__(self, wiring: Wiring, admission: Admission, policy: Policy) -> None:
        self.policy = policy
        self._wiring, self._jobs, self._admission = wiring, wiring.jobs, admission
        self._demands = Demands(wiring, admission, self.wake)
        self._suspects = Suspects(wiring)
        self.runs: dict[str, Run] = {}
        self._resizer = Resizer(wiring, self.runs)
        self._tasks: set[asyncio.Task[None]] = set()
        self._woken, self._urgent = asyncio.Event(), asyncio.Event()
        self._memory: object = None
        self._review_at = 0.0
        self._turned_at, self._trouble = time.monotonic(), ""
        wiring.vitals.checks.append(self._problems)
        wiring.fleet.on_change = wiring.jobs.on_lengths = self.wake

    def wake(self, *, urgent: bool = True) -> None:
        self._woken.set()
        if urgent:
            self._urgent.set()

    def is_current(self, part_id: str, attempt: int, node: str | None = None) -> bool:
        run = self.runs.get(part_id.partition(".")[0])
        return run is not None and run.expects(attempt, node)

    def adopt(self) -> None:
        """Takes over what an earlier head left running. A round of copies is not taken over, but done again."""
        for entry in list(self._jobs.entries.values()):
            is_planned = isinstance(entry.work, Job)
            if entry.status.devices and (entry.record.forked or (is_planned and entry.status.plan is None)):
                state, record, status = transition_after(entry, Outcome(), "")
                self._jobs.advance(entry, record, state=state, **status)
            elif entry.status.devices:
                run = _run_type(entry)(self._wiring, entry, adopted=True)
                if entry.record.cancelled:
                    run.stop("it was cancelled")
                self._begin(run)

    def cancel(self, entry: Entry, *, force: bool) -> None:
        if run := self.runs.get(entry.status.id):
            self._jobs.advance(entry, {"cancelled": True}, announce=False)
            run.stop("it was cancelled", force=force)
        else:
            self._jobs.advance(entry, {"cancelled": True}, state=JobState.CANCELLED, reason="", ended_at=time.time())
            self._demands.forget_ended()
            if entry.status.attempt:
                self._keep(mark_output(self._wiring, entry, entry.status))
        self.wake()

    def evict(self, node: str) -> None:
        """The preemptible jobs leave the node: in place where they can, and else by way of a checkpoint."""
        for run in self.runs.values():
            staying = {device for device in run.devices if not device.startswith(f"{node}/")}
            if is_preemptible(run.entry) and len(staying) < len(run.devices):
                if isinstance(run, TrainingRun) and run.in_place and staying and not run.stopping:
                    run.resize(staying, f"node '{node}' is drained")
                else:
                    run.stop(run.stopping or f"node '{node}' is drained")

    async def run(self) -> None:
        try:
            await self._wiring.fleet.wait_until_up(self._wiring.fleet.members, REJOIN_SECONDS)
            await self._wiring.vitals.keep_running("the scheduler", self._loop)
        finally:
            self._demands.forget_ended(everything=True)
            self._suspects.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _loop(self) -> None:
        seen: object = None
        while True:
            await wait_at_most(self._woken, TICK_SECONDS)
            self._stop_overdue()
            self._suspects.review()
            self._wiring.fleet.profiler.start(only_retries=True)
            ready = {node.name for node in self._wiring.fleet.ready()}
            self._wiring.teams.refresh()
            now = ready, self._wiring.teams.quotas, self._wiring.fabric.teams(), self._wiring.fabric.leaves()
            if self._jobs.entries and (self._woken.is_set() or now != seen or time.time() >= self._review_at):
                self._woken.clear()
                self._urgent.clear()
                started, seen = time.process_time(), now
                await self._guarded_pass(ready)
                await self._rest(time.process_time() - started)
            elif not self._jobs.entries:
                self._woken.clear()
            self._turned_at = time.monotonic()

    async def _rest(self, busy_seconds: float) -> None:
        least, most = (min(MAX_REST_SECONDS, factor * busy_seconds) for factor in (URGENT_REST_FACTOR, REST_FACTOR))
        await asyncio.sleep(least)
        await wait_at_most(self._urgent, most - least)

    async def _guarded_pass(self, ready: Collection[str]) -> None:
        """The error may name any team's job, so only an admin is told it."""
        try:
            await self._pass(ready)
            self._trouble = ""
        except Exception as error:
            log.error("no job can be scheduled: %s", error, exc_info=not isinstance(error, UniOrchError))
            self._memory, self._review_at, self._trouble = None, time.time() + TROUBLE_PAUSE_SECONDS, str(error)
            for entry in self._jobs.entries.values():
                if entry.state is JobState.QUEUED:
                    entry.note(reason="the scheduler is in trouble; 'uniorch health' on the head says why")

    async def _pass(self, ready: Collection[str]) -> None:
        fleet = self._wiring.fleet
        self._review_at = time.time() + 3600
        fleet.profiler.start()
        kinds, needs = self._admission.kinds, await self._demands.needs()
        if kinds is not self._admission.kinds:
            return self.wake()
        fit = {each.id for each in kinds.devices.values() if each.node in ready} - fleet.set_aside.devices.keys()
        usable = usable_devices(fit, needs, self.runs, kinds)
        short = self._resizer.top_up(needs, kinds, usable)
        usable -= self._resizer.protected()
        idle = usable.difference(*(run.entry.status.devices for run in self.runs.values()))
        if withheld := self._suspects.withheld(needs, kinds, idle) & idle:
            usable -= withheld
            self._review_at = time.time() + TICK_SECONDS
        demands = self._demands.of(needs, self.runs, kinds, usable, short)
        snapshot = Snapshot(
            time.time(), kinds.allocation(usable), tuple(demands), self._wiring.teams.quotas, kinds.chips, self._memory
        )
        self._review_at = min(self._review_at, self._demands.changes_at, self._resizer.changes_at)
        shown = {demand.id: self._holding(demand.id) for demand in demands}
        decision = await asyncio.to_thread(decide, self.policy, snapshot)
        self._memory = decision.memory
        if decision.review_seconds is not None:
            self._review_at = min(self._review_at, snapshot.now_seconds + decision.review_seconds)
        current = [
            each for each in demands if each.id in self._jobs.entries and self._holding(each.id) == shown[each.id]
        ]
        self._apply(decision, current, needs, kinds, usable)

    def _holding(self, job_id: str) -> tuple[Run, tuple[str, ...]] | None:
        """A decision for a job stands only while this is what it was."""
        return (run, run.devices) if (run := self.runs.get(job_id)) else None

    def _apply(
        self,
        decision: Decision,
        demands: list[Demand],
        needs: Mapping[Entry, Needs],
        kinds: DeviceKinds,
        usable: set[str],
    ) -> None:
        held = {device for run in self.runs.values() for device in run.entry.status.devices}
        spoken_for = {device for each in needs.values() for device in each.pinned}
        free = FreeDevices(
            (d for d in kinds.devices.values() if d.id in usable and d.id not in held), kinds, spoken_for
        )
        for demand in demands:
            run, target = self.runs.get(demand.id), decision.allocations.get(demand.id)
            if not run or run.stopping or (target == demand.held and demand.id not in decision.forked):
                continue
            if target is None:
                if demand.held:
                    run.stop(f"preempted: {decision.reasons[demand.id]}")
            elif demand.id in decision.forked and not run.entry.record.forked:
                run.stop("it is forked into a copy on each node")
            elif isinstance(run, TrainingRun) and run.in_place:
                self._resizer.resize(run, target, free, needs[run.entry], kinds)
            elif kept := kept_without_restart(run.entry, target, kinds):
                if kept != run.entry.status.devices:
                    self._jobs.advance(run.entry, announce=False, devices=kept)
                    self.wake()
            else:
                run.stop(f"it moves from {sum(demand.held.values())} to {sum(target.values())} devices")
        absences = self._wiring.fleet.absences()
        for entry in (self._jobs.entries[demand.id] for demand in demands if demand.id not in self.runs):
            if (target := decision.allocations.get(entry.status.id)) is None:
                self._jobs.explain(entry, decision.reasons[entry.status.id] + absences)
            elif devices := free.take(target, needs[entry].pinned or entry.fallback):
                forked = entry.status.id in decision.forked and len({device.node for device in devices}) > 1
                try:
                    self._jobs.allocate(entry, devices, self._wiring.teams.limits(entry.status.team), forked=forked)
                except LimitError as error:
                    self._jobs.explain(entry, str(error))
                    continue
                except StoreError:
                    self._jobs.explain(entry, "the head cannot write to its database; see 'uniorch health'")
                    self._review_at = min(self._review_at, time.time() + TICK_SECONDS)
                    continue
                if forked:
                    self._begin(LocalSgdRun(self._wiring, entry, decision.review_seconds or FORK_ROUND_SECONDS))
                else:
                    self._begin(_run_type(entry)(self._wiring, entry))
            else:
                self._jobs.explain(entry, "it is next, once the jobs that have its devices have let go of them")
                self._resizer.make_way(target, decision, kinds)

    def _stop_overdue(self) -> None:
        """A budget that could not be checked against a prediction is a limit."""
        for run in self.runs.values():
            work = run.entry.submitted
            budget = work.scheduling.budget_seconds
            predicted = isinstance(work, Job) and work.model and known_steps(work)
            if budget and not (predicted or run.stopping) and run.entry.run_seconds > budget:
                run.stop(OUT_OF_TIME)

    def _problems(self) -> Iterator[Problem]:
        if (seconds := time.monotonic() - self._turned_at) > STALLED_SECONDS:
            yield Problem("scheduler", f"the scheduler has decided nothing for {seconds:.0f} s; restart HHEM")
        elif self._trouble and self._jobs.entries:
            yield Problem("scheduler", f"no job can be scheduled: {self._trouble}")

    def _begin(self, run: Run) -> None:
        self.runs[run.entry.status.id] = run
        self._keep(self._drive(run))

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := spawn(work))
        task.add_done_callback(self._tasks.discard)

    async def _drive(self, run: Run) -> None:
        entry, attempt = run.entry, run.entry.status.attempt
        try:
            outcome = await self._outcome_of(run)
        except Exception as error:
            outcome = Outcome(failure_of(error))
        run.ended = True
        half_started = run.adopted and entry.state is JobState.STARTING and entry.status.attempt == attempt
        if half_started and outcome.failure and outcome.failure.transient:
            outcome = Outcome()  # The earlier head died while it started the job.
        await self._wiring.vitals.keep_running(f"the end of job {entry.status.id}", lambda: self._end(run, outcome))
        entry.changed_at = time.time()
        del self.runs[entry.status.id]
        self.wake()

    async def _outcome_of(self, run: Run) -> Outcome:
        try:
            return await run.run()
        except StoppedError:
            return Outcome()
        except PlanningError as error:
            return await self._demands.after_planning_failure(run.entry, error)

    async def _end(self, run: Run, outcome: Outcome) -> None:
        entry, cancelled = run.entry, None
        while cancelled != entry.record.cancelled:
            cancelled = entry.record.cancelled
            state, record, status = transition_after(entry, outcome, run.stopping)
            await mark_output(self._wiring, entry, final := entry.status_with(state, **status))
        self._suspects.after_run(entry, outcome, state)
        if final.goodput_line:
            say(self._jobs, entry, final.goodput_line)
        entry.spans += time_lost(entry, outcome, final)
        self._jobs.advance(entry, record, state=state, **status)


def _run_type(entry: Entry) -> type[Run]:
    if not isinstance(entry.work, Job):
        return ScriptRun
    return InferenceRun if entry.work.inference else TrainingRun
