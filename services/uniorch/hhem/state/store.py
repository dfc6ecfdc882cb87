"""The job database: jobs, who has which device, and the known nodes. HHEM is its only writer."""

from __future__ import annotations

import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import LimitError
from uniorch.core.job import Lengths
from uniorch.core.status import JobEvent, JobStatus
from uniorch.hhem.state import usage
from uniorch.hhem.state.database import Database
from uniorch.hhem.state.event_log import DEFAULT_LIMIT_BYTES, EventLog
from uniorch.hhem.state.schema import MIGRATIONS
from uniorch.hhem.state.usage import Span
from uniorch.rpc.convert import from_message, to_message
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import plan_pb2


@dataclass(frozen=True)
class Record:
    """A job's row in the database.

    ``consecutive_failures`` are those since the last checkpoint, and ``run_seconds`` is the time of earlier runs.
    ``lengths`` are those of the training data, once the workers have read it. A ``restored`` job comes from a backup,
    and may have made attempts since that this head knows nothing of.
    """

    status: JobStatus
    cancelled: bool = False
    consecutive_failures: int = 0
    run_seconds: float = 0.0
    launched_at: float = 0.0
    forked: bool = False
    lengths: Lengths | None = None
    restored: bool = False


class Allocation(NamedTuple):
    device: str
    job_id: str
    team: str
    chip: str
    since: float


