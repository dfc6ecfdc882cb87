"""A job's log under its limit."""

import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from uniorch.core.status import JobStatus, LogLine
from uniorch.core.worker_protocol import RankTiming, StepReport
from uniorch.hhem.state.schema import MIGRATIONS
from uniorch.hhem.state.store import JobStore
from uniorch.v1 import hhem_pb2

LIMIT = 1 << 20


def opened(path):
    store = JobStore(path, log_limit_bytes=LIMIT)
    if not store.has_jobs():
        store.add(hhem_pb2.SubmitJobRequest(), JobStatus("a", "", "queued"))
    return closing(store)


def lines_of(store):
    return [event.log.text for _, event in store.log.events("a", 0, 10**6) if event.HasField("log")]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([0, 90, 1300, 2010, 4100, 16_000]), st.integers(1, 400)), max_size=8))
def test_the_start_and_the_end_stay_within_the_limit_and_the_gap_counts_its_lines(bursts):
    with tempfile.TemporaryDirectory() as folder:
        path, count = Path(folder, "jobs.sqlite"), 0
        with opened(path):
            pass
        empty_bytes = path.stat().st_size
        for length, lines in [(0, 1), *bursts, (3000, 400)]:
            with opened(path) as store:  # Each burst meets a head that has just started.
                for _ in range(lines // 10 + 1):
                    store.append("a", [LogLine("n", f"{count + n} {'x' * length}") for n in range(10)])
                    count += 10
                kept = [line.split()[0].replace(",", "") for line in lines_of(store)]
                gap = next((i for i, line in enumerate(lines_of(store)) if "left out" in line), None)
        assert path.stat().st_size - empty_bytes < LIMIT
    assert gap > 0
    assert list(map(int, kept[:gap] + kept[gap + 1 :])) == [*range(gap), *range(gap + int(kept[gap]), count)]


def test_old_steps_are_thinned_but_the_curve_keeps_its_span_and_every_evaluation(tmp_path):
    ranks = (RankTiming(0.1, 0.1, 9),) * 2
    with opened(tmp_path / "jobs.sqlite") as store:
        for first in range(1001, 21_001, 100):
            steps = range(first, first + 100)
            store.append("a", [StepReport(n, 1, 1, 1, 1, 1, 1, (1, 1), ranks, None if n % 333 else 0.5) for n in steps])
        curve = [event.step.step for event in store.log.steps("a", 21_000, 100)]
        evaluated = [event.step.step for event in store.log.evaluations("a", 21_000, 1000)]
        assert "metrics.jsonl has all" in lines_of(store)[-1]
    assert (curve[0], curve[-1], len(curve)) == (1001, 21_000, 100)
    assert evaluated == list(range(1332, 21_001, 333))
    assert (tmp_path / "jobs.sqlite").stat().st_size < LIMIT / 2


def test_what_an_earlier_version_stored_is_never_cut(tmp_path):
    path, old = tmp_path / "jobs.sqlite", hhem_pb2.JobEvent(log={"text": "o" * LIMIT}).SerializeToString()
    with closing(JobStore(path, MIGRATIONS[:1])) as store, store.database.transaction() as db:
        db.executemany("INSERT INTO events (job_id, step, event) VALUES ('a', -1, ?)", [[old]] * 3)
    with opened(path) as store:
        store.append("a", [LogLine("n", "n" * 1000)] * 2000)
        assert [line[0] for line in lines_of(store)[:4]] == list("ooon")
        assert len(lines_of(store)) < 1000
