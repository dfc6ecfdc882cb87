"""The job database: jobs, their events, who has which device, and the known nodes. HHEM is its only writer."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, LimitError, UniOrchError
from uniorch.core.job import Lengths
from uniorch.core.status import JobEvent, JobStatus, LogLine
from uniorch.core.worker_protocol import StepReport
from uniorch.rpc.convert import event_to_message, from_message, to_message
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
)


class StoreError(UniOrchError):
    """A failed write to the job database. Nothing of the change was written."""


@dataclass(frozen=True)
class Record:
    """A job's row in the database.

    ``consecutive_failures`` are those since the last checkpoint, and ``run_seconds`` is the time of earlier runs.
    ``lengths`` are those of the training data, once the workers have read it.
    """

    status: JobStatus
    cancelled: bool = False
    consecutive_failures: int = 0
    run_seconds: float = 0.0
    launched_at: float = 0.0
    forked: bool = False
    lengths: Lengths | None = None


class JobStore:
    """The SQLite file, migrated to the newest schema when it is opened."""

    def __init__(self, path: Path, migrations: Sequence[str] = MIGRATIONS) -> None:
        self._path = path
        try:
            with ExitStack() as unless_it_works:
                self._db = unless_it_works.enter_context(closing(sqlite3.connect(path)))
                self._migrate(migrations)
                unless_it_works.pop_all()
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path}: cannot open the job database ({error}); restore it, or move it away") from None
        self._durable = True

    def close(self) -> None:
        self._db.close()

    def add(self, request: pb.SubmitJobRequest, status: JobStatus) -> None:
        with self._transaction():
            self._db.execute(
                "INSERT INTO jobs (id, team, request_id, status, request) VALUES (?, ?, ?, ?, ?)",
                (status.id, status.team, request.request_id or None, _packed(status), request.SerializeToString()),
            )
            self._append(status.id, [status])

    def update(self, record: Record, *, announce: bool = True) -> None:
        """Devices that the status no longer names are freed in the same transaction."""
        with self._transaction():
            self._replace(record, announce)

    def allocate(
        self, record: Record, devices: Sequence[Device], limits: Mapping[str, int], *, announce: bool = True
    ) -> None:
        """All the devices or none: none if another job has one, or if the team would pass its limit for a chip."""
        status = record.status
        with self._transaction():
            rows = [(device.id, status.id, status.team, device.chip) for device in devices]
            if self._db.executemany("INSERT OR IGNORE INTO allocations VALUES (?, ?, ?, ?)", rows).rowcount < len(rows):
                raise LimitError("another job has one of its devices")
            used = self._db.execute("SELECT chip, count(*) FROM allocations WHERE team = ? GROUP BY 1", [status.team])
            for chip, count in used.fetchall():
                if count > limits.get(chip, count) and any(device.chip == chip for device in devices):
                    raise LimitError(f"team '{status.team}' may hold at most {limits[chip]} {chip}")
            self._replace(record, announce)

    def append(self, job_id: str, events: Sequence[JobEvent], cursor: tuple[str, int] | None = None) -> None:
        """Does not wait for the disk: what a power cut loses, the agents still have or the job does again."""
        with self._transaction(durable=False):
            self._append(job_id, events)
            if cursor:
                self._db.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", (job_id, *cursor))

    def cursor(self, job_id: str, source: str) -> int:
        query = "SELECT max(sequence) FROM cursors WHERE job_id = ? AND source = ?"
        return self._db.execute(query, (job_id, source)).fetchone()[0] or 0

    def log_lines(self, job_id: str) -> int:
        return self._db.execute("SELECT count(*) FROM events WHERE job_id = ? AND step = -1", [job_id]).fetchone()[0]

    def status(self, job_id: str) -> JobStatus | None:
        return next(iter(self._statuses("WHERE id = ?", job_id)), None)

    def by_request(self, team: str, request_id: str) -> JobStatus | None:
        return next(iter(self._statuses("WHERE team = ? AND request_id = ?", team, request_id)), None)

    def page(self, team: str | None, request: pb.ListJobsRequest, after: int, size: int) -> list[tuple[int, bytes]]:
        """Numbers and serialized statuses of the jobs beyond number ``after``, or from the first if that is 0."""
        terms = [] if team is None else ["team = :team"]
        if request.unfinished_only:
            terms.append("NOT ended")
        terms.append("number < :after" if request.newest_first and after else "number > :after")
        order = "DESC" if request.newest_first else "ASC"
        query = f"SELECT number, status FROM jobs WHERE {' AND '.join(terms)} ORDER BY number {order} LIMIT :size"
        return self._db.execute(query, {"team": team, "after": after, "size": size}).fetchall()

    def unfinished(self) -> Iterator[tuple[pb.SubmitJobRequest, Record]]:
        columns = "request, status, cancelled, strikes, run_seconds, launched_at, forked, lengths"
        rows = self._db.execute(f"SELECT {columns} FROM jobs WHERE NOT ended ORDER BY number")
        for request, status, cancelled, failures, run_seconds, launched_at, forked, stored in rows.fetchall():
            lengths = Lengths.model_validate_json(stored) if stored else None
            record = Record(
                _unpacked(status), bool(cancelled), failures, run_seconds, launched_at, bool(forked), lengths
            )
            yield pb.SubmitJobRequest.FromString(request), record

    def allocations(self) -> list[tuple[str, str, str, str]]:
        """Device, job, team and chip."""
        return self._db.execute("SELECT device, job_id, team, chip FROM allocations").fetchall()

    def events(self, job_id: str, after_sequence: int, limit: int) -> list[tuple[int, pb.JobEvent]]:
        rows = self._db.execute(
            "SELECT sequence, event FROM events WHERE job_id = ? AND sequence > ? ORDER BY sequence LIMIT ?",
            (job_id, after_sequence, limit),
        )
        return [(sequence, pb.JobEvent.FromString(event)) for sequence, event in rows]

    def steps(self, job_id: str, wanted: Sequence[int]) -> list[pb.JobEvent]:
        """The newest report of each wanted step that has one."""
        query = "SELECT event FROM events WHERE job_id = ? AND step = ? ORDER BY sequence DESC LIMIT 1"
        rows = (self._db.execute(query, (job_id, step)).fetchone() for step in wanted)
        return [pb.JobEvent.FromString(row[0]) for row in rows if row]

    def nodes(self) -> list[tuple[Node, str | None]]:
        rows = self._db.execute("SELECT node, drained FROM nodes ORDER BY rowid")
        return [(from_message(plan_pb2.Node.FromString(node), Node), drained) for node, drained in rows]

    def save_node(self, node: Node, drained: str | None) -> None:
        with self._transaction():
            self._db.execute(
                "INSERT INTO nodes VALUES (?1, ?2, ?3) ON CONFLICT (name) DO UPDATE SET drained = ?2, node = ?3",
                (node.name, drained, to_message(node, plan_pb2.Node).SerializeToString()),
            )

    def remove_node(self, name: str) -> None:
        with self._transaction():
            self._db.execute("DELETE FROM nodes WHERE name = ?", [name])

    def _migrate(self, migrations: Sequence[str]) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(migrations):
            raise InputError(
                f"{self._path}: has schema {version}, but this UniOrch reads up to {len(migrations)}; upgrade it"
            )
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        for number, script in enumerate(migrations[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")

    @contextmanager
    def _transaction(self, *, durable: bool = True) -> Iterator[None]:
        try:
            if durable != self._durable:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise StoreError(f"{self._path}: cannot be written ({error}); free some space on the head") from None

    def _replace(self, record: Record, announce: bool) -> None:
        status, lengths = record.status, record.lengths.model_dump_json() if record.lengths else None
        self._db.execute(
            "UPDATE jobs SET status = :packed, ended = :ended, cancelled = :cancelled, "
            "strikes = :consecutive_failures, run_seconds = :run_seconds, launched_at = :launched_at, "
            "forked = :forked, lengths = :lengths WHERE id = :id",
            {**vars(record), "packed": _packed(status), "ended": status.ended, "id": status.id, "lengths": lengths},
        )
        held = self._db.execute("SELECT device FROM allocations WHERE job_id = ?", [status.id]).fetchall()
        freed = {device for (device,) in held} - set(status.devices)
        self._db.executemany("DELETE FROM allocations WHERE device = ?", [[device] for device in freed])
        if not status.devices:
            self._db.execute("DELETE FROM cursors WHERE job_id = ?", [status.id])
        self._append(status.id, [status] if announce else [])

    def _append(self, job_id: str, events: Sequence[JobEvent]) -> None:
        rows = [(job_id, _step_of(each), event_to_message(each, pb.JobEvent).SerializeToString()) for each in events]
        self._db.executemany("INSERT INTO events (job_id, step, event) VALUES (?, ?, ?)", rows)

    def _statuses(self, clause: str, *values: object) -> list[JobStatus]:
        return [_unpacked(status) for (status,) in self._db.execute(f"SELECT status FROM jobs {clause}", values)]


def _step_of(event: JobEvent) -> int | None:
    return event.step if isinstance(event, StepReport) else -1 if isinstance(event, LogLine) else None


def _packed(status: JobStatus) -> bytes:
    return to_message(status, pb.JobStatus).SerializeToString()


def _unpacked(status: bytes) -> JobStatus:
    return from_message(pb.JobStatus.FromString(status), JobStatus)
