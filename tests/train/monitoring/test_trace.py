"""``trace_steps``."""

import json
from unittest.mock import Mock

import pytest

from tests.support.commands import uniorch
from tests.support.jobs import cpu_cluster, job_settings, read_metrics, write_json
from tests.support.ranks import train
from tests.support.reference import assert_same_curve, train_plainly
from uniorch.core.worker_protocol import RankTiming, StepReport
from uniorch.hhem.execution.training.steering import Steering
from uniorch.train.monitoring.trace import ranks_to_trace, steps_to_trace


def steps_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    assert any(event.get("name") == "aten::mm" for event in events)
    return sorted(event["name"] for event in events if event.get("name", "").startswith("step "))


@pytest.mark.parametrize(
    ("count", "start", "end", "expected"),
    [(2, 0, 100, [4, 5]), (2, 50, 100, [54, 55]), (2, 0, 4, [3, 4]), (20, 0, 2, [1, 2]), (0, 0, 9, []), (2, 9, 9, [])],
)
def test_the_traced_steps_follow_the_warm_up_where_there_is_room(count, start, end, expected):
    assert list(steps_to_trace(count, start, end)) == expected


def test_a_large_world_traces_some_ranks_from_end_to_end():
    assert ranks_to_trace(64) == set(range(64))
    assert len(some := ranks_to_trace(2048)) == 64 and {0, 2047} <= some


def test_the_balancer_is_shown_no_traced_step_and_none_without_timings():
    steering = Mock()
    for step in (1, 2, 3, 4):
        timings = () if step == 4 else (RankTiming(1, 1, 1),)
        Steering.observe(steering, StepReport(step, 0, 0, 0, 0, 1, 1, (1,), timings, traced=step == 2))
    assert [call.args[0].step for call in steering._balancer.observe.call_args_list] == [1, 3]


def test_a_resumed_run_may_ask_for_a_trace_and_is_told_where_it_is(tmp_path):
    settings, run = job_settings(tmp_path, layers=1, layout={"dp": 2}, steps=8, trace_steps=2), tmp_path / "run"
    train({**settings, "steps": 1, "trace_steps": 0}, run)
    assert not (run / "traces").exists()
    job, cluster = write_json(tmp_path / "job.json", settings), cpu_cluster(tmp_path, {"count": 2})
    printed = uniorch("train", job, "--cluster", cluster, "--output", run, "--resume").stdout
    folder, metrics = run / "traces/step-00000005", read_metrics(run)
    assert f"steps 5 to 6: a trace of each rank is in {folder}" in printed
    assert "% of measured" in printed
    assert [steps_in(folder / f"rank-{rank}.json") for rank in (0, 1)] == [["step 5", "step 6"]] * 2
    assert [row["step"] for row in metrics if row.get("traced")] == [5, 6, 7]
    assert_same_curve(metrics, train_plainly(settings)[1])


def test_a_trace_that_cannot_be_written_does_not_end_the_run(tmp_path):
    settings, run = job_settings(tmp_path, layers=1, layout={"dp": 1}, steps=1), tmp_path / "run"
    train(settings, run)
    (run / "traces").touch()
    assert len(train({**settings, "steps": 3, "trace_steps": 1}, run, resume=True)) == 3
