import sqlite3
from dataclasses import replace

import pytest

from uniorch.core.cluster import Device
from uniorch.core.errors import InputError, LimitError
from uniorch.core.status import JobStatus
from uniorch.hhem.state.schema import MIGRATIONS
from uniorch.hhem.state.store import JobStore, Record
from uniorch.v1 import hhem_pb2

DEVICES = [Device("h100", 1, f"n/{index}") for index in range(4)]


def added(store, job_id, team="nlp"):
    store.add(hhem_pb2.SubmitJobRequest(request_id=job_id), status := JobStatus(job_id, "", "queued", team=team))
    return status


def allocate(store, status, devices, limits=None):
    starting = replace(status, state="starting", devices=tuple(device.id for device in devices))
    store.allocate(Record(starting), devices, limits or {})


def test_an_allocation_is_whole_or_leaves_no_trace(tmp_path):
    store = JobStore(tmp_path / "jobs.sqlite")
    first, second, other = added(store, "a"), added(store, "b"), added(store, "c", "vision")
    allocate(store, first, DEVICES[1:2])
    with pytest.raises(LimitError, match="another job"):
        allocate(store, second, DEVICES)
    with pytest.raises(LimitError, match="at most 2 h100"):
        allocate(store, second, DEVICES[2:], {"h100": 2})
    assert ([each[:4] for each in store.allocations()], store.status("b")) == ([("n/1", "a", "nlp", "h100")], second)
    allocate(store, other, DEVICES[2:], {"h100": 2})
    store.update(Record(replace(first, state="succeeded")))
    assert {each.job_id for each in store.allocations()} == {"c"}
    assert [record.status.id for _, record in store.unfinished()] == ["b", "c"]


def test_a_migration_keeps_the_jobs_and_one_that_fails_changes_nothing(tmp_path):
    store = JobStore(path := tmp_path / "jobs.sqlite")
    status = added(store, "a")
    store.close()
    with pytest.raises(InputError, match="cannot open"):
        JobStore(path, [*MIGRATIONS, "DELETE FROM jobs; NONSENSE;"])
    newer = JobStore(path, [*MIGRATIONS, "ALTER TABLE jobs ADD COLUMN note TEXT;"])
    assert newer.by_request("nlp", "a") == status
    newer.close()
    with pytest.raises(InputError, match=rf"has schema {len(MIGRATIONS) + 1}.*upgrade"):
        JobStore(path)
    assert sqlite3.connect(path).execute("SELECT id, note FROM jobs").fetchall() == [("a", None)]
