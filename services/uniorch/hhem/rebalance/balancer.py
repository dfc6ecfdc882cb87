"""Closes the loop while a job runs: learns from its timings, moves samples at once, and state when that pays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from uniorch.core.balancing.median_filter import MedianFilter
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import Directive, RankTiming, StepReport
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.cost.factors import Factors
from uniorch.hhem.cost.mirrors import handover_seconds, twins_of
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.rebalance.learning import chip_factors, link_factors, with_slowdowns
from uniorch.hhem.rebalance.lockstep import most_rounds, polished, seconds_in_lockstep
from uniorch.hhem.rebalance.moves import MOVE_PAYBACK, Move, better_cut, better_shares
from uniorch.hhem.rebalance.updates import Updates

# Samples move only for a gain above this, and above this many standard errors of the estimates.
MIN_GAIN, NOISE_MARGIN = 0.015, 2.5
# The first step includes setting up, which takes a slow device longest, and so it may correct only a gross error.
FIRST_STEP_MIN_GAIN = 0.2
# A move for so large a gain rests on two readings. For some steps after it, the split follows the estimates freely.
SETTLING_GAIN, SETTLING_STEPS = 0.2, 6
# A replica without samples gives no timings, so it gets one this often, in case it has become faster.
PROBE_EVERY_STEPS = 50
# Other cuts are looked for once the stages have been this unequal for this many steps.
MOVE_IMBALANCE, MOVE_PATIENCE_STEPS = 1.15, 5
# A share or a prediction that has changed by less is not sent.
MIN_NEWS = 0.005
# A job whose steps are over in a moment, or whose rows are far shorter than was planned for, says little about
# other jobs.
MIN_TELLING_SECONDS, MIN_TELLING_FILL = 0.05, 0.5


class Balancer:
    """Each stage has a slowdown against the cost model. What those leave unexplained is its replica's residual."""

    def __init__(self, plan: Plan, cost: CostModel) -> None:
        self.plan, self._cost = plan, cost.with_sharding(plan.sharding)
        ranks = plan.ranks
        self._ranks = [[[ranks[d] for d in stage.devices] for stage in each.stages] for each in plan.replicas]
        self._slowdowns = [[MedianFilter(1.0) for _ in replica.stages] for replica in plan.replicas]
        self._residuals = [MedianFilter(1.0) for _ in plan.replicas]
        parts = plan.breakdown
        self._overhead = MedianFilter(parts.gradient_seconds + parts.update_seconds + parts.mirror_seconds)
        self._traffic = MedianFilter(parts.gradient_seconds)
        self._knows_traffic = self._is_disturbed = False
        self._updates = Updates(plan, twins_of(self._cost, plan))
        # A sample's cost against the one that was planned for.
        self._fill = MedianFilter(1.0)
        self._operator_shares: dict[int, tuple[float, ...]] = {}
        self._samples, self._sent = plan.samples, Directive(plan.samples, plan.step_seconds)
        self._steps = self._readings = self._probed_at = self._unequal_steps = 0
        self._settled_at = 0
        self._considered = [[1.0] * len(replica.stages) for replica in plan.replicas]
        self._planned_shares = self._shares(plan.samples)

    @property
    def current_plan(self) -> Plan:
        """With the samples as they are split now."""
        return self.plan.with_samples(self._samples)

    def cost(self, now: float, other: CostModel | None = None) -> CostModel:
        """The job's cost model, or an ``other`` one with more devices, at the speeds that have been seen."""
        return with_slowdowns(self._cost, self._device_slowdowns(), other or self._cost, now)

    def disturbed(self) -> None:
        """Says that the next step's time may include a save or a regrouping."""
        self._is_disturbed = True

    def observe(self, report: StepReport) -> None:
        """A disturbed step still shows how fast the devices are, or a job that saves at each step would never learn."""
        self._steps += 1
        disturbed, self._is_disturbed = report.disturbed or self._is_disturbed, False
        shares = {rank: timing.operator_shares for rank, timing in enumerate(report.ranks) if timing.operator_shares}
        self._operator_shares |= shares
        if shares:  # Timing each operator slows the step.
            return
        self._readings += 1
        replicas = [[[report.ranks[rank] for rank in stage] for stage in stages] for stages in self._ranks]
        self._fill.add(sum(timings[0][0].work for timings in replicas) / sum(report.samples))
        for index, timings in enumerate(replicas):
            if timings[0][0].work:
                self._learn_replica(index, timings)
        shared, delays = self._updates.split(report.ranks)
        if self._steps > 1:  # They are those of the step before.
            self._updates.add(shared, delays)
        if not disturbed:
            passes = (max(each.pass_seconds for stage in timings for each in stage) for timings in replicas)
            self._learn_rest(report, [a + b for a, b in zip(passes, delays, strict=True)], max(shared))
        self._unequal_steps = self._unequal_steps + 1 if self._stages_have_drifted() else 0
        if self.plan.adaptive and len(replicas) > 1:
            self._updates.compare(self._speeds(), report.step_seconds)

    def _learn_rest(self, report: StepReport, alone: Sequence[float], update_seconds: float) -> None:
        """What the replicas, each ``alone``, and the update leave of a step is taken for traffic."""
        after_passes = max(0.0, report.step_seconds - self._together(report.samples, alone))
        traffic = max(0.0, after_passes - update_seconds)
        if self.plan.sharding == "full":  # Every round has its traffic. Both filters keep to the plan's rounds.
            as_planned = traffic / self._rounds_against_plan(report.samples)
            after_passes += as_planned - traffic
            traffic = as_planned
        self._overhead.add(after_passes)
        self._traffic.add(traffic)
        self._knows_traffic = True

    def directive(self) -> Directive | None:
        """A new one, if the split or the prediction should change."""
        samples, shares = self._samples, tuple[float, ...]()
        if self.plan.adaptive and len(samples) > 1:
            samples = self._samples = self._next_split()
            if self._steps - self._probed_at >= PROBE_EVERY_STEPS:
                samples, self._probed_at = _with_probes(samples), self._steps
            if self._readings < 2:
                shares = self._planned_shares if samples == self.plan.samples else samples
            else:
                shares = self._shares(samples) if samples == self._samples else samples
        passes = self._slowest(samples)
        if shares and self._cost.lengths.ragged:
            passes = max(self._seconds(i, n) * shares[i] / n for i, n in enumerate(samples) if n)
            passes += self._more_traffic(samples)
        directive = Directive(samples, passes + self._overhead.value, shares=shares)
        before, now = (np.array([each.predicted_step_seconds, *each.shares]) for each in (self._sent, directive))
        if samples == self._sent.samples and before.shape == now.shape and np.allclose(before, now, rtol=MIN_NEWS):
            return None
        self._sent = directive
        return directive

    def search(
        self, steps_left: int, move_seconds: float, restart_seconds: float, now: float
    ) -> Callable[[], Move | None] | None:
        """If one is due, the search for other cuts or shares that would repay a move. It may take seconds.

        The two prices are those of the job's usual move and of a restart, without the transfer of its state.
        """
        if not self.plan.adaptive:
            return None
        if self._unequal_steps >= MOVE_PATIENCE_STEPS:
            self._considered = [[each.value for each in stages] for stages in self._slowdowns]
            self._unequal_steps = 0
            typical_steps = self._fill.value * steps_left
            return partial(better_cut, self.cost(now), self.current_plan, typical_steps, move_seconds, restart_seconds)
        # Shares move only once staying has cost as much as moving, so a device that comes and goes moves nothing.
        updates = self._updates
        if not updates.are_out_of_line:
            return None
        price_seconds = move_seconds + self._handover_seconds
        if updates.lost_seconds < price_seconds or updates.saving_seconds * steps_left < MOVE_PAYBACK * price_seconds:
            return None
        updates.back_off()
        return partial(better_shares, self.cost(now), self.current_plan, updates, steps_left, price_seconds)

    def learnt(self, now: float) -> Factors:
        """What other jobs can learn from this one."""
        cost, fill = self._cost, self._fill.value
        telling = self.plan.breakdown.compute_seconds >= MIN_TELLING_SECONDS and fill >= MIN_TELLING_FILL
        if cost.shape is None or self._steps < 3 or not telling:
            return Factors()
        factors = chip_factors(cost, self.plan, self._device_slowdowns(), self._operator_shares, now)
        return replace(factors, links=link_factors(cost, self.plan, self._traffic.value) if self._knows_traffic else {})

    @cached_property
    def _handover_seconds(self) -> float:
        return handover_seconds(self._cost, self.plan)

    def _next_split(self) -> tuple[int, ...]:
        best = split_samples(sum(self._samples), [1] * len(self._samples), self._seconds)
        if self.plan.sharding == "full":
            best = polished(best, self._slowest)
        gain, least_gain = 1 - self._slowest(best) / self._slowest(self._samples), MIN_GAIN
        if self._readings < 2:
            least_gain = FIRST_STEP_MIN_GAIN
        elif self._steps >= self._settled_at:
            noise = max(each.relative_error for stages in self._slowdowns for each in stages)
            least_gain = max(MIN_GAIN, NOISE_MARGIN * noise)
        if gain <= least_gain:
            return self._samples
        if gain > SETTLING_GAIN:
            self._settled_at = self._steps + SETTLING_STEPS
        return best

    def _shares(self, samples: tuple[int, ...]) -> tuple[float, ...]:
        """The split in fractions of a sample, with which all replicas would finish together.

        Samples of unequal cost can follow it closely. That costs nothing, so unlike the counts it needs no margin.
        """
        speeds = [count and count / self._seconds(index, count) for index, count in enumerate(samples)]
        samples_per_speed = sum(samples) / sum(speeds)
        return tuple(speed * samples_per_speed for speed in speeds)

    def _device_slowdowns(self) -> dict[str, float]:
        return {
            name: slowdown.value
            for replica, slowdowns in zip(self.plan.replicas, self._slowdowns, strict=True)
            for stage, slowdown in zip(replica.stages, slowdowns, strict=True)
            for name in stage.devices
        }

    def _speeds(self) -> list[float]:
        """Each replica's samples a second, if it never waited."""
        return [
            sum(
                1 / (slowdown.value * self._cost.sample_seconds(stage.devices, stage.precision, 1))
                for stage, slowdown in zip(replica.stages, slowdowns, strict=True)
            )
            for replica, slowdowns in zip(self.plan.replicas, self._slowdowns, strict=True)
        ]

    def _learn_replica(self, index: int, timings: list[list[RankTiming]]) -> None:
        """The cost model counts whole samples, so the times are scaled to the nearest number of typical ones."""
        replica, work = self.plan.replicas[index], timings[0][0].work
        count = max(1, round(work))
        correction = count / work
        microbatches, readings = replica.microbatch_count(count), []
        for stage, time in zip(timings, self._cost.stage_times(replica, count), strict=True):
            busy = max(1e-9, *(each.busy_seconds for each in stage)) * correction
            readings.append(busy / (microbatches * (time.forward + time.backward)))
        for slowdown, reading in zip(self._slowdowns[index], readings, strict=True):
            slowdown.add(reading)
        seconds = max(each.pass_seconds for stage in timings for each in stage) * correction
        self._residuals[index].add(seconds / self._cost.pass_seconds(replica, count, readings))

    def _stages_have_drifted(self) -> bool:
        for slowdowns, considered in zip(self._slowdowns, self._considered, strict=True):
            changes = [now.value / then for now, then in zip(slowdowns, considered, strict=True)]
            if max(changes) > MOVE_IMBALANCE * min(changes):
                return True
        return False

    def _seconds(self, index: int, count: int) -> float:
        slowdowns = [each.value for each in self._slowdowns[index]]
        passes = self._residuals[index].value * self._cost.pass_seconds(self.plan.replicas[index], count, slowdowns)
        return passes + self._updates.delay_seconds(index)

    def _slowest(self, samples: tuple[int, ...]) -> float:
        alone = [self._seconds(index, count) for index, count in enumerate(samples)]
        return max(1e-9, self._together(samples, alone) + self._more_traffic(samples))

    def _together(self, samples: Sequence[int], alone: Sequence[float]) -> float:
        """Ragged rows fill the rounds of full sharding by their cost, so there the counts do not say who waits."""
        if self.plan.sharding == "full" and not self._cost.lengths.ragged:
            return seconds_in_lockstep(self.plan.replicas, samples, alone)
        return max(alone)

    def _more_traffic(self, samples: Sequence[int]) -> float:
        """The seconds that a split adds to the planned one's, or saves, by its number of rounds."""
        return self._traffic.value * (self._rounds_against_plan(samples) - 1) if self.plan.sharding == "full" else 0.0

    def _rounds_against_plan(self, samples: Sequence[int]) -> float:
        return max(1, most_rounds(self.plan.replicas, samples)) / most_rounds(self.plan.replicas, self.plan.samples)


def _with_probes(samples: tuple[int, ...]) -> tuple[int, ...]:
    counts = list(samples)
    for index, count in enumerate(samples):
        if count == 0 and max(counts) > 1:
            counts[counts.index(max(counts))] -= 1
            counts[index] = 1
    return tuple(counts)
