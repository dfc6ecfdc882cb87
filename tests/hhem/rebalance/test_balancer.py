"""The live loop, against simulated devices whose true speeds the tests set."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fleets import cost_model, llama, node
from uniorch.core.balancing.median_filter import MedianFilter
from uniorch.core.job import EvenLayout
from uniorch.core.plan import Replica, Stage
from uniorch.core.worker_protocol import RankTiming, StepReport
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.resize import plan_for_more
from uniorch.hhem.rebalance.balancer import Balancer
from uniorch.hhem.rebalance.lockstep import polished, seconds_in_lockstep


class Simulation:
    """A directive takes effect a step after it is sent, as it does for real."""

    def __init__(self, layout, seed=0, noise=0.0, adaptive=True):
        nodes = [node("n", "cpu", 2)]
        self.cost = cost_model(llama(12, 256, 512), nodes, global_batch_size=32, sequence_length=128, layout=layout)
        self.plan = replace(plan_job(self.cost, compare=False), adaptive=adaptive)
        self.balancer = Balancer(self.plan, self.cost)
        self.samples, self.pending, self.predicted = self.plan.samples, None, self.plan.step_seconds
        self.row_tokens = 128
        self.history, self._noise, self._draw = [], noise, random.Random(seed)

    def run(self, steps, slowdowns, shares=()):
        for _ in range(steps):
            noisy, timings = iter([by * self._draw.lognormvariate(0, self._noise) for by in slowdowns]), []
            for replica, count in zip(self.plan.replicas, self.samples, strict=True):
                own = [next(noisy) for _ in replica.stages]
                ended, microbatches = self.cost.pass_seconds(replica, count, own), replica.microbatch_count(count)
                for time, by in zip(self.cost.stage_times(replica, count), own, strict=True):
                    timings.append(
                        RankTiming(
                            microbatches * (time.forward + time.backward) * by,
                            ended,
                            count * self.row_tokens,
                            0.01,
                            shares,
                            count * self.row_tokens / 128,
                        )
                    )
            seconds = max(timing.pass_seconds for timing in timings) + 0.03
            self.history.append(
                StepReport(0, 0, 0, 0, 32 * self.row_tokens, seconds, self.predicted, self.samples, tuple(timings))
            )
            self.balancer.observe(self.history[-1])
            if self.pending:
                self.samples, self.predicted = self.pending.samples, self.pending.predicted_step_seconds
            self.pending = self.balancer.directive()
        return self.history[-1]


def test_samples_follow_a_slowdown_and_its_end_within_five_steps():
    job = Simulation({"dp": 2})
    assert job.run(12, [1.4, 1.4]).samples == (16, 16)
    last = job.run(5, [1.4, 4.2])
    assert last.samples == (24, 8)
    assert last.predicted_step_seconds == pytest.approx(last.step_seconds, rel=0.01)
    assert job.run(5, [1.4, 1.4]).samples == (16, 16)


def test_shares_of_the_cost_follow_the_speeds_more_finely_than_whole_samples():
    job = Simulation({"dp": 2})
    job.run(12, [1, 2.6])
    shares = job.balancer._sent.shares
    assert sum(shares) == pytest.approx(32)
    assert shares[0] / shares[1] == pytest.approx(2.6, rel=0.02)
    assert shares != job.samples


def test_the_planned_speeds_give_the_shares_until_a_second_step_has_been_read():
    job = Simulation([{"samples": count, "stages": [{"devices": [f"n/{at}"]}]} for at, count in enumerate((17, 15))])
    job.run(1, [1.1, 1])
    assert job.pending.samples == (17, 15)
    assert job.pending.shares == pytest.approx((16, 16), rel=0.02)


def test_a_move_on_two_misleading_readings_is_corrected_despite_noise():
    job = Simulation({"dp": 2})
    for step in range(12):
        job.run(1, [1 + 0.06 * (-1) ** step, 1 - 0.06 * (-1) ** step])
    job.run(2, [1, 3])
    assert job.run(2, [1, 3.7]).samples == (24, 8)
    assert job.run(4, [1, 3.7]).samples == (25, 7)


def test_a_single_outlier_moves_nothing():
    job = Simulation({"dp": 2})
    for slowdowns in ([1, 1], [1, 10], [1, 1]):
        job.run(1 if slowdowns[1] > 1 else 6, slowdowns)
    assert {report.samples for report in job.history} == {(16, 16)}


@pytest.mark.parametrize(("first_slowdown", "moves"), [(1.3, False), (3, True)])
def test_the_first_step_corrects_only_a_gross_error(first_slowdown, moves):
    job = Simulation({"dp": 2})
    job.run(1, [1, first_slowdown])
    assert job.run(5, [1, 1]).samples == (16, 16)
    assert (job.history[2].samples != (16, 16)) == moves


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.floats(1, 4), st.floats(0.01, 0.1))
def test_noise_does_not_make_the_split_oscillate(seed, slowdown, noise):
    job = Simulation({"dp": 2}, seed, noise)
    job.run(220, [1, slowdown])
    splits = [report.samples[0] for report in job.history[20:]]
    assert sum(map(int.__ne__, splits, splits[1:])) <= 4
    assert abs(splits[-1] - 32 * slowdown / (1 + slowdown)) <= 2


def test_a_replica_that_lost_all_its_samples_gets_them_back():
    job = Simulation({"dp": 2})
    assert job.run(10, [1, 100]).samples == (32, 0)
    assert job.run(110, [1, 1]).samples == (16, 16)


def test_a_given_layout_is_kept_but_its_prediction_is_corrected():
    last = Simulation({"dp": 2}, adaptive=False).run(10, [1, 3])
    assert last.samples == (16, 16)
    assert last.predicted_step_seconds == pytest.approx(last.step_seconds, rel=0.01)


def better_plan(balancer, steps_left, move_seconds):
    search = balancer.search(steps_left, move_seconds, 10 * move_seconds, now=0)
    return search and (move := search()) and move.plan


@pytest.mark.parametrize(("steps_left", "slowdown", "cut"), [(1000, 3, [9, 3]), (3, 3, None), (10**6, 1.1, None)])
def test_layers_move_only_when_the_steps_left_repay_it(steps_left, slowdown, cut):
    job = Simulation({"pp": 2})
    job.run(5, [1, 1])
    job.run(3, [1, slowdown])
    assert better_plan(job.balancer, 10**6, 10) is None
    job.run(7, [1, slowdown])
    move = better_plan(job.balancer, steps_left, 10)
    assert (move and [stage.layers for stage in move.replicas[0].stages]) == cut


def test_noise_does_not_move_layers():
    job = Simulation({"pp": 2}, noise=0.1)
    for _ in range(200):
        job.run(1, [1, 1])
        assert better_plan(job.balancer, 10**6, 10) is None


class Updating:
    """Replicas of one device, whose update takes a third of a step while they are equal. It makes the moves."""

    def __init__(self, devices, nodes=1, **job):
        fleet = [node("n", "cpu", devices // nodes, nodes, 10)]
        self.cost = cost_model(llama(4, 256, 512), fleet, global_batch_size=48, sequence_length=128, **job)
        given = CostModel(
            self.cost.job.model_copy(update={"layout": EvenLayout(dp=devices)}), self.cost.shape, self.cost.nodes
        )
        self.balancer = Balancer(replace(plan_job(given, compare=False), adaptive=True), self.cost)
        self.whole_update = self.balancer.plan.step_seconds * devices / 2
        self.moves = 0

    @property
    def fractions(self):
        shares = [each.stages[0].optimizer_share for each in self.balancer.plan.replicas]
        return [share / sum(shares) for share in shares]

    def run(self, steps, slowdowns, steps_left=1000, pause=0.0, **flags):
        for _ in range(steps):
            plan, timings = self.balancer.current_plan, []
            for rank, (replica, by) in enumerate(zip(plan.replicas, slowdowns, strict=True)):
                passes, unit = self.cost.pass_seconds(replica, replica.samples) * by, self.whole_update * by
                kept = sum(self.fractions[owner] for owner, holder in enumerate(plan.mirrors) if holder == rank)
                own = {"update_seconds": unit * self.fractions[rank], "mirror_seconds": unit * kept}
                timings.append(RankTiming(passes, passes, 0, work=replica.samples, **own))
            seconds = max(t.update_seconds for t in timings) + max(t.mirror_seconds + t.pass_seconds for t in timings)
            seconds += plan.breakdown.gradient_seconds + pause
            self.balancer.observe(StepReport(0, 0, 0, 0, 0, seconds, 0, plan.samples, tuple(timings), **flags))
            self.balancer.directive()
            if move := better_plan(self.balancer, steps_left, 4 * self.whole_update):
                self.balancer, self.moves = Balancer(move, self.balancer.cost(0)), self.moves + 1


@pytest.mark.parametrize("recovery", ["checkpoint", "peers"])
def test_a_device_that_turns_slow_sheds_its_share_of_the_update_and_takes_it_back(recovery):
    job = Updating(3, recovery=recovery)
    job.run(10, [1, 1, 1])
    job.run(30, [1, 1, 4])
    assert (job.moves, job.fractions) == (1, pytest.approx([4 / 9, 4 / 9, 1 / 9], rel=0.02))
    assert job.balancer.plan.recovery == recovery and 2 not in job.balancer.plan.mirrors
    job.run(80, [1, 1, 1])
    assert (job.moves, job.fractions) == (2, pytest.approx([1 / 3] * 3, rel=0.02))


def test_shares_stay_for_a_device_that_comes_and_goes_near_the_end_and_between_twins():
    job = Updating(3, recovery="checkpoint")
    for _ in range(10):
        job.run(8, [1, 1, 1])
        job.run(8, [1, 1, 2])
    job.run(40, [1, 1, 4], steps_left=3)
    twins = Updating(2, recovery="peers")
    twins.run(60, [1, 4])
    assert job.moves == twins.moves == 0
    assert twins.balancer.current_plan.samples[1] < 48 / 5  # The slow twin's update leaves it less time.


def test_saving_and_evaluating_are_not_learnt_as_network_time():
    job = Updating(2, nodes=2, recovery="checkpoint")
    job.run(5, [1, 3], steps_left=0, pause=10, disturbed=True)
    assert job.balancer.learnt(now=0).links == {} and job.balancer.current_plan.samples == (36, 12)
    for _ in range(5):
        job.run(1, [1, 3], steps_left=0)
        job.run(2, [1, 3], steps_left=0, pause=10, disturbed=True)
        job.balancer.disturbed()
        job.run(1, [1, 3], steps_left=0, pause=10)
    assert list(job.balancer.learnt(now=0).links.values()) == [pytest.approx(1)]


def test_a_grown_plan_starts_from_the_speeds_that_were_seen():
    job = Updating(3, recovery="checkpoint")
    job.run(10, [2, 2, 6], steps_left=0)
    more = cost_model(llama(4, 256, 512), [node("n", "cpu", 4)], global_batch_size=50, sequence_length=128)
    grown = plan_for_more(job.balancer.cost(0, more), job.balancer.current_plan)
    assert grown.samples == (15, 15, 5, 15)


def test_factors_are_learnt_by_chip_class_and_device():
    job = Simulation({"dp": 2})
    job.run(1, [2, 6], shares=(0.5, 0.1, 0.4))
    job.run(10, [2, 6])
    learnt = job.balancer.learnt(now=7)
    [(matmul, _, elementwise)] = learnt.chips.values()
    assert matmul < 2 < elementwise
    assert learnt.devices == {"n/0": (pytest.approx(1), 7), "n/1": (pytest.approx(3), 7)}
    corrected = job.cost.with_factors(learnt)
    ratios = [corrected.pass_seconds(each, 16) / job.cost.pass_seconds(each, 16) for each in job.plan.replicas]
    assert ratios == pytest.approx([2, 6], rel=0.02)


@pytest.mark.parametrize(("row_tokens", "factors"), [(96, [pytest.approx((1, 1, 1))]), (8, [])])
def test_short_rows_do_not_pass_for_a_fast_chip(row_tokens, factors):
    job = Simulation({"dp": 2})
    job.row_tokens = row_tokens
    job.run(10, [row_tokens / 128] * 2)
    assert list(job.balancer.learnt(now=0).chips.values()) == factors


def test_an_estimate_follows_slow_drift():
    estimate = MedianFilter(1.0)
    for step in range(100):
        estimate.add(1.01**step)
    assert estimate.value == pytest.approx(1.01**99, rel=0.05)


def test_under_full_sharding_a_split_fills_its_rounds_evenly():
    """At 3:1, 24 + 8 in six rounds makes the faster wait for two rounds of two samples. 25 + 7 never does."""
    replicas = [Replica(count, (Stage(12, (f"n/{index}",)),), microbatch_size=4) for index, count in enumerate((24, 8))]

    def seconds(split):
        return seconds_in_lockstep(replicas, split, [split[0], 3 * split[1]])

    assert seconds((24, 8)) == 28
    assert polished((24, 8), seconds) == (25, 7)
    assert seconds((25, 7)) == 25


def test_under_full_sharding_samples_follow_a_slowdown():
    job = Simulation({"dp": 2})
    job.balancer = Balancer(replace(job.plan, sharding="full"), job.cost.with_sharding("full"))
    assert job.run(12, [1, 1]).samples == (16, 16)
    assert 23 <= job.run(6, [1, 3]).samples[0] <= 26
