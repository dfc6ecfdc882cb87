"""Whether a job that was planned without its data's lengths should move to another plan."""

from dataclasses import replace

import pytest

from benchmarks.fleets import cost_model, llama, node
from uniorch.core.job import Lengths
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.replan import repays, repriced, seconds_saved_per_step
from uniorch.hhem.planning.planner import plan_job

SHORT = Lengths(samples=1000, mean_tokens=200, mean_squared_tokens=50_000, mean_targets=100, most_tokens=400)


def cost_of_short_rows(**settings):
    cost = cost_model(llama(4, 2048), [node("a", "a100-80gb", 2)], global_batch_size=64, **settings)
    return CostModel(cost.job.with_lengths(SHORT), cost.shape, cost.nodes)


def test_only_a_gain_that_needs_a_restart_counts():
    cost = cost_of_short_rows()
    both = plan_job(cost_of_short_rows(layout={"dp": 2}), compare=False)
    alone = plan_job(cost_of_short_rows(layout={"dp": 1}), compare=False)
    assert seconds_saved_per_step(alone, both, cost) == pytest.approx(alone.step_seconds - both.step_seconds)
    assert seconds_saved_per_step(both, alone, cost) == seconds_saved_per_step(both, both, cost) == 0
    assert seconds_saved_per_step(both.with_samples((60, 4)), both, cost) == 0


def test_a_plan_is_priced_anew_by_the_real_tokens():
    plan = plan_job(cost := cost_of_short_rows(), compare=False)
    priced = repriced(replace(plan, step_seconds=99.0), cost)
    assert priced.step_seconds == pytest.approx(plan.step_seconds)
    assert priced.tokens_per_second * priced.step_seconds == pytest.approx(64 * 200)


def test_a_restart_must_be_repaid_twice_by_the_steps_that_are_left():
    assert [repays(0.5, steps, move_seconds=10) for steps in (0, 40, 41)] == [False, False, True]
