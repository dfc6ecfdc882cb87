"""One training step, which every rank takes together: split, forward and backward, reduce, commit, update."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist

from uniorch.core.data_plane.kernels import has_fused_optimizer
from uniorch.core.data_plane.mirrors import twin_of
from uniorch.core.errors import UniOrchError
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Directive, RankTiming, StepReport
from uniorch.train.agent_link.device_read import read_after_collectives
from uniorch.train.data.order import SampleOrder
from uniorch.train.parallel.data_parallel import DistributedParameters
from uniorch.train.parallel.host_group import device_group, from_first_rank, host_group
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.sample_split import Pod
from uniorch.train.parallel.step_totals import StepTotals, all_reduce_totals, gather_timings, rank_timings
from uniorch.train.parallel.zero_optimizer import Parameters, ZeroOptimizer, learning_rate
from uniorch.train.precision import LossScale, OverflowWatch
from uniorch.train.profiling.operators import OperatorClock, is_timed
from uniorch.train.recovery.buffers import CommittedBuffers
from uniorch.train.recovery.commit import Block, Commit, RankState, Update, Version, buffer_blocks
from uniorch.train.recovery.mirror import Mirrors
from uniorch.train.seeds import seed_for
from uniorch.train.workloads.base import Backward, HasShardedWeights, Workload


@dataclass(frozen=True)
class _Samples:
    """This replica's part of a batch, and its cost."""

    indices: list[int]
    work: float


