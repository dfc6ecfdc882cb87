"""The account of a job's interruptions: what happened, what was done, and what it cost."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from uniorch.core.plan import Plan
from uniorch.core.status import Interruption, LogLine
from uniorch.core.worker_protocol import StepReport, Training
from uniorch.hhem.state.entry import MAX_KEPT_FAILURES, Entry
from uniorch.hhem.state.event_log import HEAD
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.usage import Span

_SOURCES = {
    "peers": "went on from its workers' memory after step {step}",
    "checkpoint": "went back to the checkpoint of step {step}",
    "start": "began again from the start",
}


def say(jobs: Jobs, entry: Entry, text: str) -> None:
    jobs.append(entry, [LogLine(HEAD, text, from_agent=True)])


class Account:
    """The writer of one job's interruptions into its status. The next update of the job stores them.

    An interruption lasts from the last committed step until all ranks train again. Failures meanwhile belong to it.
    """

    def __init__(self, jobs: Jobs, entry: Entry) -> None:
        self._jobs, self._entry = jobs, entry
        self._stepped_at: float | None = None

    def stepped(self, report: StepReport) -> None:
        entry, now = self._entry, time.time()
        entry.longest_seconds = max(entry.longest_seconds, report.step_seconds, now - (self._stepped_at or now))
        self._stepped_at = now
        entry.step_seconds += (report.step_seconds - entry.step_seconds) * (0.2 if entry.step_seconds else 1)

    def failed(self, cause: str) -> None:
        """For a failure after which the workers stay. The job's transition records any other."""
        self._entry.note(failures=(*self._entry.status.failures, cause)[-MAX_KEPT_FAILURES:])
        say(self._jobs, self._entry, cause)
        self.interrupted(cause)

    def interrupted(self, cause: str, *, planned: bool = False) -> None:
        status = self._entry.status
        if self._open and not planned:
            self._replace_last(cause=f"{self._open.cause:.600}; then {cause:.300}", planned=False)
        elif status.started_at and not self._open:
            begun = Interruption(cause[:600], planned, self._stepped_at or time.time(), status.step)
            self._entry.note(interruptions=(*status.interruptions, begun)[-MAX_KEPT_FAILURES:])

    def resumed(self, event: Training, plan: Plan, *, in_place: bool) -> None:
        entry, self._stepped_at = self._entry, time.time()
        if not (begun := self._open):
            return
        source = event.source or ("checkpoint" if event.step else "start")
        action = _SOURCES[source].format(step=event.step)
        action += f" on {len(plan.devices)} device{'s' if len(plan.devices) > 1 else ''}"
        if in_place and source != "peers":
            action += ", since no copy of some of its state survived"
        seconds, repeated = max(0.0, time.time() - begun.began_at), max(0, begun.step - event.step)
        self._replace_last(action=action, seconds=seconds, repeated_steps=repeated, in_place=in_place)
        lost_seconds = seconds + repeated * (entry.step_seconds or plan.step_seconds)
        entry.note(lost_seconds=entry.status.lost_seconds + lost_seconds)
        if not begun.planned:
            entry.spans.append(Span("fault", time.time() - lost_seconds, time.time()))
        say(self._jobs, entry, f"the job {entry.status.interruptions[-1].consequence}")

    @property
    def _open(self) -> Interruption | None:
        return next((each for each in self._entry.status.interruptions[-1:] if not each.action), None)

    def _replace_last(self, **changes: Any) -> None:
        *earlier, last = self._entry.status.interruptions
        self._entry.note(interruptions=(*earlier, replace(last, **changes)))
