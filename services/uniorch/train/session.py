"""One rank's whole run: claims the output folder, builds the model, trains, evaluates and saves."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from uniorch.core.data.recipe import Recipe, check_identity
from uniorch.core.errors import InputError, UnavailableError
from uniorch.core.family import model_families
from uniorch.core.formats.run_folder import FolderBusyError, OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Lengths
from uniorch.core.status import State, Worker
from uniorch.core.worker_protocol import Assignment, Directive, Saved, Training, save_plan
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.manager import Checkpoints, Manifest, read_manifest
from uniorch.train.metrics import Records
from uniorch.train.parallel.rank_layout import Placement, from_all_ranks, on_first_rank
from uniorch.train.parallel.zero_optimizer import learning_rate
from uniorch.train.trainer import Trainer
from uniorch.train.workloads.base import Workload


class Session:
    """Every method is collective. Only rank 0 has ``records`` and a ``recipe``, and only it reports to its agent.

    A copy of a forked job starts from the checkpoint in the job's folder, the origin, and writes to one of its own.
    """

    def __init__(self, assignment: Assignment, link: AgentLink, directive: Callable[[], Directive]) -> None:
        self._assignment, self._job, self._link, self._directive = assignment, assignment.job, link, directive
        self._fork = assignment.fork
        self._origin = OutputFolder(Path(assignment.output))
        self._output = OutputFolder(Path(self._fork.folder)) if self._fork else self._origin
        self._plugins = Plugins.installed()
        self._placement = Placement(assignment.plan, dist.get_rank(), self._plugins)
        self._records: Records | None = None
        self._recipe: Recipe | None = None
        self._held = ExitStack()

    def run(self) -> None:
        with self._held:
            try:
                self._claim_output()
                self._train()
            except Exception as error:
                if self._records and not self._link.connected:  # A head decides itself, since it may retry.
                    with suppress(OSError):
                        self._records.set_state("failed", error=str(error))
                raise

    def _claim_output(self) -> None:
        device = self._assignment.plan.devices[self._placement.rank]
        workers = from_all_ranks(Worker(self._placement.rank, device.id, device.node, os.getpid()))

        def claim() -> str:
            retry = self._output.read_status().get("job_id") == (self._assignment.job_id or object())
            try:
                if not self._fork:
                    self._output.check_usable(resume=self._assignment.resume or retry)
                self._held.enter_context(self._output.lock())
            except FolderBusyError:
                if retry:
                    raise UnavailableError(f"{self._output.path}: an earlier attempt is still writing here") from None
                raise
            self._recipe = Recipe.of(self._job, self._origin) if self._job.model else None
            self._identity = self._describe_run()
            self._manifest = self._newest_manifest()
            self._records = Records(self._assignment, self._output, workers, resuming=self._assignment.resume or retry)
            (marker := self._output.path / f".shared-{secrets.token_hex(8)}").touch()
            return marker.name  # A pickled path does not load in every release of Python.

        marker = self._output.path / on_first_rank(claim)
        # Listing the folder makes a network file system drop what it has cached about it.
        seen = from_all_ranks(marker in self._output.path.glob(".shared-*"))
        if self._placement.rank == 0:
            marker.unlink()
        if not all(seen):
            raise InputError(
                f"{self._output.path}: node '{workers[seen.index(False)].host}' does not see the same folder as node "
                f"'{workers[0].host}'; put the output on a file system that all nodes share"
            )
        self._identity, self._manifest = on_first_rank(lambda: (self._identity, self._manifest))

    def _describe_run(self) -> dict[str, Any]:
        job = self._job
        identity = job.model_dump(mode="json", include={"sequence_length", "global_batch_size", "seed", "shuffle"})
        identity["lora"] = job.lora and job.lora.model_dump(mode="json", exclude={"dropout"})
        identity["optimizer.name"] = job.optimizer.name
        return identity | (self._recipe.identity if self._recipe else {})

    def _newest_manifest(self) -> Manifest | None:
        steps = self._origin.checkpoint_steps()
        if not steps:
            return None
        manifest = read_manifest(self._origin.checkpoint(steps[-1]))
        check_identity(self._job, self._origin, manifest.identity, self._identity)
        if self._recipe:
            self._recipe.check_unchanged(self._origin)
        return manifest

    def _build_workload(self) -> Workload:
        self._placement.connect()
        if self._job.factory:
            from uniorch.train.workloads.factory import FactoryWorkload

            return FactoryWorkload(self._job, self._output, self._placement)
        from uniorch.train.model.source import ModelSource
        from uniorch.train.run_files import prepare_files
        from uniorch.train.workloads.causal_lm import LanguageModelWorkload

        source = ModelSource(self._job, model_families(self._plugins))
        source.skeleton()  # Imports the model's code on all ranks at once, instead of after rank 0 has.

        def prepare() -> Lengths:
            assert self._recipe is not None
            return prepare_files(source, self._recipe, self._output, resuming=self._manifest is not None)

        self._job = source.job = self._job.with_lengths(on_first_rank(prepare))
        return LanguageModelWorkload(source, self._output, self._placement)

    def _train(self) -> None:
        workload = self._build_workload()
        job = self._job
        if self._manifest and self._manifest.step > job.steps:
            raise job.error(
                "epochs" if job.epochs else "steps",
                f"the run is already at step {self._manifest.step}; raise it to train further",
            )
        trainer = Trainer(job, self._placement, workload, self._directive, watched=self._link.connected)
        state = trainer.weights, trainer.optimizer, workload.buffers
        checkpoints = Checkpoints(self._output, 1 if self._fork else job.keep_checkpoints, *state)
        step, end = self._restore(trainer, Checkpoints(self._origin, 0, *state)), job.steps
        if self._fork:
            step, end = self._fork.first_step, self._fork.last_step
            on_first_rank(lambda: shutil.rmtree(self._output.checkpoints, ignore_errors=True))
        if self._records:
            save_plan(self._output.saved_plan, job, self._assignment.plan)
            self._records.begin(0 if self._fork else step)
            self._link.send(Training(step, job.lengths))
        self._link.ready(self._placement.rank)
        trainer.start_clock()
        while step < end and not trainer.stop_requested:
            step += 1
            report, last = trainer.step(step), step == job.steps
            if workload.eval_dataset is not None and (last or _is_due(step, job.eval_every)):
                report = replace(report, eval_loss=trainer.evaluate())
            scale = trainer.loss_scale
            if self._records:
                scaling = {"loss_scale": scale.value} if scale.dynamic else {}
                self._records.add(report, lr=learning_rate(job.optimizer, step, job.steps), **scaling)
                self._link.send(report)
            if step == end or trainer.stop_requested or (not self._fork and _is_due(step, job.checkpoint_every)):
                checkpoints.save(
                    Manifest(step, self._identity, trainer.optimizer.updates, scale.value, scale.good_steps)
                )
                if self._records:
                    self._link.send(Saved(step))
        if self._records:
            if step == job.steps:
                self._output.drop_scratch()
            stopped: State = "starting" if trainer.restart_follows else "cancelled"
            self._records.set_state("succeeded" if step == job.steps else stopped)

    def _restore(self, trainer: Trainer, checkpoints: Checkpoints) -> int:
        if self._manifest is None:
            # Hosts may draw the last bit of a random number differently, and a factory may not heed the seed at all.
            trainer.weights.publish()
            trainer.share_buffers()
            return 0
        checkpoints.load(self._manifest)
        if trainer.loss_scale.dynamic and self._manifest.loss_scale > 1:
            trainer.loss_scale.value = self._manifest.loss_scale
        trainer.loss_scale.good_steps = self._manifest.good_steps
        return self._manifest.step


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