class Trainer:
    """Uneven data parallelism. Each rank computes the gradient of its samples' summed loss. The sum over all ranks,
    divided by the global batch's number of targets, is the gradient that one device would compute.

    A ``mirrored`` trainer uses the plan's mirrors, which must be filled before its first step. However a step is
    interrupted, ``state`` is that of a committed one.
    """

    def __init__(
        self,
        job: Job,
        layout: RankLayout,
        workload: Workload,
        directive: Callable[[], Directive],
        *,
        watched: bool,
        mirrored: bool = False,
    ) -> None:
        self._job = job
        self._layout = layout
        self._workload = workload
        self._newest_directive = directive
        plan = layout.plan
        mirrors, device = plan.mirrors if mirrored else (), plan.devices[layout.rank]
        self.weights = _weights_of(job, layout, workload, twin_of(plan, layout.rank) if mirrors else None)
        frozen = getattr(workload, "frozen", ())
        buffers = CommittedBuffers(workload.buffers, frozen, layout.device, kept=layout.rank in (0, *mirrors[:1]))
        self._mirrors = Mirrors(layout, mirrors, self.weights, buffers)
        self.optimizer = ZeroOptimizer(job.optimizer, self.weights, has_fused_optimizer(device))
        self._mirrored = ZeroOptimizer(job.optimizer, self._mirrors, has_fused_optimizer(device))
        self.state = RankState(self.optimizer, self._mirrored, buffers, self.weights.shapes, device.node, layout.device)
        self.loss_scale = LossScale.initial(
            dynamic=any(stage.precision == "fp16" for replica in plan.replicas for stage in replica.stages)
        )
        self._overflow = OverflowWatch(layout.take_overflow_flag, layout.device, needed=self.loss_scale.dynamic)
        self.stop_requested = self.restart_follows = self.pause_requested = False
        # If any rank wants a save when a step begins, it is requested on all when that step ends.
        self.wants_save = self.save_requested = False
        self.before_update: Callable[[], None] = lambda: None
        # Only a head can learn from the operators' times, and only for a model that it has a cost model of.
        self._watched = watched and job.model is not None and not job.compile
        self._steps_done = 0
        self._order = SampleOrder(len(workload.dataset), job.global_batch_size, job.seed, shuffle=job.shuffle)
        self._follow(Directive(plan.samples, plan.step_seconds, shares=plan.samples if plan.adaptive else ()))
        self._passing, self._updating, self._mirroring = (layout.stopwatch() for _ in range(3))
        self._previous_end = time.perf_counter()

    def places(self) -> list[Block]:
        """Where a handover puts this rank's part of the state."""
        return [*self.optimizer.by_piece(), *buffer_blocks(self._workload.buffers if self._layout.rank == 0 else {})]

    def resume(self, updates: Mapping[str, int], last: Commit) -> None:
        """Collective. Goes on from the values in every rank's ``places``."""
        self.optimizer.restore_updates(updates)
        self.loss_scale.restore(last.loss_scale, last.good_steps)
        self.weights.gather()
        self.share_buffers()

    def fill_mirrors(self) -> None:
        """Collective."""
        self._mirrors.fill(self.optimizer, self._mirrored)

    def close(self) -> None:
        """Frees the model for another trainer. It waits for nothing, and ``state`` stays as it is."""
        self.weights.close()

    def start_clock(self) -> None:
        """Collective. What the ranks did since the last step, such as a save, is no part of the next one's time."""
        dist.barrier(host_group())
        self._previous_end = time.perf_counter()

    def share_buffers(self) -> None:
        """Batch norm's statistics drift apart between replicas. As in DDP, rank 0's count."""
        for values in self._workload.buffers.values():
            dist.broadcast(values, 0, device_group())

    def step(self, step: int, peak_seconds: Callable[[Sequence[int]], float] | None = None) -> StepReport:
        """Only rank 0's report has the ranks' timings and the replicas' samples.

        ``peak_seconds`` says how long this rank's part of some samples would take at its peak rate, for the MFU.
        """
        samples = self._deal(self._workload.dataset, self._order.batch(step, self._pod.positions))
        while True:
            scale = self.loss_scale.value / (self._job.global_batch_size * self._workload.nominal_targets)
            self.state.prepared = None
            own, timing = self._forward_backward(step, samples, scale)
            self.state.prepared = Version(self.state.attempt, step)
            directive = self._newest_directive()
            totals = all_reduce_totals(self._with_news(own, directive))
            if self._should_commit(step, totals):
                break
        report = self._commit(step, totals, scale)
        self._steps_done += 1
        records = gather_timings(timing, len(samples.indices), peak_seconds(samples.indices) if peak_seconds else None)
        of_replicas = records[self._layout.first_ranks] if self._layout.rank == 0 else records
        predicted_seconds = self._predicted_seconds(float(of_replicas["work"].sum()))
        self._obey(totals, directive)
        started, self._previous_end = self._previous_end, time.perf_counter()
        return replace(
            report,
            step_seconds=self._previous_end - started,
            predicted_step_seconds=predicted_seconds,
            samples=tuple(of_replicas["samples"].tolist()),
            ranks=rank_timings(records, self._previous_end - started),
        )

    def evaluate(self) -> float:
        """The mean loss over all targets of the held-out set."""
        self.weights.wait_for_weights()
        self.share_buffers()
        dataset, size, own = self._workload.eval_dataset, self._job.global_batch_size, self._pod.positions
        sums = torch.zeros(2, dtype=torch.float64)
        for start in range(0, len(dataset), size):
            samples = self._deal(dataset, range(start, len(dataset))[own.start : own.stop])
            result = self._workload.run(dataset, samples.indices, None)
            self.weights.wait_for_weights()  # The others may still need what this rank owns.
            if self._layout.reports_loss:
                [loss_sum] = read_after_collectives(result.loss_sum.reshape(1))
                sums += torch.tensor([loss_sum, result.targets], dtype=torch.float64)
        dist.all_reduce(sums, group=host_group())
        self._previous_end = time.perf_counter()
        return float(sums[0] / sums[1]) if sums[1] else 0.0

    def _deal(self, dataset: Any, of_pod: Sequence[int]) -> _Samples:
        costs = self._workload.costs(dataset, of_pod)
        own = self._pod.own(costs)
        return _Samples([of_pod[at] for at in own], float(costs[own].sum()))

    def _predicted_seconds(self, total_work: float) -> float:
        """The head predicts a batch of typical samples. The passes take more or less, as this one's cost is."""
        typical, breakdown = self._directive.predicted_step_seconds, self._layout.plan.breakdown
        passes = max(0.0, typical - breakdown.gradient_seconds - breakdown.update_seconds)
        return typical + passes * (total_work / self._job.global_batch_size - 1)

    def _forward_backward(self, step: int, samples: _Samples, scale: float) -> tuple[StepTotals, RankTiming]:
        """This rank's part of the totals, and how long it took. Waiting for weights is no part of the pass."""
        layout, workload = self._layout, self._workload
        seed_for(self._job.seed, step, layout.replica_index, layout.position)  # A stage's devices drop alike.
        clock = OperatorClock(layout.stopwatch)
        timed = self._watched and is_timed(self._steps_done)
        self._mirrors.begin_step()
        with self._passing.running(), self._overflow.watching(), clock if timed else nullcontext():
            result = workload.run(workload.dataset, samples.indices, Backward(scale, self.weights.begin_step))
        self.weights.finish_reduction()
        self._mirrors.finish_step()
        # The step's one read. The device has then passed every stopwatch's events, those of the last update too.
        on_device = [result.loss_sum, self.optimizer.squared_gradient_norm(layout.device), self._overflow.overflowed()]
        loss_sum, squared_norm, overflowed = read_after_collectives(torch.stack(on_device))
        waited_in_modules = self.weights.waiting_in_modules.take_seconds()
        pass_seconds = self._passing.take_seconds() - self.weights.waiting_at_start.take_seconds() - waited_in_modules
        timing = RankTiming(
            busy_seconds=result.busy.take_seconds() - waited_in_modules if result.busy else pass_seconds,
            pass_seconds=pass_seconds,
            input_tokens=result.input_tokens,
            update_seconds=self._updating.take_seconds(),
            mirror_seconds=self._mirroring.take_seconds(),
            operator_shares=clock.take_shares(),
            work=samples.work,
            peak_memory_bytes=layout.peak_memory_bytes(),
        )
        own = StepTotals(self.weights.used(), math.inf if overflowed else squared_norm)
        if layout.reports_loss:
            own = replace(own, loss_sum=loss_sum, targets=result.targets, input_tokens=result.input_tokens)
        return own, timing

    def _with_news(self, own: StepTotals, directive: Directive) -> StepTotals:
        """Any rank's stop counts, but only rank 0's split."""
        new_split = self._layout.rank == 0 and directive != self._directive and self._fits(directive)
        own = replace(own, stop=directive.stop, restart=directive.restart, pause=directive.pause)
        return replace(own, save=self.wants_save, new_split=new_split)

    def _fits(self, directive: Directive) -> bool:
        samples = directive.samples
        return len(samples) == len(self._layout.plan.replicas) and sum(samples) == self._job.global_batch_size

    def _should_commit(self, step: int, totals: StepTotals) -> bool:
        """The commit point. No weight has changed yet, and all ranks hold the same totals, so all decide alike.

        After an fp16 overflow on any rank, they take the same batch again at a lower scale.
        """
        if math.isfinite(totals.squared_norm + totals.loss_sum):
            return True
        if self.loss_scale.lower():
            return False
        remedy = "use precision bf16 or fp32" if self.loss_scale.dynamic else "lower optimizer.lr"
        if self._layout.plan.sharding == "full" and not self._steps_done:
            remedy += ", or set sharding to optimizer in case the model uses a layer's weights outside that layer"
        raise UniOrchError(
            f"step {step}: the loss or its gradient is not finite, so training stopped; {remedy}, and resume "
            "from the last checkpoint"
        )

    def _commit(self, step: int, totals: StepTotals, scale: float) -> StepReport:
        """Updates the weights. Returns the step's report as far as every rank knows it."""
        settings, update = self._job.optimizer, None
        unscale = 1 / (scale * totals.targets) if totals.targets else 0.0
        norm = math.sqrt(totals.squared_norm) * unscale
        if totals.targets:
            clip = min(1.0, settings.max_grad_norm / (norm + 1e-6)) if settings.max_grad_norm else 1.0
            update = Update(learning_rate(settings, step, self._job.steps), unscale * clip, totals.used)
            self.loss_scale.count_good_step()
        report = StepReport(
            step=step,
            loss=totals.loss_sum / totals.targets if totals.targets else 0.0,
            grad_norm=norm,
            tokens=round(totals.targets),
            input_tokens=round(totals.input_tokens),
            step_seconds=time.perf_counter() - self._previous_end,
            predicted_step_seconds=self._directive.predicted_step_seconds,
            samples=self._directive.samples,
            ranks=(),
        )
        version = Version(self.state.attempt, step)
        self.before_update()
        with self._updating.running():
            self.state.commit(Commit(version, self.loss_scale.value, self.loss_scale.good_steps, update, report))
        if update:
            self.weights.start_gather()
        with self._mirroring.running() if self._mirrors.buckets else nullcontext():
            self.state.update_mirrored()
            self._mirrors.renew_twinned()
        return report

    def _obey(self, totals: StepTotals, directive: Directive) -> None:
        self.stop_requested = totals.stop
        self.restart_follows = totals.restart
        self.pause_requested = totals.pause
        self.save_requested = totals.save
        if totals.new_split:
            self._follow(from_first_rank(directive))

    def _follow(self, directive: Directive) -> None:
        self._directive = directive
        self._pod = Pod.of(self._layout.replica_index, directive.samples, directive.shares)


def _weights_of(job: Job, layout: RankLayout, workload: Workload, twin: int | None) -> Parameters:
    if layout.plan.sharding == "full":
        return cast(HasShardedWeights, workload).weights
    weights = DistributedParameters(workload.shards, layout, torch.float32 if job.factory else None, twin)
    if layout.gathers_during_forward:
        weights.gather_ahead_of(workload.weight_users)
    return weights
