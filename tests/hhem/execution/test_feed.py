"""What a job's log takes from its attempts' streams."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from uniorch.core.resources import Script
from uniorch.core.status import JobStatus
from uniorch.core.worker_protocol import StepReport, Training
from uniorch.hhem.execution.feed import Feed
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.store import JobStore
from uniorch.rpc.convert import event_to_message
from uniorch.v1 import hal_pb2, hhem_pb2


def stream(start, steps):
    events = [Training(start), *(StepReport(step, 1, 1, 1, 1, 1, 1, (1,), ()) for step in steps)]

    async def watch(request):
        for number, event in enumerate(events, 1):
            message = event_to_message(event, hal_pb2.WorkerEvent)
            yield hal_pb2.WatchWorkersResponse(events=[message], last_sequence=number)

    return SimpleNamespace(last_agent=lambda node: SimpleNamespace(WatchWorkers=watch))


@pytest.mark.parametrize(
    ("attempts", "logged"),
    [
        pytest.param([(0, [1, 2, 3]), (3, [2, 3, 4])], [1, 2, 3, 4], id="rows were lost, but not their reports"),
        pytest.param([(0, [1, 2]), (3, [2, 3, 4])], [1, 2, 3, 4], id="a report was lost too"),
        pytest.param([(0, [1, 2, 3]), (1, [2]), (3, [2, 3, 4])], [1, 2, 3, 2, 3, 4], id="steps were done again"),
    ],
)
def test_a_step_is_logged_as_often_as_it_was_taken(tmp_path, attempts, logged):
    with closing(JobStore(tmp_path / "jobs.sqlite")) as store:
        jobs = Jobs(store)
        jobs.add(hhem_pb2.SubmitJobRequest(), Script(command=["true"]), JobStatus("a", "", "queued"))
        for number, attempt in enumerate(attempts, 1):
            wiring = SimpleNamespace(jobs=jobs, fleet=stream(*attempt))
            asyncio.run(Feed(wiring, jobs.entries["a"], "a", number, "n", lambda node, event: None).follow())
        assert [event.step.step for _, event in store.log.events("a", 0, 99) if event.HasField("step")] == logged
