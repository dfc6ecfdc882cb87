"""The jobs' events in the database. Each job's stay within a limit, by losing their middle."""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from uniorch.core.formats.units import format_bytes
from uniorch.core.status import JobEvent, LogLine
from uniorch.core.worker_protocol import StepReport
from uniorch.hhem.state.database import Database
from uniorch.rpc.convert import event_to_message
from uniorch.v1 import hhem_pb2 as pb

# The log names this as the node of the head's own lines.
HEAD = "head"
DEFAULT_LIMIT_BYTES, LEAST_LIMIT_BYTES = 64 << 20, 1 << 20
# The limit's parts for steps, and for lines and all else. The rest is slack, for the pages that are partly filled.
STEPS_SHARE, LINES_SHARE = 0.2, 0.65
# Of the lines' part, the start keeps this much. One cut takes no more than is needed, and this many bytes.
START_SHARE, CUT_BYTES = 0.25, 256 << 10
# Of the steps' part, thinning spares this much at the start and at the end, and leaves this much in all.
FIRST_STEPS_SHARE, LAST_STEPS_SHARE, THINNED_SHARE = 0.05, 0.25, 0.75
PRUNED_ROWS_AT_ONCE = 2000

_PAGE_BYTES, _ROW_BYTES, _INDEX_BYTES = 4096, 40, 70
_LINES = "job_id = :job AND size AND coalesce(step, -1) < 0"
_STEPS = "job_id = :job AND step > 0"


@dataclass
class _Use:
    line_bytes: int
    step_bytes: int
    stride: int = 1


