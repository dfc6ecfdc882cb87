"""The outer training loop of one rank: load, then step, evaluate and save until the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.distributed as dist

from uniorch.core.chip import backend_of
from uniorch.core.family import model_families
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job, Lengths
from uniorch.core.worker_protocol import Assignment, Directive, Fork
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.loading import load_checkpoint
from uniorch.train.checkpoint.manager import Manifest, state_pieces
from uniorch.train.checkpoint.saver import Saver
from uniorch.train.checkpoint.snapshot import snapshot_room
from uniorch.train.claim import Claim, claim_output, find_checkpoint
from uniorch.train.downloads import download_weights
from uniorch.train.monitoring.flops import count_flops
from uniorch.train.monitoring.mfu import MfuMeter, Peak, peak_of
from uniorch.train.monitoring.trace import Tracer, steps_to_trace
from uniorch.train.parallel.host_group import on_first_rank, to_first_rank
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.reporter import FirstRankReporter, Reporter
from uniorch.train.trainer import Trainer
from uniorch.train.workloads.base import Workload


@dataclass(frozen=True)
class _Stretch:
    """The steps that this start takes, from ``start`` + 1 to ``end``, how it saves them, and which it traces."""

    start: int
    end: int
    checkpoint_every: int
    keep_checkpoints: int
    traced: range


def run_session(assignment: Assignment, link: AgentLink, directive: Callable[[], Directive]) -> None:
    """Collective, like every function here."""
    with claim_output(assignment) as claim:
        reporter = FirstRankReporter(assignment, claim, link) if dist.get_rank() == 0 else Reporter()
        try:
            find_checkpoint(assignment, claim)
            train(assignment, claim, reporter, link, directive)
        except Exception as error:
            reporter.failed(error)
            raise


def train(
    assignment: Assignment, claim: Claim, reporter: Reporter, link: AgentLink, directive: Callable[[], Directive]
) -> None:
    plugins = Plugins.installed()
    layout = RankLayout(assignment.plan, dist.get_rank(), plugins)
    layout.connect()
    job, workload, meter = _build_workload(assignment.job, claim, layout, plugins)
    stretch = _stretch(job, claim, assignment.fork)
    trainer = Trainer(job, layout, workload, directive, watched=link.connected)
    state = trainer.weights, trainer.optimizer, workload.buffers
    _restore(trainer, claim, workload)
    workload.start()
    clock = CheckpointClock()
    saver = Saver(
        claim.output,
        stretch.keep_checkpoints,
        pieces=lambda: state_pieces(*state),
        on_saved=reporter.saved,
        clock=clock,
        tick=link.tick,
        room_bytes=snapshot_room(layout.plan, layout.rank),
    )
    trainer.before_update = saver.before_update
    backend = backend_of(layout.plan.devices[layout.rank], plugins)
    tracer = Tracer(stretch.traced, claim.origin.traces, backend, layout.rank, dist.get_world_size())

    step = stretch.start
    reporter.began(job, step)
    link.ready(layout.rank)
    trainer.start_clock()
    with saver:
        while step < stretch.end and not trainer.stop_requested:
            step += 1
            trainer.wants_save = not assignment.fork and clock.is_due(job.checkpoint_seconds)
            with tracer.recording(step):
                report = replace(
                    trainer.step(step, meter.peak_seconds if meter else None), traced=tracer.disturbs(step)
                )
            if meter:
                report = meter.with_sources(report)
            if tracer.ends_with(step):
                tracer.write(step)
                trainer.start_clock()  # The ranks take unequally long to write, and the next step would show that.
            if workload.eval_dataset is not None and (step == job.steps or _is_due(step, job.eval_every)):
                report = replace(report, eval_loss=trainer.evaluate())
            reporter.stepped(report, trainer.loss_scale)
            last = step == stretch.end or trainer.stop_requested
            if last or trainer.save_requested or _is_due(step, stretch.checkpoint_every):
                scale, save = trainer.loss_scale, saver.save_last if last else saver.save
                save(Manifest(step, claim.identity, trainer.optimizer.updates, scale.value, scale.good_steps))
    tracer.write(step)

    if step == job.steps:
        reporter.ended("succeeded")
    else:
        reporter.ended("starting" if trainer.restart_follows else "cancelled")


def _build_workload(
    job: Job, claim: Claim, layout: RankLayout, plugins: Plugins
) -> tuple[Job, Workload, MfuMeter | None]:
    """Also returns the job with its data's lengths, and so with its number of steps, and this rank's meter of MFU."""
    if job.factory:
        from uniorch.train.workloads.factory import FactoryWorkload

        return job, FactoryWorkload(job, claim.output, layout), None
    from uniorch.train.model.source import ModelSource
    from uniorch.train.run_files import prepare_files
    from uniorch.train.starting_point import record_start
    from uniorch.train.workloads.causal_lm import LanguageModelWorkload
    from uniorch.train.workloads.sharded import ShardedWorkload

    download_weights(job, claim.commits, layout.plan.devices[layout.rank].node)
    source = ModelSource(job, model_families(plugins), claim.commits)
    resuming = claim.manifest is not None
    if claim.manifest:
        source.restored = claim.manifest.updates.keys()
        source.drawn_whole = source.was_drawn_whole if claim.drawn_whole is None else claim.drawn_whole
        updates = {name: count for name, count in claim.manifest.updates.items() if not source.is_other_modality(name)}
        claim.manifest = replace(claim.manifest, updates=updates)
        source.restored = updates.keys()
    outline = source.meta_model()  # Imports the model's code on all ranks at once, instead of after rank 0 has.
    peak = _own_peak(layout, plugins)
    peaks = to_first_rank(peak)

    def prepare() -> Lengths:
        assert claim.recipe is not None
        record_start(source, claim.commits, claim.origin, resuming=resuming)
        return prepare_files(source, claim.recipe, claim.output, resuming=resuming)

    source.job = job.with_lengths(on_first_rank(prepare))
    kind = ShardedWorkload if layout.plan.sharding == "full" else LanguageModelWorkload
    workload = kind(source, claim.output, layout)
    flops = count_flops(outline)
    return source.job, workload, MfuMeter(layout, flops, peak, peaks, workload.dataset) if flops else None


def _own_peak(layout: RankLayout, plugins: Plugins) -> Peak | None:
    """Each rank looks up its own, since only its Python is sure to have its vendor's plugin."""
    device, catalogue = layout.plan.devices[layout.rank], plugins.collect("uniorch_chip_catalogue")
    return peak_of(device, layout.stage.precision, catalogue, layout.device, layout.synchronize)