class JobStore:
    def __init__(
        self, path: Path, migrations: Sequence[str] = MIGRATIONS, log_limit_bytes: int = DEFAULT_LIMIT_BYTES
    ) -> None:
        self.database = Database(path, migrations)
        self.log = EventLog(self.database, log_limit_bytes)

    def close(self) -> None:
        self.database.close()

    def add(self, request: pb.SubmitJobRequest, status: JobStatus) -> None:
        with self.log.counted(status.id), self.database.transaction(optional=True) as db:
            db.execute(
                "INSERT INTO jobs (id, team, request_id, status, request) VALUES (?, ?, ?, ?, ?)",
                (status.id, status.team, request.request_id or None, _packed(status), request.SerializeToString()),
            )
            self.log.add(db, status.id, [status])

    def update(self, record: Record, spans: Sequence[Span] = (), *, announce: bool = True) -> None:
        """Devices that the status no longer names are freed in the same transaction."""
        with self.log.counted(record.status.id), self.database.transaction() as db:
            self._replace(db, record, spans, announce)

    def allocate(
        self,
        record: Record,
        devices: Sequence[Device],
        limits: Mapping[str, int],
        spans: Sequence[Span] = (),
        *,
        announce: bool = True,
    ) -> None:
        """All the devices or none: none if another job has one, or if the team would pass its limit for a chip."""
        status = record.status
        with self.log.counted(status.id), self.database.transaction(optional=True) as db:
            now = time.time()
            rows = [Allocation(device.id, status.id, status.team, device.chip, now) for device in devices]
            if db.executemany("INSERT OR IGNORE INTO allocations VALUES (?, ?, ?, ?, ?)", rows).rowcount < len(rows):
                raise LimitError("another job has one of its devices")
            used = db.execute("SELECT chip, count(*) FROM allocations WHERE team = ? GROUP BY 1", [status.team])
            for chip, count in used.fetchall():
                if count > limits.get(chip, count) and any(device.chip == chip for device in devices):
                    raise LimitError(f"team '{status.team}' may hold at most {limits[chip]} {chip}")
            self._replace(db, record, spans, announce)

    def append(self, job_id: str, events: Sequence[JobEvent], cursor: tuple[str, int] | None = None) -> None:
        """Does not wait for the disk: what a power cut loses, the agents still have or the job does again."""
        with self.log.counted(job_id), self.database.transaction(durable=False, optional=True) as db:
            self.log.add(db, job_id, events)
            if cursor:
                db.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", (job_id, *cursor))

    def cursor(self, job_id: str, source: str) -> int:
        query = "SELECT max(sequence) FROM cursors WHERE job_id = ? AND source = ?"
        return self.database.rows(query, (job_id, source))[0][0] or 0

    def status(self, job_id: str) -> JobStatus | None:
        return self._status("id = ?", job_id)

    def by_request(self, team: str, request_id: str) -> JobStatus | None:
        return self._status("team = ? AND request_id = ?", team, request_id)

    def page(
        self, team: str | None, request: pb.ListJobsRequest, after: int, size: int
    ) -> Iterator[tuple[int, pb.JobStatus]]:
        """Numbers and statuses of the jobs beyond number ``after``, or from the first if that is 0."""
        terms, table = [] if team is None else ["team = :team"], "jobs"
        if request.unfinished_only:
            terms, table = [*terms, "NOT ended"], "jobs INDEXED BY unfinished_jobs"
        terms.append("number < :after" if request.newest_first and after else "number > :after")
        order = "DESC" if request.newest_first else "ASC"
        query = f"SELECT number, status FROM {table} WHERE {' AND '.join(terms)} ORDER BY number {order} LIMIT :size"
        with self.database.explained():
            for number, status in self.database.rows(query, {"team": team, "after": after, "size": size}):
                yield number, pb.JobStatus.FromString(status)

    def unfinished(self) -> Iterator[tuple[pb.SubmitJobRequest, Record]]:
        columns = "request, status, cancelled, strikes, run_seconds, launched_at, forked, lengths, restored"
        rows = self.database.rows(f"SELECT {columns} FROM jobs WHERE NOT ended ORDER BY number")
        with self.database.explained():
            for request, status, cancelled, failures, run_seconds, launched_at, forked, stored, restored in rows:
                lengths = Lengths.model_validate_json(stored) if stored else None
                own = _unpacked(status), bool(cancelled), failures, run_seconds, launched_at, bool(forked)
                record = Record(*own, lengths, bool(restored))
                yield pb.SubmitJobRequest.FromString(request), record

    def ended_before(self, moment: float, after: tuple[float, int], *, with_log: bool) -> list[tuple[float, int, str]]:
        """The next of such jobs by their end: when that was, their number and their id."""
        index, condition = ("logs_by_end", "AND NOT log_pruned") if with_log else ("jobs_by_end", "")
        return self.database.rows(
            f"SELECT ended_at, number, id FROM jobs INDEXED BY {index} WHERE ended {condition} AND ended_at < ? "
            "AND (ended_at, number) > (?, ?) ORDER BY ended_at, number LIMIT 500",
            (moment, *after),
        )

    def mark_pruned(self, job_id: str, *, whole: bool) -> None:
        with self.database.transaction(durable=False) as db:
            if whole:
                db.execute("DELETE FROM cuts WHERE job_id = ?", [job_id])
                db.execute("DELETE FROM jobs WHERE id = ?", [job_id])
            else:
                db.execute("UPDATE jobs SET log_pruned = 1 WHERE id = ?", [job_id])

    def has_jobs(self) -> bool:
        return bool(self.database.rows("SELECT 1 FROM jobs LIMIT 1"))

    def record_bytes(self, job_id: str) -> int:
        query = "SELECT total(length(status) + length(request)) FROM jobs WHERE id = ?"
        return int(self.database.rows(query, [job_id])[0][0])

    def allocations(self) -> list[Allocation]:
        return list(map(Allocation._make, self.database.rows("SELECT * FROM allocations")))

    def nodes(self) -> list[tuple[Node, str | None]]:
        rows = self.database.rows("SELECT node, drained FROM nodes ORDER BY rowid")
        with self.database.explained():
            return [(from_message(plan_pb2.Node.FromString(node), Node), drained) for node, drained in rows]

    def save_node(self, node: Node, drained: str | None) -> None:
        with self.database.transaction() as db:
            db.execute(
                "INSERT INTO nodes VALUES (?1, ?2, ?3) ON CONFLICT (name) DO UPDATE SET drained = ?2, node = ?3",
                (node.name, drained, to_message(node, plan_pb2.Node).SerializeToString()),
            )

    def remove_node(self, name: str) -> None:
        with self.database.transaction() as db:
            db.execute("DELETE FROM nodes WHERE name = ?", [name])

    def _replace(self, db: sqlite3.Connection, record: Record, spans: Sequence[Span], announce: bool) -> None:
        status, lengths = record.status, record.lengths.model_dump_json() if record.lengths else None
        db.execute(
            "UPDATE jobs SET status = :packed, ended = :ended, ended_at = :ended_at, cancelled = :cancelled, "
            "strikes = :consecutive_failures, run_seconds = :run_seconds, launched_at = :launched_at, "
            "forked = :forked, lengths = :lengths, restored = :restored WHERE id = :id",
            {**vars(status), **vars(record), "packed": _packed(status), "ended": status.ended, "lengths": lengths},
        )
        held = db.execute("SELECT device, chip, since FROM allocations WHERE job_id = ?", [status.id]).fetchall()
        for span in spans:
            usage.record(db, usage.rows_of(status, span, Counter(chip for _, chip, _ in held)))
        kept = set(status.devices)
        freed_at = time.time() if kept else status.ended_at or status.queued_at or time.time()
        freed = [row for row in held if row[0] not in kept]
        for (chip, since), count in Counter(row[1:] for row in freed).items():
            usage.record(db, usage.rows_of(status, Span("device", since, freed_at), {chip: count}))
        db.executemany("DELETE FROM allocations WHERE device = ?", [row[:1] for row in freed])
        if not kept:
            db.execute("DELETE FROM cursors WHERE job_id = ?", [status.id])
        self.log.add(db, status.id, [status] if announce else [])
        if status.ended:
            self.log.forget(status.id)

    def _status(self, condition: str, *values: object) -> JobStatus | None:
        rows = self.database.rows(f"SELECT status FROM jobs WHERE {condition}", values)
        with self.database.explained():
            return _unpacked(rows[0][0]) if rows else None


def _packed(status: JobStatus) -> bytes:
    return to_message(status, pb.JobStatus).SerializeToString()


def _unpacked(status: bytes) -> JobStatus:
    return from_message(pb.JobStatus.FromString(status), JobStatus)
