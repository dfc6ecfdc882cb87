"""The outer training loop of one rank: load, then step, evaluate and save until the end."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.distributed as dist

from uniorch.core.family import model_families
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job, Lengths
from uniorch.core.worker_protocol import Assignment, Directive, Fork
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.manager import Checkpoints, Manifest
from uniorch.train.claim import Claim, check_shared, claim_output
from uniorch.train.parallel.rank_layout import RankLayout, on_first_rank
from uniorch.train.reporter import FirstRankReporter, Reporter
from uniorch.train.trainer import Trainer
from uniorch.train.workloads.base import Workload


@dataclass(frozen=True)
class _Stretch:
    """The steps that this start takes, from ``start`` + 1 to ``end``, and how it saves them."""

    start: int
    end: int
    checkpoint_every: int
    keep_checkpoints: int


def run_session(assignment: Assignment, link: AgentLink, directive: Callable[[], Directive]) -> None:
    """Collective, like every function here."""
    with claim_output(assignment) as claim:
        reporter = FirstRankReporter(assignment, claim, link) if dist.get_rank() == 0 else Reporter()
        try:
            check_shared(claim)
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
    job, workload = _build_workload(assignment.job, claim, layout, plugins)
    stretch = _stretch(job, claim, assignment.fork)
    trainer = Trainer(job, layout, workload, directive, watched=link.connected)
    state = trainer.weights, trainer.optimizer, workload.buffers
    _restore(trainer, Checkpoints(claim.origin, 0, *state), claim.manifest)
    checkpoints = Checkpoints(claim.output, stretch.keep_checkpoints, *state)

    step = stretch.start
    reporter.began(job, step)
    link.ready(layout.rank)
    trainer.start_clock()
    while step < stretch.end and not trainer.stop_requested:
        step += 1
        report = trainer.step(step)
        if workload.eval_dataset is not None and (step == job.steps or _is_due(step, job.eval_every)):
            report = replace(report, eval_loss=trainer.evaluate())
        reporter.stepped(report, trainer.loss_scale)
        if step == stretch.end or trainer.stop_requested or _is_due(step, stretch.checkpoint_every):
            scale = trainer.loss_scale
            checkpoints.save(Manifest(step, claim.identity, trainer.optimizer.updates, scale.value, scale.good_steps))
            reporter.saved(step)

    if step == job.steps:
        reporter.ended("succeeded")
    else:
        reporter.ended("starting" if trainer.restart_follows else "cancelled")


def _build_workload(job: Job, claim: Claim, layout: RankLayout, plugins: Plugins) -> tuple[Job, Workload]:
    """Also returns the job with its data's lengths, and so with its number of steps."""
    if job.factory:
        from uniorch.train.workloads.factory import FactoryWorkload

        return job, FactoryWorkload(job, claim.output, layout)
    from uniorch.train.model.source import ModelSource
    from uniorch.train.run_files import prepare_files
    from uniorch.train.workloads.causal_lm import LanguageModelWorkload

    source = ModelSource(job, model_families(plugins))
    source.meta_model()  # Imports the model's code on all ranks at once, instead of after rank 0 has.

    def prepare() -> Lengths:
        assert claim.recipe is not None
        return prepare_files(source, claim.recipe, claim.output, resuming=claim.manifest is not None)

    source.job = job.with_lengths(on_first_rank(prepare))
    return source.job, LanguageModelWorkload(source, claim.output, layout)


def _stretch(job: Job, claim: Claim, fork: Fork | None) -> _Stretch:
    """A copy of a forked job takes one round, into an emptied folder, and saves only at its end."""
    done = claim.manifest.step if claim.manifest else 0
    if done > job.steps:
        key = "epochs" if job.epochs else "steps"
        raise job.error(key, f"the run is already at step {done}; raise it to train further")
    if fork is None:
        return _Stretch(done, job.steps, job.checkpoint_every, job.keep_checkpoints)
    on_first_rank(lambda: shutil.rmtree(claim.output.checkpoints, ignore_errors=True))
    return _Stretch(fork.first_step, fork.last_step, checkpoint_every=0, keep_checkpoints=1)


def _restore(trainer: Trainer, checkpoints: Checkpoints, manifest: Manifest | None) -> None:
    if manifest is None:
        # Hosts may draw the last bit of a random number differently, and a factory may not heed the seed at all.
        trainer.weights.broadcast()
        trainer.share_buffers()
        return
    checkpoints.load(manifest)
    if trainer.loss_scale.dynamic and manifest.loss_scale > 1:
        trainer.loss_scale.value = manifest.loss_scale
    trainer.loss_scale.good_steps = manifest.good_steps


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
