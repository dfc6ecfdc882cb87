"""The unfinished jobs. Each change goes to the store first, and then wakes those who watch the job."""

from __future__ import annotations

import hashlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from uniorch.core.cluster import Device
from uniorch.core.job import Job, Lengths
from uniorch.core.resources import Script
from uniorch.core.status import JobEvent, JobStatus, LogLine
from uniorch.hhem.state.store import JobStore, Record, StoreError
from uniorch.hhem.state.transitions import JobState, transition
from uniorch.rpc.convert import work_from_message
from uniorch.rpc.tasks import Signal
from uniorch.v1 import hhem_pb2 as pb

MAX_LOG_LINES = 100_000
MAX_KEPT_FAILURES = 101
WATCH_BATCH_EVENTS = 200
WATCH_BATCH_BYTES = 128 << 10

_WITHOUT_EFFECT = {"name", "source", "seed", "steps", "epochs", "shuffle", "factory_args", "eval_every"}
# These change a job's needs only by way of its lengths.
_OF_THE_DATA = {"data", "eval_data", "eval_fraction", "chat_template", "lengths"}


def signature_of(work: Job | Script) -> str:
    """A key that is equal for jobs with the same needs, such as those of a sweep over learning rates."""
    scheduling = work.scheduling.model_dump_json(include={"devices", "min_devices", "chips", "mixed"})
    if isinstance(work, Script):
        return scheduling
    job = work.model_dump_json(exclude=_WITHOUT_EFFECT | _OF_THE_DATA | {"scheduling", "optimizer"})
    lengths = work.lengths.model_dump_json(exclude={"samples"}) if work.lengths else ""
    optimizer = f"{work.optimizer.name}{bool(work.optimizer.momentum)}"
    return hashlib.sha256(f"{job}{lengths}{scheduling}{optimizer}".encode()).hexdigest()


def known_steps(work: Job | Script) -> int:
    """The steps of a job. They are 0 for a script, and for ``epochs`` of data that nobody has counted yet."""
    if isinstance(work, Script) or (work.epochs and not (work.lengths and work.lengths.samples)):
        return 0
    return work.steps


@dataclass(eq=False)
class Entry:
    """An unfinished job in the head's memory. What follows ``record`` is not stored: a new head learns it again."""

    submitted: Job | Script
    resume: bool
    record: Record
    changed_at: float = field(default_factory=time.time)
    retry_at: float = 0.0
    # How often the devices that it was given turned out not to do, and then some that are known to.
    planning_failures: int = 0
    fallback: tuple[str, ...] = ()
    # Its steps take this many times as long as planned.
    slowdown: float = 1.0
    # ``saved_step`` is certainly the newest checkpoint, since this head saw it written.
    at_checkpoint: bool = False
    # The highest step that it has reached, the usual time of a step, and the longest from one step to the next.
    furthest_step: int = 0
    step_seconds: float = 0.0
    longest_seconds: float = 0.0
    log_lines: int | None = None
    changed: Signal = field(default_factory=Signal)

    @property
    def status(self) -> JobStatus:
        return self.record.status

    @property
    def state(self) -> JobState:
        return JobState(self.status.state)

    @property
    def run_seconds(self) -> float:
        return self.record.run_seconds + (time.time() - self.record.launched_at if self.status.devices else 0)

    @cached_property
    def work(self) -> Job | Script:
        """What was submitted, with the lengths that the workers have reported since."""
        lengths = self.record.lengths
        return self.submitted.with_lengths(lengths) if lengths and isinstance(self.submitted, Job) else self.submitted

    @cached_property
    def signature(self) -> str:
        return signature_of(self.work)

    def status_with(self, state: JobState | None = None, **changes: Any) -> JobStatus:
        """Its status after these changes, of which that of ``state`` must be a legal transition."""
        return replace(self.status if state is None else transition(self.status, state), **changes)

    def note(self, **changes: Any) -> None:
        """Changes the status in memory only. The next update stores it."""
        self.record = replace(self.record, status=self.status_with(**changes))

    def note_lengths(self, lengths: Lengths) -> None:
        """Takes the data's lengths into the job, which may settle its steps. The next update stores both."""
        assert isinstance(self.submitted, Job)
        self.work = self.submitted.with_lengths(lengths)
        self.signature = signature_of(self.work)
        self.record = replace(self.record, lengths=lengths)
        self.note(steps=known_steps(self.work))