def _stretch(job: Job, claim: Claim, fork: Fork | None) -> _Stretch:
    """A copy of a forked job takes one round, into an emptied folder, and saves only at its end."""
    done = claim.manifest.step if claim.manifest else 0
    if done > job.steps:
        key = "epochs" if job.epochs else "steps"
        raise job.error(key, f"the run is already at step {done}; raise it to train further")
    if fork is None:
        traced = steps_to_trace(job.trace_steps, done, job.steps)
        return _Stretch(done, job.steps, job.checkpoint_every, job.keep_checkpoints, traced)
    on_first_rank(lambda: claim.output.remove(claim.output.checkpoints))
    # Every round is a start, so only the copy that follows the job's first step traces.
    traced = steps_to_trace(job.trace_steps if fork.first_step <= 1 else 0, fork.first_step, fork.last_step)
    return _Stretch(fork.first_step, fork.last_step, checkpoint_every=0, keep_checkpoints=1, traced=traced)


def _restore(trainer: Trainer, claim: Claim, workload: Workload) -> None:
    if (manifest := claim.manifest) is None:
        # Hosts may draw the last bit of a random number differently.
        trainer.weights.gather()
        trainer.share_buffers()
        return
    load_checkpoint(claim.origin, manifest, trainer.weights, trainer.optimizer, workload.buffers)
    if trainer.loss_scale.dynamic and manifest.loss_scale > 1:
        trainer.loss_scale.value = manifest.loss_scale
    trainer.loss_scale.good_steps = manifest.good_steps


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
