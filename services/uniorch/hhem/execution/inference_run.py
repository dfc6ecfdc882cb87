"""The run of a job of inference. It has one attempt, and a later run goes on from the answers that are stored."""

from __future__ import annotations

from uniorch.core.status import Worker
from uniorch.core.worker_protocol import InferenceReport, Training
from uniorch.hhem.execution.run import STOP_SECONDS, Run
from uniorch.hhem.execution.wiring import Outcome
from uniorch.hhem.state.transitions import JobState


class InferenceRun(Run):
    async def run(self) -> Outcome:
        if not self.adopted:
            await self._read_files()
            await self._store_attempt((await self._unless_stopped(self._plans.search(self._nodes()))).plan)
        assert self.entry.status.plan is not None
        outcome = await self._run_workers(self.entry.status.plan, self._note, adopt=self.adopted)
        return Outcome(outcome.failure, outcome.complete and 0 < self.entry.status.steps <= self.entry.status.step)

    @property
    def _grace_seconds(self) -> float:
        return STOP_SECONDS

    def _note(self, event: object) -> None:
        if isinstance(event, Worker):
            self._add_worker(event)
        elif isinstance(event, Training):
            self._wiring.jobs.learn_lengths(self.entry, event.lengths)
            if self.entry.state is not JobState.RUNNING:
                self._now_running(step=event.step, saved_step=event.step)
        elif isinstance(event, InferenceReport):
            self.entry.note(step=event.done)
            if self._job.generates:
                self._saved(event.done)