class Jobs:
    """The table of unfinished jobs, by id. ``on_lengths`` is called when one's size or needs may have changed."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.on_lengths: Callable[[], None] = lambda: None
        self.entries = {
            record.status.id: Entry(work_from_message(request), request.resume, record)
            for request, record in store.unfinished()
        }
        self.outputs = {each.status.output: each for each in self.entries.values() if isinstance(each.work, Job)}

    def add(self, request: pb.SubmitJobRequest, work: Job | Script, status: JobStatus) -> None:
        self.store.add(request, status)
        self.entries[status.id] = Entry(work, request.resume, Record(status))
        if isinstance(work, Job):
            self.outputs[status.output] = self.entries[status.id]

    def status(self, job_id: str) -> JobStatus | None:
        return self.entries[job_id].status if job_id in self.entries else self.store.status(job_id)

    def allocate(self, entry: Entry, devices: Sequence[Device], limits: Mapping[str, int], *, forked: bool) -> None:
        held = tuple(device.id for device in devices)
        status = entry.status_with(JobState.STARTING, reason="", devices=held, workers=(), plan=None)
        record = replace(entry.record, status=status, launched_at=time.time(), forked=forked)
        self.store.allocate(record, devices, limits)
        entry.changed_at = time.time()
        self._accept(entry, record)

    def extend(self, entry: Entry, devices: Sequence[Device], limits: Mapping[str, int]) -> None:
        """More devices for a job that has some."""
        status = entry.status_with(devices=(*entry.status.devices, *(device.id for device in devices)))
        self.store.allocate(record := replace(entry.record, status=status), devices, limits, announce=False)
        entry.changed_at = time.time()
        self._accept(entry, record)

    def update(
        self, entry: Entry, record: Mapping[str, Any] | None = None, announce: bool = True, **status: Any
    ) -> None:
        updated = replace(entry.record, status=entry.status_with(**status), **(record or {}))
        self.store.update(updated, announce=announce)
        self._accept(entry, updated)

    def advance(
        self, entry: Entry, record: Mapping[str, Any] | None = None, announce: bool = True, **status: Any
    ) -> None:
        """An update that only reports progress, and so must not stop the job if the head's disk is full."""
        try:
            self.update(entry, record, announce, **status)
        except StoreError:
            entry.record = replace(entry.record, status=entry.status_with(**status), **(record or {}))

    def learn_lengths(self, entry: Entry, lengths: Lengths | None) -> bool:
        """Stores the lengths that a job's workers report. Returns whether the job has changed by them."""
        before = entry.work
        if lengths is None or lengths == entry.record.lengths:
            return False
        entry.note_lengths(lengths)
        self.advance(entry, announce=False)
        self.on_lengths()
        return entry.work != before

    def append(self, entry: Entry, events: Sequence[JobEvent], cursor: tuple[str, int] | None = None) -> None:
        """Adds events to the job's log. A full disk on the head loses them, but does not stop the job."""
        if entry.log_lines is None:
            entry.log_lines = self.store.log_lines(entry.status.id)
        kept: list[JobEvent] = []
        for event in events:
            entry.log_lines += isinstance(event, LogLine)
            if not isinstance(event, LogLine) or entry.log_lines <= MAX_LOG_LINES:
                kept.append(event)
            elif entry.log_lines == MAX_LOG_LINES + 1:
                kept.append(
                    LogLine(event.node, f"the limit of {MAX_LOG_LINES:,} log lines is reached; no more are kept")
                )
        if kept:
            with suppress(StoreError):
                self.store.append(entry.status.id, kept, cursor)
            entry.changed.notify()

    def explain(self, entry: Entry, reason: str) -> None:
        """Says why the job waits. Watchers hear the first reason only, since later ones change too often to store."""
        if entry.state is JobState.QUEUED and reason != entry.status.reason:
            first = not entry.status.reason
            entry.note(reason=reason)
            if first:
                self.append(entry, [entry.status])

    async def watch(self, job_id: str, after: int, *, past_only: bool) -> AsyncIterator[pb.WatchJobResponse]:
        while True:
            if rows := self.store.events(job_id, after, WATCH_BATCH_EVENTS):
                response, size = pb.WatchJobResponse(), 0
                for sequence, event in rows:
                    response.events.append(event)
                    after = response.last_sequence = sequence
                    if (size := size + event.ByteSize()) > WATCH_BATCH_BYTES:
                        break
                del rows
                yield response
            elif past_only or job_id not in self.entries:
                return
            else:
                await self.entries[job_id].changed.wait()

    def _accept(self, entry: Entry, record: Record) -> None:
        entry.record = record
        if record.status.ended:
            del self.entries[record.status.id]
            if self.outputs.get(record.status.output) is entry:
                del self.outputs[record.status.output]
        entry.changed.notify()
