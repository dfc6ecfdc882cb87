"""The tables of the job database, and how those of each earlier version become them."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Callable

from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import plan_pb2

# The schema's version is the number of these that have been applied. Add to the list, and never change an entry.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        team TEXT NOT NULL,
        request_id TEXT,
        ended INTEGER NOT NULL DEFAULT 0,
        cancelled INTEGER NOT NULL DEFAULT 0,
        strikes INTEGER NOT NULL DEFAULT 0,
        run_seconds REAL NOT NULL DEFAULT 0,
        launched_at REAL NOT NULL DEFAULT 0,
        forked INTEGER NOT NULL DEFAULT 0,
        status BLOB NOT NULL,   -- uniorch.v1.JobStatus
        request BLOB NOT NULL,  -- uniorch.v1.SubmitJobRequest
        UNIQUE (team, request_id)
    );
    CREATE INDEX jobs_by_team ON jobs (team, number);
    CREATE INDEX unfinished_jobs ON jobs (number) WHERE NOT ended;
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs (id),
        step INTEGER,           -- Of a step's report; -1 for a log line.
        event BLOB NOT NULL     -- uniorch.v1.JobEvent
    );
    CREATE INDEX events_by_job ON events (job_id, sequence);
    CREATE INDEX events_by_step ON events (job_id, step) WHERE step IS NOT NULL;
    -- How far each agent's events are stored, so that a head that adopts the job stores none twice.
    CREATE TABLE cursors (
        job_id TEXT NOT NULL REFERENCES jobs (id),
        source TEXT NOT NULL,
        sequence INTEGER NOT NULL,
        PRIMARY KEY (job_id, source)
    );
    CREATE TABLE allocations (
        device TEXT PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs (id),
        team TEXT NOT NULL,
        chip TEXT NOT NULL
    );
    CREATE INDEX allocations_by_job ON allocations (job_id);
    CREATE TABLE nodes (
        name TEXT PRIMARY KEY,
        drained TEXT,           -- The reason; NULL if it is not.
        node BLOB NOT NULL      -- uniorch.v1.Node
    );
    """,
    """
    -- From here on a request may also hold the job's epochs, several sources of data, a chat template and lengths.
    ALTER TABLE jobs ADD COLUMN lengths TEXT;  -- As the workers reported them, in JSON.
    """,
    """
    ALTER TABLE jobs ADD COLUMN ended_at REAL;
    ALTER TABLE jobs ADD COLUMN log_pruned INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN restored INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX jobs_by_end ON jobs (ended_at) WHERE ended;
    CREATE INDEX logs_by_end ON jobs (ended_at) WHERE ended AND NOT log_pruned;
    -- The bytes that it takes of its job's limit. NULL for one from before there was that limit, which is never cut.
    ALTER TABLE events ADD COLUMN size INTEGER;
    ALTER TABLE events ADD COLUMN evaluated INTEGER;  -- 1 for a step with a held-out loss.
    CREATE INDEX evaluations ON events (job_id, step) WHERE evaluated;
    -- The stretch of a job's log from which lines were removed.
    CREATE TABLE cuts (
        job_id TEXT PRIMARY KEY,
        first INTEGER NOT NULL,
        last INTEGER NOT NULL,
        lines INTEGER NOT NULL
    );
    ALTER TABLE allocations ADD COLUMN since REAL;
    -- It outlasts the jobs' records.
    CREATE TABLE usage (
        team TEXT NOT NULL,
        user TEXT NOT NULL,
        chip TEXT NOT NULL,
        kind TEXT NOT NULL,     -- device, waiting or fault
        weight REAL NOT NULL,   -- Devices; or for the others, this chip's part of the job's.
        began_at REAL NOT NULL,
        ended_at REAL NOT NULL
    );
    CREATE INDEX usage_by_end ON usage (ended_at);
    CREATE TABLE set_aside (
        device TEXT PRIMARY KEY,
        reason TEXT NOT NULL,
        check_at REAL NOT NULL
    );
    """,
)


def _fill_third(db: sqlite3.Connection) -> None:
    """Earlier versions knew how long a job ran, and on what in the end. It is taken to have run so throughout."""
    db.create_function("is_evaluation", 1, lambda event: pb.JobEvent.FromString(event).step.HasField("eval_loss"))
    db.execute("UPDATE events SET evaluated = 1 WHERE step > 0 AND is_evaluation(event)")
    db.execute("UPDATE allocations SET since = (SELECT launched_at FROM jobs WHERE id = job_id)")
    nodes = (plan_pb2.Node.FromString(node) for (node,) in db.execute("SELECT node FROM nodes"))
    chips = {device.id: device.chip for node in nodes for device in node.devices}
    for number, run_seconds, launched_at in db.execute("SELECT number, run_seconds, launched_at FROM jobs").fetchall():
        status = pb.JobStatus.FromString(*db.execute("SELECT status FROM jobs WHERE number = ?", [number]).fetchone())
        db.execute("UPDATE jobs SET ended_at = ? WHERE number = ? AND ended", (status.ended_at, number))
        held = Counter(each.chip for each in status.plan.devices)
        held = held or Counter(chips.get(each.device, "") for each in status.workers) or Counter([""])
        until = status.ended_at or (launched_at if status.devices else status.submitted_at + run_seconds)
        for chip, count in held.items():
            spans = [
                ("device", float(count), until - run_seconds, until),
                ("waiting", count / held.total(), status.submitted_at, until - run_seconds),
                ("fault", count / held.total(), until - status.lost_seconds, until),
            ]
            rows = [(status.team, status.user, chip, *span) for span in spans if span[3] > span[2]]
            db.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


# What a version's new columns get from the old rows, in the transaction of its migration.
FILLS: dict[int, Callable[[sqlite3.Connection], None]] = {3: _fill_third}
