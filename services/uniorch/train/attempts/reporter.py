"""Tells the output folder and the agent how a run goes."""

from __future__ import annotations

from contextlib import suppress

from uniorch.core.errors import StaleAttemptError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.status import State
from uniorch.core.worker_protocol import Assignment, Message, Saved
from uniorch.tccl.errors import TcclError
from uniorch.train.agent_link import AgentLink
from uniorch.train.attempts.journal import Entry
from uniorch.train.claim import Claim
from uniorch.train.metrics import MetricsWriter
from uniorch.train.parallel.zero_optimizer import learning_rate


class Reporter:
    """What the outer loop has to tell in one attempt. This one says nothing, as every rank but rank 0 does."""

    def begin(self, job: Job, step: int) -> int:
        """Training goes on after ``step``, and ``job`` knows its lengths. Returns the last step that has a row."""
        return step

    def say(self, line: str) -> None:
        """Into the job's log."""

    def send(self, message: Message) -> None:
        """To the head."""

    def stepped(self, entry: Entry) -> None:
        """A step was committed, and evaluated if that was due."""

    def saved(self, step: int) -> None:
        """Its checkpoint is complete. Any thread may call this."""

    def ended(self, state: State) -> None:
        """The loop is over, and its last checkpoint saved."""

    def failed(self, error: Exception) -> None:
        """The attempt ends with this error."""

    def close(self) -> None:
        """However the attempt has ended."""


class FirstRankReporter(Reporter):
    def __init__(self, assignment: Assignment, claim: Claim, link: AgentLink) -> None:
        self._assignment = assignment
        self._job = assignment.job
        self._output = claim.output
        self._link = link
        self._metrics = MetricsWriter(assignment, claim.output, claim.workers, resuming=claim.resuming)
        self._has_failed = False

    def begin(self, job: Job, step: int) -> int:
        self._job = job
        self._metrics.save_plan(job)
        if self._assignment.fork:  # A copy's folder holds only this round.
            self._metrics.begin(0)
            return step
        return self._metrics.begin(step)

    def say(self, line: str) -> None:
        with suppress(OSError):  # A closed terminal.
            print(line, flush=True)

    def send(self, message: Message) -> None:
        self._link.send(message)

    def stepped(self, entry: Entry) -> None:
        report, job = entry.report, self._job
        scaling = {} if entry.loss_scale is None else {"loss_scale": entry.loss_scale}
        self._metrics.add(report, lr=learning_rate(job.optimizer, report.step, job.steps), **scaling)
        self._link.send(report)

    def saved(self, step: int) -> None:
        self._link.send(Saved(step))

    def ended(self, state: State) -> None:
        self._metrics.set_state(state)
        if state == "succeeded":
            self._output.drop_scratch()

    def failed(self, error: Exception) -> None:
        self._has_failed = isinstance(error, UniOrchError) and not isinstance(error, TcclError | StaleAttemptError)
        if not self._link.connected:  # A head decides itself, since it may retry.
            with suppress(OSError, UniOrchError):
                self._metrics.set_state("failed", error=str(error))

    def close(self) -> None:
        self._metrics.close(failed=self._has_failed)
