"""The rule for hangs, on made-up samples."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniorch.hal.training.hangs import HangRule, Sample


class Life:
    """A worker that is sampled once a second."""

    def __init__(self, **settings):
        self.rule, self.sample, self.reason = HangRule(60, **settings), Sample(1.0), None

    def enter(self, phase):
        self.sample = replace(self.sample, phase=phase, steps=self.sample.steps + (phase == "step"))
        return self.tick()

    def tick(self):
        self.sample = replace(self.sample, ticks=self.sample.ticks + 1)
        return self

    def spend(self, seconds, cpu=0.002, io=100, **state):
        """The seconds after which it counts as hung, or None."""
        for second in range(1, seconds + 1):
            last = self.sample
            self.sample = replace(last, cpu_seconds=last.cpu_seconds + cpu, io_bytes=last.io_bytes + io)
            if reason := self.rule.observe(replace(self.sample, **state)):
                self.reason = reason
                return second
        return None

    def train(self, *step_seconds, **state):
        assert [self.enter("step").spend(seconds, **state) for seconds in step_seconds] == [None] * len(step_seconds)
        return self


@pytest.mark.parametrize("cpu", [0.0, 1.0])
def test_a_step_that_sleeps_or_spins_ends_within_two_minutes_whatever_came_before(cpu):
    life = Life()
    assert life.enter("load").spend(5000, cpu=1) is None
    life.train(400, 1, 80, *[1] * 20)
    assert life.enter("save").spend(300) is None
    assert life.enter("step").spend(500, waiting=True) is None
    assert life.spend(200, cpu=cpu) == 90
    assert "hang_seconds" in life.reason


@given(st.integers(1, 350), st.lists(st.floats(0.5, 1.5), min_size=3, max_size=5), st.integers(0, 150))
def test_a_slow_but_steady_job_is_never_ended(seconds, variations, quick_microbatches):
    life = Life()
    for variation in variations:
        life.enter("step")
        assert not any(life.tick().spend(1) for _ in range(quick_microbatches))
        assert life.tick().spend(max(1, round(seconds * variation))) is None


def test_a_slow_job_hangs_by_its_own_history():
    assert Life().train(100, 100, 100).enter("step").spend(1000, cpu=1) == 500


@pytest.mark.parametrize("phase", ["start", "load", "evaluate", "save"])
def test_a_long_phase_ends_only_when_nothing_moves(phase):
    life = Life().train(1, 1, 1).enter(phase)
    assert life.spend(3000, cpu=0.5) is None
    assert life.spend(3000, io=10_000) is None
    assert not any(life.tick().spend(500) for _ in range(3))
    assert life.spend(3000, waiting=True) is None
    assert life.spend(300) is life.spend(1, waiting=True) is None
    assert 299 <= life.spend(3000) <= 330
    assert "has not computed, read or written" in life.reason


def test_a_throttled_load_and_an_idle_worker_are_left_alone():
    assert Life(throttle=0.02).enter("load").spend(3000, cpu=0.02) is None
    assert Life().enter("idle").spend(3000) is None


def test_compilation_is_no_hang_and_leaves_no_history():
    life = Life().train(1500, 1, 1, cpu=1)
    assert life.enter("step").spend(3000, cpu=1, compiling=True) is None
    assert life.enter("step").spend(200, cpu=1) == 90
    assert Life().enter("step").spend(3000, cpu=1) == 1800
    assert 600 <= Life().train(1, 1).enter("step").spend(3000, compiling=True) <= 631


def test_a_freeze_has_its_own_limit_in_every_phase_and_a_short_one_costs_nothing():
    assert Life().enter("idle").spend(100, frozen=True) == 60
    life = Life().train(1, 1).enter("step")
    assert [life.spend(59, frozen=True), life.spend(40), life.spend(59, frozen=True)] == [None] * 3
    assert life.spend(1, frozen=True) == 1
    assert "frozen" in life.reason


def test_a_rank_that_waits_is_overdue_but_never_hung():
    life = Life().train(1, 1).enter("step")
    assert (life.spend(89, waiting=True), life.rule.overdue) == (None, False)
    assert (life.spend(3000, waiting=True), life.rule.overdue) == (None, True)
    slow_link = Life().train(200, 200, 200, waiting=True)
    assert not slow_link.rule.overdue


def test_the_job_may_set_its_own_limit():
    assert Life(hang_seconds=5).train(60, 60).enter("step").spend(100) == 5
    assert Life(hang_seconds=3000).train(1, 1).enter("step").spend(4000) == 3000
    assert Life(hang_seconds=0).train(1, 1).enter("step").spend(4000) is None