class EventLog:
    """Methods that take a connection work within its transaction."""

    def __init__(self, database: Database, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self._database, self._limit_bytes = database, limit_bytes
        self._use: dict[str, _Use] = {}

    @contextmanager
    def counted(self, job_id: str) -> Iterator[None]:
        """Around a transaction that adds events, which may be rolled back."""
        try:
            yield
        except BaseException:
            self.forget(job_id)
            raise

    def forget(self, job_id: str) -> None:
        self._use.pop(job_id, None)

    def add(self, db: sqlite3.Connection, job_id: str, events: Sequence[JobEvent]) -> None:
        use = self._use.get(job_id) or self._count(db, job_id)
        rows: list[tuple[object, ...]] = []
        for event in events:
            data = _serialized(event)
            size = _stored_bytes(len(data))
            if isinstance(event, StepReport):
                use.step_bytes += size
                rows.append((job_id, event.step, data, size, event.eval_loss is not None or None))
            else:
                use.line_bytes += size
                rows.append((job_id, -1 if isinstance(event, LogLine) else None, data, size, None))
        db.executemany("INSERT INTO events (job_id, step, event, size, evaluated) VALUES (?, ?, ?, ?, ?)", rows)
        if use.line_bytes > LINES_SHARE * self._limit_bytes:
            self._cut(db, job_id, use)
        if use.step_bytes > STEPS_SHARE * self._limit_bytes:
            self._thin(db, job_id, use)

    def events(self, job_id: str, after_sequence: int, count: int) -> list[tuple[int, pb.JobEvent]]:
        """A reader who passes removed lines is told so, in their place."""
        query = "SELECT sequence, event FROM events WHERE job_id = ? AND sequence > ? ORDER BY sequence LIMIT ?"
        rows = self._database.rows(query, (job_id, after_sequence, count))
        with self._database.explained():
            events = [(sequence, pb.JobEvent.FromString(event)) for sequence, event in rows]
        for first, last, lines in self._database.rows("SELECT first, last, lines FROM cuts WHERE job_id = ?", [job_id]):
            if events and after_sequence < last < events[-1][0]:
                text = f"{lines:,} lines are left out here: a job's log keeps its start and its end"
                text += f", within {format_bytes(self._limit_bytes)}"
                notice = LogLine(HEAD, text if first else "the log before this has been pruned", from_agent=True)
                events = sorted([*events, (last, event_to_message(notice, pb.JobEvent))], key=lambda each: each[0])
        return events

    def before_newest(self, job_id: str, count: int) -> int:
        """The sequence after which so many events follow. 0 if there are no more than that."""
        query = "SELECT sequence FROM events WHERE job_id = ? ORDER BY sequence DESC LIMIT 1 OFFSET ?"
        return next((sequence for (sequence,) in self._database.rows(query, (job_id, count))), 0)

    def newest_step(self, job_id: str) -> int:
        """The one that was reported last, or 0."""
        query = f"SELECT step FROM events INDEXED BY events_by_job WHERE {_STEPS} ORDER BY sequence DESC LIMIT 1"
        return next((step for (step,) in self._database.rows(query, {"job": job_id})), 0)

    def steps(self, job_id: str, newest: int, count: int) -> list[pb.JobEvent]:
        """So many, spread from the first that is stored to the ``newest``."""
        ((first,),) = self._database.rows(f"SELECT min(step) FROM events WHERE {_STEPS}", {"job": job_id})
        return self._reports(job_id, _spread(range(first or 1, newest + 1), count))

    def evaluations(self, job_id: str, newest: int, count: int) -> list[pb.JobEvent]:
        query = "SELECT DISTINCT step FROM events INDEXED BY evaluations WHERE job_id = ? AND evaluated AND step <= ?"
        steps = [step for (step,) in self._database.rows(f"{query} ORDER BY step", (job_id, newest))]
        return self._reports(job_id, _spread(steps, count), "AND evaluated")

    def prune(self, job_id: str, *, whole: bool, dry_run: bool) -> Iterator[int]:
        """Removes all of an ended job's events, or all but its last status. Yields the bytes of each part."""
        query = "SELECT max(sequence) FROM events WHERE job_id = ? AND step IS NULL"
        ((final,),) = [(None,)] if whole else self._database.rows(query, [job_id])
        after = 0
        while rows := self._database.rows(
            "SELECT sequence, length(event) FROM events WHERE job_id = ? AND sequence > ? AND sequence < ? "
            "ORDER BY sequence LIMIT ?",
            (job_id, after, final or 1 << 62, PRUNED_ROWS_AT_ONCE),
        ):
            after = rows[-1][0]
            if not dry_run:
                with self._database.transaction(durable=False) as db:
                    db.execute("DELETE FROM events WHERE job_id = ? AND sequence <= ?", (job_id, after))
                    db.execute("INSERT OR REPLACE INTO cuts VALUES (?, 0, ?, 0)", (job_id, after))
            yield sum(length for _, length in rows)

    def _reports(self, job_id: str, steps: Sequence[int], condition: str = "") -> list[pb.JobEvent]:
        """The newest report of each, or of the nearest step before it that is kept."""
        query = (
            f"SELECT step, event FROM events WHERE {_STEPS} AND step <= :step {condition} "
            "ORDER BY step DESC, sequence DESC LIMIT 1"
        )
        found = dict(row for step in steps for row in self._database.rows(query, {"job": job_id, "step": step}))
        with self._database.explained():
            return list(map(pb.JobEvent.FromString, found.values()))

    def _count(self, db: sqlite3.Connection, job_id: str) -> _Use:
        query = "SELECT total(size), total(size * (step > 0)) FROM events WHERE job_id = ?"
        total, steps = db.execute(query, [job_id]).fetchone()
        return self._use.setdefault(job_id, _Use(int(total - steps), int(steps)))

    def _cut(self, db: sqlite3.Connection, job_id: str, use: _Use) -> None:
        """Removes the oldest lines that follow the start. The newest always stays."""
        budget = LINES_SHARE * self._limit_bytes
        query = f"SELECT sequence, size FROM events WHERE {_LINES} AND sequence > :after ORDER BY sequence"
        cut = db.execute("SELECT first, last, lines FROM cuts WHERE job_id = ?", [job_id]).fetchone()
        first, last, lines = cut or (0, 0, 0)
        start_bytes, wanted = 0 if cut else START_SHARE * budget, budget - min(CUT_BYTES, budget / 8)
        with closing(db.execute(query, {"job": job_id, "after": last})) as rows:
            for (sequence, size), _ in itertools.pairwise(rows):
                if use.line_bytes <= wanted:
                    break
                if (start_bytes := start_bytes - size) < 0:
                    first, last, lines = first or sequence, sequence, lines + 1
                    use.line_bytes -= size
        if first:
            stretch = {"job": job_id, "first": cut[1] if cut else first, "last": last}
            db.execute(f"DELETE FROM events WHERE {_LINES} AND sequence BETWEEN :first AND :last", stretch)
            db.execute("INSERT OR REPLACE INTO cuts VALUES (?, ?, ?, ?)", (job_id, first, last, lines))

    def _thin(self, db: sqlite3.Connection, job_id: str, use: _Use) -> None:
        """Keeps only every second, fourth... step of the middle, and the evaluations while those are few enough."""
        budget = STEPS_SHARE * self._limit_bytes
        query = f"SELECT sequence, step, size, evaluated FROM events WHERE {_STEPS} AND size ORDER BY sequence"
        rows = db.execute(query, {"job": job_id}).fetchall()
        ends = itertools.accumulate(size for _, _, size, _ in rows[:-1])
        low, high = FIRST_STEPS_SHARE * budget, use.step_bytes - LAST_STEPS_SHARE * budget
        middle = [row for row, end in zip(rows, ends, strict=False) if low < end <= high]
        if sum(size for _, _, size, evaluated in middle if evaluated) < LAST_STEPS_SHARE * budget:
            middle = [row for row in middle if not row[3]]
        stride, gone = 1, []
        while middle and use.step_bytes > THINNED_SHARE * budget:
            stride *= 2
            gone += (odd := [row for row in middle if row[1] % stride])
            middle = [row for row in middle if not row[1] % stride]
            use.step_bytes -= sum(size for _, _, size, _ in odd)
        db.executemany("DELETE FROM events WHERE sequence = ?", [row[:1] for row in gone])
        if stride > use.stride:
            use.stride, text = stride, f"of the older steps, this log now keeps one in {stride}; metrics.jsonl has all"
            self.add(db, job_id, [LogLine(HEAD, text, from_agent=True)])


def _serialized(event: JobEvent) -> bytes:
    if isinstance(event, LogLine):  # Nearly all of a talkative job's, so they take the short way.
        return pb.JobEvent(log=vars(event)).SerializeToString()
    return event_to_message(event, pb.JobEvent).SerializeToString()


def _stored_bytes(length: int) -> int:
    """SQLite splits no row that fits into a page, and gives a longer one whole pages."""
    row = length + _ROW_BYTES
    pages = 1 / (_PAGE_BYTES // row) if row <= _PAGE_BYTES else -(-row // _PAGE_BYTES)
    return int(pages * _PAGE_BYTES) + _INDEX_BYTES


def _spread(values: Sequence[int], count: int) -> list[int]:
    """With the last always among them."""
    count = min(count, len(values))
    return [values[-1 - (len(values) - 1) * back // max(1, count - 1)] for back in reversed(range(count))]
