"""Tells the output folder and the agent how a run goes."""

from __future__ import annotations

from contextlib import suppress

from uniorch.core.job import Job
from uniorch.core.status import State
from uniorch.core.worker_protocol import Assignment, Saved, StepReport, Training, save_plan
from uniorch.train.agent_link import AgentLink
from uniorch.train.claim import Claim
from uniorch.train.metrics import MetricsWriter
from uniorch.train.parallel.zero_optimizer import learning_rate
from uniorch.train.precision import LossScale


class Reporter:
    """What the outer loop has to tell. This one says nothing, as every rank but rank 0 does."""

    def began(self, job: Job, step: int) -> None:
        """Training goes on after ``step``. The ``job`` now knows its data's lengths."""

    def stepped(self, report: StepReport, loss_scale: LossScale) -> None:
        """A step was committed."""

    def saved(self, step: int) -> None:
        """Its checkpoint is complete."""

    def ended(self, state: State) -> None:
        """The loop is over, and its last checkpoint saved."""

    def failed(self, error: Exception) -> None:
        """The run ends with this error."""


class FirstRankReporter(Reporter):
    def __init__(self, assignment: Assignment, claim: Claim, link: AgentLink) -> None:
        self._assignment = assignment
        self._job = assignment.job
        self._output = claim.output
        self._link = link
        self._metrics = MetricsWriter(assignment, claim.output, claim.workers, resuming=claim.resuming)

    def began(self, job: Job, step: int) -> None:
        self._job = job
        save_plan(self._output.saved_plan, job, self._assignment.plan)
        self._metrics.begin(0 if self._assignment.fork else step)  # A copy's folder holds only this round.
        self._link.send(Training(step, job.lengths))

    def stepped(self, report: StepReport, loss_scale: LossScale) -> None:
        scaling = {"loss_scale": loss_scale.value} if loss_scale.dynamic else {}
        self._metrics.add(report, lr=learning_rate(self._job.optimizer, report.step, self._job.steps), **scaling)
        self._link.send(report)

    def saved(self, step: int) -> None:
        self._link.send(Saved(step))

    def ended(self, state: State) -> None:
        if state == "succeeded":
            self._output.drop_scratch()
        self._metrics.set_state(state)

    def failed(self, error: Exception) -> None:
        if not self._link.connected:  # A head decides itself, since it may retry.
            with suppress(OSError):
                self._metrics.set_state("failed", error=str(error))
