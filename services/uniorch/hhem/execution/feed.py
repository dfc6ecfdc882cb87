"""The events of one attempt on one node, from its agent into the job's log."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from uniorch.core.errors import NotFoundError, UnavailableError
from uniorch.core.status import LogLine
from uniorch.core.worker_protocol import InferenceReport, Saved, StepReport, Training
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.state.entry import Entry
from uniorch.rpc.convert import event_from_message
from uniorch.v1 import hal_pb2

# A broken connection to an agent is tried for this long before its node counts as lost.
RECONNECT_SECONDS = 4.0


class Feed:
    """One agent's stream. ``take`` also gets the events that an earlier head has stored, but the log does not."""

    def __init__(
        self, wiring: Wiring, entry: Entry, part_id: str, attempt: int, node: str, take: Callable[[str, object], None]
    ) -> None:
        self._wiring, self._entry, self._node, self._take = wiring, entry, node, take
        self._source = f"{part_id}/{attempt}/{node}"
        self._stored = wiring.jobs.store.cursor(entry.status.id, self._source)
        self._request = hal_pb2.WatchWorkersRequest(job_id=part_id, attempt=attempt)
        self._following = asyncio.Lock()
        self._logged_step = 0

    async def follow(self) -> None:
        """Goes on from where it was, to the stream's end. Raises UnavailableError if the node is lost."""
        async with self._following:
            broken_at = None
            while True:
                opened_at = time.monotonic()
                try:
                    async for batch in self._wiring.fleet.last_agent(self._node).WatchWorkers(self._request):
                        self._read(batch)
                    return
                except NotFoundError:
                    self._request.after_sequence = self._stored = 0
                    raise UnavailableError("its agent was restarted, which ended its workers") from None
                except UnavailableError:
                    if broken_at is None or time.monotonic() - opened_at > RECONNECT_SECONDS:
                        broken_at = time.monotonic()
                    if time.monotonic() - broken_at > RECONNECT_SECONDS:
                        raise UnavailableError("its agent does not answer") from None
                    await asyncio.sleep(0.25)

    def _read(self, batch: hal_pb2.WatchWorkersResponse) -> None:
        jobs, before = self._wiring.jobs, batch.last_sequence - len(batch.events)
        if (missed := before - max(self._stored, self._request.after_sequence)) > 0:
            notice = f"{missed:,} lines and steps were lost while the head was away"
            jobs.append(self._entry, [LogLine(self._node, notice, from_agent=True)])
        events = list(map(event_from_message, batch.events))
        for event in events:
            if isinstance(event, Training):
                self._logged_step = min(event.step, jobs.store.log.newest_step(self._entry.status.id))
            self._take(self._node, event)
        unstored = events[max(0, self._stored - before) :]
        news = [event for event in unstored if self._is_news(event)]
        jobs.append(self._entry, news, (self._source, batch.last_sequence))
        self._request.after_sequence = batch.last_sequence

    def _is_news(self, event: object) -> bool:
        """An attempt begins by reporting the steps whose rows were lost with a node. Some reports had got through."""
        if isinstance(event, StepReport):
            return event.step > self._logged_step
        return isinstance(event, InferenceReport | Saved | LogLine)
