"""One worker's part in a job: all that it keeps from attempt to attempt, and how it takes up each."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Assignment, Directive, Training
from uniorch.train.agent_link import AgentLink
from uniorch.train.attempts.journal import Entry, Journal
from uniorch.train.attempts.loop import Loop, Stretch
from uniorch.train.attempts.reporter import FirstRankReporter, Reporter
from uniorch.train.attempts.supplies import FactorySupplies, Supplies, Work
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.loading import load_checkpoint
from uniorch.train.checkpoint.manager import Manifest, state_pieces
from uniorch.train.checkpoint.saver import Saver
from uniorch.train.checkpoint.snapshot import snapshot_room
from uniorch.train.claim import Claim, claim_output, find_checkpoint
from uniorch.train.downloads import gather_inputs, prefetch
from uniorch.train.monitoring.trace import Tracer
from uniorch.train.parallel.host_group import on_first_rank
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.recovery.handover import Handover, Settled
from uniorch.train.trainer import Trainer


class Session:
    """``train`` and ``hand_over`` are collective among an attempt's members. Any exception may end either."""

    def __init__(self, job: Job, link: AgentLink, directive: Callable[[], Directive], plugins: Plugins) -> None:
        self._link, self._directive, self._plugins = link, directive, plugins
        self._supplies = _supplies_for(job, plugins)
        self._handover = Handover()
        self._journal = Journal()
        self._clock = CheckpointClock()

    def warm_up(self, assignment: Assignment) -> None:
        """Before this worker joins a job that is running, and outside any world."""
        if assignment.rank is None:
            self._handover.drop()
            prefetch(assignment)
        self._supplies.warm_up(assignment)

    def hand_over(self, assignment: Assignment) -> None:
        """A leaver's part. Afterwards the plan's ranks have all that it held."""
        settled = self._handover.settle()
        if settled and not settled.missing:
            self._handover.load(None)
        self._handover.keep(None, assignment.attempt, 0)
        self._handover.drop()

    def train(self, assignment: Assignment) -> bool:
        """The part of a rank of the plan. Returns whether the worker is done, and False after a pause."""
        rank = dist.get_rank()
        settled = self._handover.settle()
        gather_inputs(assignment.job, assignment.plan.devices[rank].node, OutputFolder(Path(assignment.output)))
        with claim_output(assignment) as claim, ExitStack() as held:
            reporter = FirstRankReporter(assignment, claim, self._link) if rank == 0 else Reporter()
            held.enter_context(closing(reporter))
            try:
                return self._train(assignment, claim, settled, reporter, held)
            except Exception as error:
                reporter.failed(error)
                raise

    def release(self) -> None:
        """Frees what the last attempt has left, but for the training state. Its world must be gone."""
        self._supplies.detach()
        gc.collect()

    def _train(
        self, assignment: Assignment, claim: Claim, settled: Settled | None, reporter: Reporter, held: ExitStack
    ) -> bool:
        """What it enters into ``held`` lasts as long as the attempt."""
        layout = RankLayout(assignment.plan, dist.get_rank(), self._plugins)
        layout.connect()
        carried = settled if settled and not settled.missing else None
        manifest = None if carried else find_checkpoint(assignment, claim)
        if assignment.in_place and not carried:
            reporter.say(_fallback_notice(settled, manifest))
        saved = carried or manifest

        work = self._supplies.work(assignment.job, claim, layout, saved.updates.keys() if saved else ())
        stretch = self._stretch(assignment, claim, work.job, saved)
        watched = self._link.connected
        trainer = Trainer(work.job, layout, work.workload, self._directive, watched=watched, mirrored=watched)
        held.enter_context(closing(trainer))
        if carried:
            self._handover.load(trainer)
        else:
            _restore(trainer, work, claim, manifest)
        work.workload.start(quietly=carried is not None)
        self._handover.keep(trainer, assignment.attempt, stretch.start)
        self._journal.forget_after(stretch.start)
        if carried and carried.report:
            self._journal.complete(Entry(carried.report, carried.loss_scale if trainer.loss_scale.dynamic else None))

        saver = Saver(
            claim.output,
            stretch.keep_checkpoints,
            pieces=partial(state_pieces, trainer.weights, trainer.optimizer, work.workload.buffers),
            on_saved=reporter.saved,
            clock=self._clock,
            room_bytes=snapshot_room(layout.plan, layout.rank),
            tick=self._link.tick,
        )
        held.enter_context(saver)
        trainer.before_update = saver.before_update
        tracer = held.enter_context(closing(Tracer(stretch.traced, claim.origin, layout)))
        last_row = reporter.begin(work.job, stretch.start)
        source = "peers" if carried else "checkpoint" if manifest else "start"
        reporter.send(Training(stretch.start, work.job.lengths, source=source, saved_step=saver.saved_step))
        self._link.ready(layout.rank)
        loop = Loop(work, stretch, claim, trainer, saver, self._clock, tracer, self._journal, reporter, self._link)
        return loop.run(last_row)

    def _stretch(self, assignment: Assignment, claim: Claim, job: Job, saved: Settled | Manifest | None) -> Stretch:
        if assignment.fork is None:
            return Stretch.of(job, saved.step if saved else 0, carried_over=isinstance(saved, Settled))
        on_first_rank(lambda: claim.output.remove(claim.output.checkpoints))
        return Stretch.of_copy(job, assignment.fork)


def run_session(assignment: Assignment, link: AgentLink, directive: Callable[[], Directive]) -> None:
    """Collective. A job's only attempt, in a world that the caller has joined."""
    Session(assignment.job, link, directive, Plugins.installed()).train(assignment)


def _supplies_for(job: Job, plugins: Plugins) -> Supplies:
    if job.factory:
        return FactorySupplies(plugins)
    from uniorch.train.attempts.model_supplies import ModelSupplies  # It imports transformers.

    return ModelSupplies(plugins)


def _fallback_notice(settled: Settled | None, manifest: Manifest | None) -> str:
    cause = f"No copy of {settled.missing} after step {settled.step} is left" if settled else "No worker holds a state"
    if manifest:
        return f"{cause}, so training falls back to the checkpoint of step {manifest.step}"
    return f"{cause}, and there is no checkpoint to fall back to, so training begins anew"


def _restore(trainer: Trainer, work: Work, claim: Claim, manifest: Manifest | None) -> None:
    if manifest is None:
        # Hosts may draw the last bit of a random number differently.
        trainer.weights.gather()
        trainer.share_buffers()
        return
    manifest = replace(manifest, updates={name: manifest.updates[name] for name in work.restored})
    load_checkpoint(claim.origin, manifest, trainer.weights, trainer.optimizer, work.workload.buffers)
    trainer.loss_scale.restore(manifest.loss_scale, manifest.good_steps)
