"""What the head makes of the lengths that a job's workers report."""

from uniorch.core.job import Job, Lengths
from uniorch.core.status import JobStatus
from uniorch.hhem.state.entry import known_steps, signature_of
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.store import JobStore
from uniorch.rpc.convert import work_fields
from uniorch.v1 import hhem_pb2

LENGTHS = Lengths(samples=100, mean_tokens=20, mean_squared_tokens=500, mean_targets=10, most_tokens=40)


def job(**changes):
    return Job.from_dict({"model": "org/model", "data": "/rows.jsonl", "global_batch_size": 8, **changes})


def submitted(path, work):
    jobs = Jobs(JobStore(path))
    status = JobStatus("a", "", "queued", output="/out", steps=known_steps(work))
    jobs.add(hhem_pb2.SubmitJobRequest(**work_fields(work)), work, status)
    return jobs, jobs.entries["a"]


def test_lengths_are_stored_and_change_the_jobs_signature_once(tmp_path):
    jobs, entry = submitted(path := tmp_path / "jobs.sqlite", job(steps=7))
    before = entry.signature
    assert [jobs.learn_lengths(entry, each) for each in (None, LENGTHS, LENGTHS)] == [False, True, False]
    again = Jobs(JobStore(path)).entries["a"]
    assert again.work == entry.work == job(steps=7).with_lengths(LENGTHS)
    assert again.signature == entry.signature != before
    assert again.status.steps == 7


def test_a_sweep_over_the_same_data_shares_one_signature_and_longer_rows_have_another():
    sweep = [job(optimizer={"lr": 0.1}, steps=3), job(seed=5), job(name="other", shuffle=False)]
    assert len({signature_of(each.with_lengths(LENGTHS)) for each in sweep}) == 1
    longer = LENGTHS.model_copy(update={"mean_tokens": 30.0})
    assert signature_of(job().with_lengths(longer)) != signature_of(job().with_lengths(LENGTHS))
