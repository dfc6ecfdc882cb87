"""The unfinished jobs. Each change goes to the store first, and then wakes those who watch the job."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from uniorch.core.cluster import Device
from uniorch.core.job import Job, Lengths
from uniorch.core.resources import Script
from uniorch.core.status import JobEvent, JobStatus, LogLine
from uniorch.hhem.cost.builder import JobFacts
from uniorch.hhem.state import usage
from uniorch.hhem.state.database import StoreError
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.event_log import HEAD
from uniorch.hhem.state.outputs import Outputs
from uniorch.hhem.state.store import Allocation, JobStore, Record
from uniorch.hhem.state.transitions import JobState
from uniorch.hhem.state.usage import Span
from uniorch.rpc.convert import event_to_message, work_from_message
from uniorch.v1 import hhem_pb2 as pb

WATCH_BATCH_EVENTS = 200
WATCH_BATCH_BYTES = 128 << 10


class Jobs:
    """The table of unfinished jobs, by id. ``on_lengths`` is called when one's size or needs may have changed.

    The ``unsaved`` have changed while the disk was full, and may have ended.
    """

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.on_lengths: Callable[[], None] = lambda: None
        self.entries = {
            record.status.id: Entry(work_from_message(request), request.resume, record)
            for request, record in store.unfinished()
        }
        self.unsaved: dict[str, Entry] = {}
        self.outputs = Outputs()
        for entry in self.entries.values():
            self.outputs.add(entry.status)

    def add(
        self, request: pb.SubmitJobRequest, work: Job | Script, status: JobStatus, facts: JobFacts | None = None
    ) -> None:
        self.store.add(request, status)
        self.entries[status.id] = Entry(work, request.resume, Record(status), facts)
        self.outputs.add(status)

    def in_memory(self, job_id: str) -> Entry | None:
        return self.entries.get(job_id) or self.unsaved.get(job_id)

    def status(self, job_id: str) -> JobStatus | None:
        return entry.status if (entry := self.in_memory(job_id)) else self.store.status(job_id)

    def allocations(self) -> list[Allocation]:
        held = {job_id: set(entry.status.devices) for job_id, entry in self.unsaved.items()}
        return [each for each in self.store.allocations() if each.device in held.get(each.job_id, (each.device,))]

    def allocate(self, entry: Entry, devices: Sequence[Device], limits: Mapping[str, int], *, forked: bool) -> None:
        held = tuple(device.id for device in devices)
        status = entry.status_with(JobState.STARTING, reason="", devices=held, workers=(), plan=None)
        record = replace(entry.record, status=status, launched_at=time.time(), forked=forked)
        self.save()
        self.store.allocate(record, devices, limits, _spans(entry, record))
        entry.changed_at = time.time()
        self._accept(entry, record)

    def extend(self, entry: Entry, devices: Sequence[Device], limits: Mapping[str, int]) -> None:
        """More devices for a job that has some."""
        self.save()
        status = entry.status_with(devices=(*entry.status.devices, *(device.id for device in devices)))
        record = replace(entry.record, status=status)
        self.store.allocate(record, devices, limits, entry.spans, announce=False)
        entry.changed_at = time.time()
        self._accept(entry, record)

    def update(
        self, entry: Entry, record: Mapping[str, Any] | None = None, announce: bool = True, **status: Any
    ) -> None:
        """A change that must be on the disk before anything follows from it."""
        updated = _updated(entry, record, status)
        self.store.update(updated, _spans(entry, updated), announce=announce or entry.status.id in self.unsaved)
        self._accept(entry, updated)

    def advance(
        self, entry: Entry, record: Mapping[str, Any] | None = None, announce: bool = True, **status: Any
    ) -> None:
        """A change that holds even if the disk is full, and is then stored later."""
        if not self.store.database.insist(lambda: self.update(entry, record, announce, **status)):
            updated = _updated(entry, record, status)
            spans = _spans(entry, updated)
            self._accept(entry, updated)
            entry.spans, self.unsaved[entry.status.id] = spans, entry

    def save(self) -> None:
        """Stores the unsaved jobs, as far as there is space."""
        for entry in list(self.unsaved.values()):
            if not self.store.database.insist(lambda: self.update(entry)):  # noqa: B023
                return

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
        if not events:
            return
        text = f"{entry.lost_events:,} lines and steps were lost while the head's disk was full"
        notices = [LogLine(HEAD, text, from_agent=True)] if entry.lost_events else []
        try:
            self.store.append(entry.status.id, [*notices, *events], cursor)
        except StoreError:
            entry.lost_events += len(events)
        else:
            entry.lost_events = 0
            entry.changed.notify()

    def explain(self, entry: Entry, reason: str) -> None:
        """Says why the job waits. Watchers hear the first reason only, since later ones change too often to store."""
        if entry.state is JobState.QUEUED and reason != entry.status.reason:
            first = not entry.status.reason
            entry.note(reason=reason)
            if first:
                self.append(entry, [entry.status])

    def current_usage(self, now: float) -> Iterator[usage.Row]:
        """The spans that have not ended."""
        for each in self.allocations():
            if entry := self.entries.get(each.job_id):
                yield from usage.rows_of(entry.status, Span("device", each.since, now), {each.chip: 1})
        for entry in self.entries.values():
            if entry.state is JobState.QUEUED:
                yield from usage.rows_of(entry.status, Span("waiting", entry.status.waiting_since, now), {})

    async def watch(self, request: pb.WatchJobRequest) -> AsyncIterator[pb.WatchJobResponse]:
        job_id, after = request.job_id, request.after_sequence
        if request.newest_events > 0:
            after = max(after, self.store.log.before_newest(job_id, request.newest_events))
        while True:
            if rows := self.store.log.events(job_id, after, WATCH_BATCH_EVENTS):
                response, size = pb.WatchJobResponse(skipped=after > request.after_sequence), 0
                for sequence, event in rows:
                    response.events.append(event)
                    after = request.after_sequence = response.last_sequence = sequence
                    if (size := size + event.ByteSize()) > WATCH_BATCH_BYTES:
                        break
                del rows
                yield response
            elif job_id in self.entries and not request.past_only:
                await self.entries[job_id].changed.wait()
            else:
                if entry := self.unsaved.get(job_id):
                    yield pb.WatchJobResponse(events=[event_to_message(entry.status, pb.JobEvent)], last_sequence=after)
                return

    def _accept(self, entry: Entry, record: Record) -> None:
        entry.record, entry.spans = record, []
        self.unsaved.pop(record.status.id, None)
        if record.status.ended and record.status.id in self.entries:
            del self.entries[record.status.id]
            self.outputs.remove(record.status)
        entry.changed.notify()


def _updated(entry: Entry, record: Mapping[str, Any] | None, status: Mapping[str, Any]) -> Record:
    return replace(entry.record, status=entry.status_with(**status), **(record or {}))


def _spans(entry: Entry, updated: Record) -> list[Span]:
    """With the wait that ends by this update."""
    if entry.state is JobState.QUEUED and updated.status.state != entry.status.state:
        return [*entry.spans, Span("waiting", entry.status.waiting_since, time.time())]
    return entry.spans
