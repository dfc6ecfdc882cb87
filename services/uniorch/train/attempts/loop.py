"""The training loop of one attempt: step, evaluate and save, until the end, a stop or a pause."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch.distributed as dist

from uniorch.core.job import Job
from uniorch.core.worker_protocol import Fork, Paused, StepReport
from uniorch.train.agent_link import AgentLink
from uniorch.train.attempts.journal import Entry, Journal
from uniorch.train.attempts.reporter import Reporter
from uniorch.train.attempts.supplies import Work
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.manager import Manifest
from uniorch.train.checkpoint.saver import Saver
from uniorch.train.claim import Claim
from uniorch.train.files import home
from uniorch.train.monitoring.trace import Tracer, steps_to_trace
from uniorch.train.parallel.host_group import from_first_rank, host_group, on_first_rank
from uniorch.train.trainer import Trainer


@dataclass(frozen=True)
class Stretch:
    """The steps that an attempt takes, from ``start`` + 1 to ``end``, how it saves them, and which it traces."""

    start: int
    end: int
    traced: range
    checkpoint_every: int = 0
    checkpoint_seconds: float = 0.0
    keep_checkpoints: int = 1

    @classmethod
    def of(cls, job: Job, done: int, *, carried_over: bool) -> Stretch:
        """With a state that was ``carried_over``, it is no new start, and only a trace that is still owed is taken."""
        if done > job.steps:
            key = "epochs" if job.epochs else "steps"
            raise job.error(key, f"the run is already at step {done}; raise it to train further")
        traced = steps_to_trace(job.trace_steps, done, job.steps)
        if carried_over and done + 1 >= steps_to_trace(job.trace_steps, 0, job.steps).stop:
            traced = range(0)
        return cls(done, job.steps, traced, job.checkpoint_every, job.checkpoint_seconds, job.keep_checkpoints)

    @classmethod
    def of_copy(cls, job: Job, fork: Fork) -> Stretch:
        """A copy of a forked job takes one round, and saves only at its end."""
        # Every round is a start, so only the copy that follows the job's first step traces.
        traced = steps_to_trace(job.trace_steps if fork.first_step <= 1 else 0, fork.first_step, fork.last_step)
        return cls(fork.first_step, fork.last_step, traced)


@dataclass
class Loop:
    """Every method is collective among the plan's ranks."""

    work: Work
    stretch: Stretch
    claim: Claim
    trainer: Trainer
    saver: Saver
    clock: CheckpointClock
    tracer: Tracer
    journal: Journal
    reporter: Reporter
    link: AgentLink

    def run(self, last_row: int) -> bool:
        """Returns False after a pause. Rank 0 knows the ``last_row`` that the metrics have."""
        trainer, stretch, step = self.trainer, self.stretch, self.stretch.start
        self._make_up_for(step, from_first_rank(last_row))
        trainer.start_clock()
        while step < stretch.end and not (trainer.stop_requested or trainer.pause_requested):
            step += 1
            report = self._step(step)
            self.reporter.stepped(self._evaluated(self._noted(report)))
            is_last = step == stretch.end or trainer.stop_requested
            if not is_last and (trainer.save_requested or _is_due(step, stretch.checkpoint_every)):
                self._save(step)
        self.link.enter("save")
        self.tracer.write(step)
        trainer.weights.wait_for_weights()

        if step < stretch.end and not trainer.stop_requested:
            self.saver.wait()
            dist.barrier(host_group())  # No rank may lose its links while it still gathers.
            self.reporter.send(Paused(step))
            return False
        if step > stretch.start or step > self.saver.saved_step:
            self.saver.save_last(self._manifest(step))
        on_first_rank(lambda: self._end(step))
        return True

    def _make_up_for(self, step: int, last_row: int) -> None:
        """Does what an interrupted attempt still owed for its committed steps: rows, an evaluation, a checkpoint."""
        if last_row < step:
            entries = self.journal.gather_after(last_row)
            for earlier in sorted(entries.keys() - {step}):
                self.reporter.stepped(entries[earlier])
            if last := from_first_rank(entries.get(step)):
                self.reporter.stepped(self._evaluated(last))
        every = self.stretch.checkpoint_every
        if step < self.stretch.end and every and step // every > self.saver.saved_step // every:
            self._save(step)

    def _step(self, step: int) -> StepReport:
        trainer, tracer, meter = self.trainer, self.tracer, self.work.meter
        trainer.wants_save = self.clock.is_due(self.stretch.checkpoint_seconds)
        was_saving = self.saver.busy
        with tracer.recording(step):
            self.link.enter("step")
            report = trainer.step(step, meter.peak_seconds if meter else None)
        if not report.samples:  # Only rank 0 knows how they fell.
            report = replace(report, samples=trainer.state.last.report.samples)  # type: ignore[union-attr]
        report = replace(report, traced=tracer.disturbs(step), disturbed=was_saving)
        if tracer.ends_with(step):
            self.link.enter("save")
            tracer.write(step)
            trainer.start_clock()  # The ranks take unequally long to write, and the next step would show that.
        return meter.with_sources(report) if meter else report

    def _noted(self, report: StepReport) -> Entry:
        scale = self.trainer.loss_scale
        self.journal.note(entry := Entry(report, scale.value if scale.dynamic else None))
        return entry

    def _evaluated(self, entry: Entry) -> Entry:
        """Of the newest step."""
        job, report = self.work.job, entry.report
        is_due = report.step == job.steps or _is_due(report.step, job.eval_every)
        if not is_due or self.work.workload.eval_dataset is None or report.eval_loss is not None:
            return entry
        self.link.enter("evaluate")
        return self._noted(replace(report, eval_loss=self.trainer.evaluate()))

    def _save(self, step: int) -> None:
        self.link.enter("save")
        self.saver.save(self._manifest(step))
        self.trainer.start_clock()

    def _manifest(self, step: int) -> Manifest:
        scale = self.trainer.loss_scale
        return Manifest(step, self.claim.identity, dict(self.trainer.optimizer.updates), scale.value, scale.good_steps)

    def _end(self, step: int) -> None:
        """On rank 0. The others stay until it is done, in case it dies."""
        if step == self.work.job.steps:
            self.reporter.ended("succeeded")
        else:
            self.reporter.ended("starting" if self.trainer.restart_follows else "cancelled")
        home().flush()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
