"""Processes that go through one attempt after another with their state, and fail where a test says.

One that "dies" breaks off its calls and forgets all that it held, which spares the start of another process.
"""

import os
import socket
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.ranks import PROCESSES, plan_for
from uniorch.core.chip import backend_of
from uniorch.core.data.recipe import Recipe
from uniorch.core.family import model_families
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.worker_protocol import Directive
from uniorch.tccl import torch as tccl
from uniorch.train import worker
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.host_group import forget_groups, set_leavers
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.recovery.handover import Handover
from uniorch.train.run_files import prepare_files
from uniorch.train.trainer import Trainer
from uniorch.train.workloads.causal_lm import Datasets, LanguageModelWorkload
from uniorch.train.workloads.factory import FactoryWorkload, build_task
from uniorch.train.workloads.kept_stages import KeptStages
from uniorch.train.workloads.sharded import ShardedWorkload

_ATTEMPT_SECONDS = 300
_PLACES = {
    "forward": "trainer:Trainer._forward_backward",
    "sum": "parallel.local_bucket:Divided.start_reduce",
    "mirror": "recovery.mirror:Mirrors.finish_step",
    "totals": "trainer:all_reduce_totals",
    "update": "parallel.zero_optimizer:ZeroOptimizer.step",
    "timings": "trainer:gather_timings",
    "evaluation": "trainer:Trainer.share_buffers",
    "parking": "recovery.handover:Handover._park",
    "delivery": "recovery.handover:deliver",
    "filling": "recovery.commit:RankState.establish",
}
_WHILE_REGROUPING = ("parking", "delivery", "filling")


