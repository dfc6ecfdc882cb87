"""An unfinished job in the head's memory."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from uniorch.core.job import Job, Lengths
from uniorch.core.resources import Script
from uniorch.core.status import JobStatus
from uniorch.hhem.cost.builder import JobFacts
from uniorch.hhem.state.store import Record
from uniorch.hhem.state.transitions import JobState, transition
from uniorch.hhem.state.usage import Span
from uniorch.rpc.tasks import Signal

MAX_KEPT_FAILURES = 101

_WITHOUT_EFFECT = {"name", "source", "seed", "steps", "epochs", "shuffle", "factory_args", "eval_every"}
# These change a job's needs only by way of its lengths.
_OF_THE_DATA = {"data", "eval_data", "eval_fraction", "chat_template", "lengths"}


def signature_of(work: Job | Script) -> str:
    """A key that is equal for jobs with the same needs, such as those of a sweep over learning rates."""
    scheduling = work.scheduling.model_dump_json(include={"devices", "min_devices", "chips", "mixed"})
    if isinstance(work, Script):
        return scheduling
    job = work.model_dump_json(exclude=_WITHOUT_EFFECT | _OF_THE_DATA | {"scheduling", "optimizer"})
    lengths = work.lengths.model_dump_json(exclude=None if work.inference else {"samples"}) if work.lengths else ""
    optimizer = f"{work.optimizer.name}{bool(work.optimizer.momentum)}"
    return hashlib.sha256(f"{job}{lengths}{scheduling}{optimizer}".encode()).hexdigest()


def known_steps(work: Job | Script) -> int:
    """The steps of a job. They are 0 for a script, and where they follow from data that nobody has counted yet."""
    if isinstance(work, Script) or ((work.epochs or work.inference) and not (work.lengths and work.lengths.samples)):
        return 0
    return work.steps


@dataclass(eq=False)
class Entry:
    """What follows ``record`` is not stored: a new head learns it again."""

    submitted: Job | Script
    resume: bool
    record: Record
    # What its files said when they were last read.
    facts: JobFacts | None = None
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
    # The time to account for with its next update, and the events that a full disk has lost since the last.
    spans: list[Span] = field(default_factory=list)
    lost_events: int = 0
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
