"""The training loop, which every rank runs in step."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

from uniorch.core.errors import UniOrchError
from uniorch.core.job import Job
from uniorch.core.worker_protocol import OPERATOR_CLASSES, Directive, RankTiming, StepReport
from uniorch.train.data.order import SampleOrder
from uniorch.train.parallel.data_parallel import SharedWeights
from uniorch.train.parallel.rank_layout import Placement
from uniorch.train.parallel.zero_optimizer import ShardedOptimizer, learning_rate
from uniorch.train.precision import LossScale
from uniorch.train.profiling.operators import OperatorClock, is_timed
from uniorch.train.seeds import seed_for
from uniorch.train.workloads.base import Backward, Workload


@dataclass(frozen=True)
class _Totals:
    """One pass over the global batch, as all ranks agree on it."""

    loss_sum: float
    targets: float
    input_tokens: int
    squared_norm: float
    ranks: tuple[RankTiming, ...]
    used: list[bool]
    directive: Directive


class Trainer:
    """Each rank computes the gradient of its samples' summed loss. The sum over all ranks, divided by the global
    batch's number of targets, is the gradient that one device would compute."""

    def __init__(
        self, job: Job, placement: Placement, workload: Workload, directive: Callable[[], Directive], *, watched: bool
    ) -> None:
        self._job, self._placement, self._workload, self._directive = job, placement, workload, directive
        plan = placement.plan
        self.weights = SharedWeights(workload.shards, placement, torch.float32 if job.factory else placement.dtype)
        self.optimizer = ShardedOptimizer(job.optimizer, self.weights)
        self.loss_scale = LossScale.initial(
            dynamic=any(stage.precision == "fp16" for replica in plan.replicas for stage in replica.stages)
        )
        self.stop_requested = self.restart_follows = False
        # Only a head can learn from the operators' times, and only for a model that it has a cost model of.
        self._watched, self._steps_done = watched and job.model is not None, 0
        self._order = SampleOrder(len(workload.dataset), job.global_batch_size, job.seed, shuffle=job.shuffle)
        self._samples, self._predicted_seconds = plan.samples, plan.step_seconds
        self._update_seconds = 0.0
        self._previous_end = time.perf_counter()

    def start_clock(self) -> None:
        dist.barrier()
        self._previous_end = time.perf_counter()

    def share_buffers(self) -> None:
        """Batch norm's statistics drift apart between replicas. As in DDP, rank 0's count."""
        for values in self._workload.buffers.values():
            dist.broadcast(values, 0)

    def step(self, step: int) -> StepReport:
        """After an fp16 overflow on any rank, all skip the update and take the same batch again at a lower scale."""
        samples, predicted = self._samples, self._predicted_seconds
        while True:
            scale = self.loss_scale.value / (self._job.global_batch_size * self._workload.nominal_targets)
            totals = self._forward_backward(step, scale)
            if math.isfinite(totals.squared_norm + totals.loss_sum):
                break
            if not self.loss_scale.lower():
                remedy = "use precision bf16 or fp32" if self.loss_scale.dynamic else "lower optimizer.lr"
                raise UniOrchError(
                    f"step {step}: the loss or its gradient is not finite, so training stopped; {remedy}, and resume "
                    "from the last checkpoint"
                )
        unscale = 1 / (scale * totals.targets) if totals.targets else 0.0
        norm = math.sqrt(totals.squared_norm) * unscale
        if totals.targets:
            self._update(step, unscale, norm, totals.used)
        self._steps_done += 1
        self.stop_requested, self.restart_follows = totals.directive.stop, totals.directive.restart
        if sum(totals.directive.samples) == self._job.global_batch_size:
            self._samples, self._predicted_seconds = totals.directive.samples, totals.directive.predicted_step_seconds
        started, self._previous_end = self._previous_end, time.perf_counter()
        return StepReport(
            step=step,
            loss=totals.loss_sum / totals.targets if totals.targets else 0.0,
            grad_norm=norm,
            tokens=round(totals.targets),
            input_tokens=totals.input_tokens,
            step_seconds=self._previous_end - started,
            predicted_step_seconds=predicted,
            samples=samples,
            ranks=totals.ranks,
        )

    def evaluate(self) -> float:
        """The mean loss over all targets of the held-out set."""
        self.share_buffers()
        dataset, size = self._workload.eval_dataset, self._job.global_batch_size
        sums = torch.zeros(2, dtype=torch.float64)
        for start in range(0, len(dataset), size):
            result = self._workload.run(dataset, self._own(range(start, min(len(dataset), start + size))), None)
            if self._placement.reports_loss:
                sums += torch.tensor([result.loss_sum, result.targets], dtype=torch.float64)
        dist.all_reduce(sums)
        return float(sums[0] / sums[1]) if sums[1] else 0.0

    def _own(self, batch: Sequence[int]) -> Sequence[int]:
        edges = [0, *itertools.accumulate(self._samples)]
        return batch[edges[self._placement.replica_index] : edges[self._placement.replica_index + 1]]

    def _forward_backward(self, step: int, scale: float) -> _Totals:
        placement, started = self._placement, time.perf_counter()
        seed_for(self._job.seed, step, placement.replica_index, placement.position)  # A stage's devices drop alike.
        indices = self._own(self._order.batch(step))
        clock = OperatorClock(placement.synchronize)
        with clock if self._watched and is_timed(self._steps_done) else nullcontext():
            result = self._workload.run(self._workload.dataset, indices, Backward(scale, self.weights.begin_step))
        placement.synchronize()
        seconds = time.perf_counter() - started
        self.weights.finish_reduction()

        # All that the ranks must agree on travels in one small all-reduce, rank 0's newest directive included.
        directive, ranks, replicas = self._directive(), len(placement.plan.devices), len(self._samples)
        sizes = [3, 3, 1 + replicas, (4 + len(OPERATOR_CLASSES)) * ranks, len(self.weights.shapes)]
        shared = torch.zeros(sum(sizes), dtype=torch.float64)
        batch, flags, split, timings, used = (part.numpy() for part in shared.split(sizes))
        if placement.reports_loss:
            batch[:] = result.loss_sum, result.targets, result.input_tokens
        flags[:] = self.optimizer.squared_gradient_norm(), directive.stop, directive.restart
        if placement.rank == 0 and len(directive.samples) == replicas:
            split[:] = directive.predicted_step_seconds, *directive.samples
        busy, timings = seconds if result.busy_seconds is None else result.busy_seconds, timings.reshape(ranks, -1)
        timings[placement.rank] = busy, seconds, result.input_tokens, self._update_seconds, *clock.shares
        used[:] = self.weights.used()
        dist.all_reduce(shared)
        return _Totals(
            loss_sum=float(batch[0]),
            targets=float(batch[1]),
            input_tokens=int(batch[2]),
            squared_norm=float(flags[0]),
            ranks=tuple(
                RankTiming(busy, ended, int(tokens), update, tuple(shares) if any(shares) else ())
                for busy, ended, tokens, update, *shares in timings.tolist()
            ),
            used=(used > 0).tolist(),
            directive=Directive(tuple(map(int, split[1:])), float(split[0]), bool(flags[1]), bool(flags[2])),
        )

    def _update(self, step: int, unscale: float, norm: float, used: list[bool]) -> None:
        started, settings = time.perf_counter(), self._job.optimizer
        clip = min(1.0, settings.max_grad_norm / (norm + 1e-6)) if settings.max_grad_norm else 1.0
        self.optimizer.step(learning_rate(settings, step, self._job.steps), unscale * clip, used)
        self._placement.synchronize()
        self._update_seconds = time.perf_counter() - started
        self.weights.publish()
        self.loss_scale.count_good_step()