class InjectedError(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    """It strikes before or ``after`` a place in the handover, or in the attempt's last step."""

    place: str
    after: bool = False
    dies: bool = True

    def arm(self, monkeypatch):
        module, _, path = _PLACES[self.place].partition(":")
        holder, _, name = path.rpartition(".")
        owner = resolve_name(f"uniorch.train.{module}:{holder}")
        original = getattr(owner, name)

        def failing(*arguments):
            if self.after:
                original(*arguments)
            raise InjectedError

        monkeypatch.setattr(owner, name, failing)


# It has entered the totals' all-reduce, which ends for the others, but never hears the result.
UNAWARE = Fault("totals", after=True, dies=False)


@dataclass
class Outcome:
    """What one member saw of an attempt. ``blocks`` are all that it held at an undisturbed end."""

    settled: object = None
    reports: list = field(default_factory=list)
    scales: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    eval_loss: float | None = None
    interrupted: str = ""
    inspected: object = None


class Members:
    """``devices[i]``, if given, stands in for the core ``local/i``, and ``prepare(i)`` runs first in its process."""

    def __init__(self, count, devices=None, prepare=None):
        self._devices = devices
        self._processes = []
        for index in range(count):
            ours, theirs = PROCESSES.Pipe()
            process = PROCESSES.Process(target=_serve, args=(index, theirs, prepare), daemon=True)
            process.start()
            theirs.close()
            self._processes.append((process, ours))

    def begin(self, settings, folder):
        """All members forget the job before."""
        self._settings, self._attempt, self._output = settings, 0, OutputFolder(Path(folder))
        self.rows = {}
        job, _ = plan_for({**settings, "layout": {"dp": 1}})
        if job.model:
            self._output.path.mkdir()
            source = ModelSource(job, model_families(Plugins.installed()))
            prepare_files(source, Recipe.of(job, self._output), self._output, resuming=False)
        for _, pipe in self._processes:
            pipe.send(None)

    def attempt(
        self, layout, until, *, mirrors=None, shares=None, leavers=(), faults=None, oldest=0, patch=None, **keys
    ):
        """Trains up to step ``until``. Returns each member's outcome by its device's index, as ``faults`` are given.

        By default each rank's mirror is the next. ``patch(index, monkeypatch)`` runs first in each member,
        which sends back what that returned as it is at the end.
        """
        job, plan = plan_for({**self._settings, "layout": layout, **keys})
        indices = [int(device.id.rpartition("/")[2]) for device in plan.devices]
        ring = [(rank + 1) % len(indices) for rank in range(len(indices))] if len(indices) > 1 else []
        plan = replace(plan, mirrors=tuple(ring if mirrors is None else mirrors))
        if shares:
            replicas = (
                replace(each, stages=tuple(replace(stage, optimizer_share=share) for stage in each.stages))
                for each, share in zip(plan.replicas, shares, strict=True)
            )
            plan = replace(plan, replicas=tuple(replicas))
        if self._devices:
            plan = replace(plan, devices=tuple(replace(self._devices[at], id=f"local/{at}") for at in indices))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self._attempt += 1
        pipes = {index: self._processes[index][1] for index in (*indices, *leavers)}
        for rank, (index, pipe) in enumerate(pipes.items()):
            fault = (faults or {}).get(index)
            order = _Order(job, plan, self._output, self._attempt, oldest, until, rank, len(pipes), port, fault, patch)
            pipe.send(order)
        outcomes = _outcomes(pipes)
        assert faults or not any(each.interrupted for each in outcomes.values()), outcomes
        self._note_rows(outcomes[indices[0]])
        return outcomes

    def close(self):
        for process, _ in self._processes:
            process.kill()
            process.join()

    def _note_rows(self, first):
        """As rank 0 would write them."""
        if (settled := first.settled) and not settled.missing:
            self.rows = {step: row for step, row in self.rows.items() if step <= settled.step}
            if settled.report:
                self.rows.setdefault(settled.step, vars(settled.report))
        elif first.reports:
            self.rows = {}
        for report in first.reports:
            assert report.step == len(self.rows) + 1
            self.rows[report.step] = vars(report)


def _outcomes(pipes):
    outcomes = {}
    while waiting := {pipe: index for index, pipe in pipes.items() if index not in outcomes}:
        if not (ready := wait(list(waiting), _ATTEMPT_SECONDS)):
            raise TimeoutError(f"members {sorted(waiting.values())} did not end their attempt")
        outcomes |= {waiting[pipe]: pipe.recv() for pipe in ready}
    if errors := [each for each in outcomes.values() if isinstance(each, str)]:
        raise AssertionError(errors[0])
    return outcomes


@dataclass(frozen=True)
class _Order:
    job: object
    plan: object
    output: OutputFolder
    attempt: int
    oldest: int
    until: int
    rank: int
    size: int
    port: int
    fault: Fault | None
    patch: object


def _serve(index, pipe, prepare):
    if prepare:
        prepare(index)
    with suppress(EOFError):
        member = _Member()
        while True:
            if (order := pipe.recv()) is None:
                member = _Member()
                continue
            with pytest.MonkeyPatch.context() as monkeypatch:
                outcome = Outcome(inspected=order.patch(index, monkeypatch) if order.patch else None)
                pipe.send(member.take(order, outcome, monkeypatch))
            if order.fault and order.fault.dies:
                member = _Member()
    os._exit(0)


class _Member:
    def __init__(self):
        self._handover, self._kept = Handover(), KeptStages()
        self._task = self._trainer = None

    def take(self, order, outcome, monkeypatch):
        plan = order.plan
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(order.port))
        tccl.configure()
        if order.rank < len(plan.devices):
            backend_of(plan.devices[order.rank], Plugins.installed()).attach(plan.devices[order.rank])
        dist.init_process_group("tccl", rank=order.rank, world_size=order.size, timeout=timedelta(seconds=120))
        try:
            set_leavers(order.size - len(plan.devices))
            self._train(order, outcome, monkeypatch)
        except Exception as error:
            tccl.abort("the attempt is over")
            cause = error
            while cause.__cause__ and not isinstance(cause, InjectedError):
                cause = cause.__cause__
            outcome.interrupted = traceback.format_exc()
            if not (isinstance(cause, InjectedError) or worker.describe(error, order.rank).secondary):
                return outcome.interrupted
        finally:
            if self._trainer:
                self._trainer.close()
            self._trainer = None
            self._kept.detach()
            dist.destroy_process_group()
            forget_groups()
        return outcome

    def _train(self, order, outcome, monkeypatch):
        handover, fault = self._handover, order.fault
        if fault and fault.place in _WHILE_REGROUPING:
            fault.arm(monkeypatch)
        settled = outcome.settled = handover.settle(order.oldest)
        settled = None if settled and settled.missing else settled
        trainer = None
        if order.rank < len(order.plan.devices):
            layout = RankLayout(order.plan, order.rank, Plugins.installed())
            layout.connect()
            workload = self._workload(order, layout, settled)
            trainer = self._trainer = Trainer(order.job, layout, workload, Directive, watched=False, mirrored=True)
        if settled:
            handover.load(trainer)
        elif trainer:
            trainer.weights.gather()
            trainer.share_buffers()
        handover.keep(trainer, order.attempt, start := settled.step if settled else 0)
        if not trainer:
            return
        workload.start(quietly=True)
        trainer.start_clock()
        for step in range(start + 1, order.until + 1):
            if fault and step == order.until:
                fault.arm(monkeypatch)
            outcome.reports.append(trainer.step(step))
            outcome.scales.append(trainer.loss_scale.value)
        if workload.eval_dataset is not None:
            outcome.eval_loss = trainer.evaluate()
        trainer.weights.wait_for_weights()
        trainer.start_clock()
        outcome.blocks = [
            (piece, [each.numpy().copy() for each in tensors]) for piece, tensors in trainer.state.on_host()
        ]

    def _workload(self, order, layout, settled):
        job = order.job
        if job.factory:
            self._task = self._task if self._task and settled else build_task(job)
            return FactoryWorkload(job, self._task, layout)
        source = ModelSource(job, model_families(Plugins.installed()))
        source.restored = settled.updates.keys() if settled else ()
        kind = ShardedWorkload if order.plan.sharding == "full" else LanguageModelWorkload
        return kind(source, Datasets.open(job, order.output), layout, self._kept)


def assert_copies_equal(outcomes, expected, copies, tolerance=1e-5):
    """Every element of the ``expected`` blocks, those of one process, is held that many times, with the same values."""
    whole = {piece.name: tensors for piece, tensors in expected}
    counts = {name: np.zeros(tensors[0].shape, int) for name, tensors in whole.items()}
    for outcome in outcomes.values():
        for piece, tensors in outcome.blocks:
            counts[piece.name][piece.slices] += 1
            for values, oracle in zip(tensors, whole[piece.name], strict=True):
                scale = np.abs(oracle).max()
                np.testing.assert_allclose(values, oracle[piece.slices], atol=tolerance * scale, err_msg=piece.name)
    assert {int(count) for each in counts.values() for count in np.unique(each)} == {copies}
