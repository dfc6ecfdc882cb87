"""A job's state machine."""

import itertools
from typing import get_args

import pytest

from uniorch.core.resources import Script
from uniorch.core.status import JobStatus, State
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.store import JobStore
from uniorch.hhem.state.transitions import IllegalTransitionError, JobState
from uniorch.rpc.convert import work_fields
from uniorch.v1 import hhem_pb2

WORDS = get_args(State)
LEGAL = {("queued", "starting"), ("queued", "cancelled"), *itertools.product(("starting", "running"), WORDS)}


def test_the_states_are_those_of_the_sdk_and_the_protos():
    named = [name.removeprefix("STATE_").lower() for name in hhem_pb2.JobStatus.State.keys()[1:]]
    assert {state.value for state in JobState} == set(WORDS) == set(named)


@pytest.mark.parametrize("before", WORDS)
@pytest.mark.parametrize("after", WORDS)
def test_a_legal_transition_is_stored_and_any_other_is_refused_without_a_trace(tmp_path, before, after):
    jobs, script = Jobs(JobStore(tmp_path / "jobs.sqlite")), Script(command=["true"])
    jobs.add(hhem_pb2.SubmitJobRequest(**work_fields(script)), script, status := JobStatus("a", "", before))
    entry = jobs.entries["a"]
    if (before, after) in LEGAL:
        jobs.update(entry, state=JobState(after), reason="changed")
        assert entry.status == jobs.store.status("a") == JobStatus("a", "", after, reason="changed")
        assert type(entry.status.state) is str
        return
    for change in (jobs.update, jobs.advance, type(entry).note):
        with pytest.raises(IllegalTransitionError, match=f"from {before} to {after}"):
            change(entry, state=JobState(after), reason="changed")
    assert entry.status == jobs.store.status("a") == status
