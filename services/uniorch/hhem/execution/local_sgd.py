"""Local SGD for a forked job: a copy trains on each node, and then their parameters are averaged."""

from __future__ import annotations

import asyncio
import itertools
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.plan import Plan
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Fork, Saved, StepReport, Training
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.execution.run import Run
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState


class LocalSgdRun(Run):
    """One round of local SGD.

    Each copy takes its own stretch of the steps, so every batch is still used once. A stop loses the round.
    """

    def __init__(self, wiring: Wiring, entry: Entry, round_seconds: float) -> None:
        super().__init__(wiring, entry)
        self._round_seconds = round_seconds
        self._slowdowns: list[float] = []

    async def run(self) -> Outcome:
        entry, planned = self.entry, self._job
        await self._read_files()
        plans = await self._plan_copies()
        if not entry.at_checkpoint:
            fastest = min(plans, key=lambda plan: plan.step_seconds)
            outcome = await self._reach_checkpoint(fastest)
            if not outcome.complete or entry.status.saved_step == self._job.steps:
                return outcome
            if self._job != planned:  # The workers have reported the data's lengths.
                node, seconds = plans.index(fastest), entry.slowdown * fastest.step_seconds
                plans = await self._plan_copies()
                entry.slowdown = seconds / plans[node].step_seconds
        entry.at_checkpoint = False
        copies = self._copies(plans)
        await self._store_attempt(None)
        outcomes = await asyncio.gather(*itertools.starmap(self._train, copies))
        if not all(outcome.complete for outcome in outcomes):
            return Outcome(next((outcome.failure for outcome in outcomes if outcome.failure), None))
        entry.slowdown = statistics.median(self._slowdowns or [entry.slowdown])
        alone = replace(copies[0][0], replicas=(), devices=copies[0][0].devices[:1])
        outcome = await self._run_workers(
            alone, self._note_average, part=".average", average=[fork for _, fork in copies]
        )
        entry.at_checkpoint = outcome.complete
        return Outcome(outcome.failure, outcome.complete and entry.status.saved_step == self._job.steps)

    def _ask_to_stop(self, supervisor: Supervisor) -> None:
        supervisor.abort()

    async def _plan_copies(self) -> list[Plan]:
        return [(await self._unless_stopped(self._plans.search([node]))).plan for node in self._nodes()]

    async def _reach_checkpoint(self, plan: Plan) -> Outcome:
        """One ordinary step claims the output folder, and leaves the checkpoint from which all copies start."""

        def note(event: object) -> None:
            if isinstance(event, Worker):
                Run._ask_to_stop(self, self._supervisors[""])
            elif isinstance(event, Training | Saved):
                if isinstance(event, Training):
                    self._wiring.jobs.learn_lengths(self.entry, event.lengths)
                self._wiring.jobs.advance(self.entry, announce=False, step=event.step, saved_step=event.step)
            elif isinstance(event, StepReport) and not event.traced:
                self.entry.slowdown = event.step_seconds / plan.step_seconds

        await self._store_attempt(None)
        return await self._run_workers(plan, note)

    def _copies(self, plans: list[Plan]) -> list[tuple[Plan, Fork]]:
        first, seconds = self.entry.status.saved_step, [plan.step_seconds * self.entry.slowdown for plan in plans]
        total = min(self._job.steps - first, sum(max(1, int(self._round_seconds / each)) for each in seconds))
        counts = split_samples(total, [1] * len(plans), lambda copy, steps: steps * seconds[copy])
        edges, folder = list(itertools.accumulate(counts, initial=first)), OutputFolder(Path(self.entry.status.output))
        return [
            (plan, Fork(str(folder.copies / plan.devices[0].node), start, end))
            for plan, (start, end) in zip(plans, itertools.pairwise(edges), strict=True)
            if end > start
        ]

    async def _train(self, plan: Plan, fork: Fork) -> Outcome:
        outcome = await self._run_workers(plan, partial(self._note_copy, plan), part=f".{fork.first_step}", fork=fork)
        if not outcome.complete:
            for supervisor in self._supervisors.values():
                supervisor.abort()
        return outcome

    def _note_copy(self, plan: Plan, event: object) -> None:
        if isinstance(event, Worker):
            self._add_worker(event)
        elif isinstance(event, Training) and self.entry.state is not JobState.RUNNING:
            self._now_running()
        elif isinstance(event, StepReport):
            if not event.traced:
                self._slowdowns.append(event.step_seconds / plan.step_seconds)
            self.entry.note(step=self.entry.status.step + 1)

    def _note_average(self, event: object) -> None:
        if isinstance(event, Saved):
            self._saved(event.step)
