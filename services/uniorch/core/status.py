"""What the services report about jobs and nodes."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from uniorch.core.cluster import Device
from uniorch.core.formats.units import format_duration
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import InferenceReport, Saved, StepReport, progress_line

State = Literal["queued", "starting", "running", "succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class Worker:
    rank: int
    device: str
    host: str
    pid: int


@dataclass(frozen=True)
class LogLine:
    node: str
    text: str
    from_agent: bool = False


@dataclass(frozen=True)
class Exited:
    """The end of an attempt on one node: none of its processes is left there."""

    status: int


@dataclass(frozen=True)
class Interruption:
    """A time in which a job did not train, from its last ``step`` on. A move or a preemption is ``planned``.

    The ``action`` is empty until it trains again. It was ``in_place`` if workers stayed alive through it.
    """

    cause: str
    planned: bool
    began_at: float
    step: int
    action: str = ""
    seconds: float = 0.0
    repeated_steps: int = 0
    in_place: bool = False

    @property
    def consequence(self) -> str:
        """Completes a sentence that starts with the job's name."""
        if not self.action:
            return "has not trained since"
        again = {0: "no step is", 1: "1 step is"}.get(self.repeated_steps, f"{self.repeated_steps:,} steps are")
        return f"{self.action}; that cost {self.seconds:.1f} s, and {again} lost"


@dataclass(frozen=True)
class JobStatus:
    """A job as the head reports it.

    ``reason`` says why it waits or is being stopped. Times are seconds since 1970, and 0 until then.
    ``goodput`` is the part of a finished job's time, from its first step on, that its interruptions did not take.
    """

    id: str
    name: str
    state: State
    output: str = ""
    steps: int = 0
    plan: Plan | None = None
    attempt: int = 0
    step: int = 0
    saved_step: int = 0
    error: str = ""
    bad_input: bool = False
    workers: tuple[Worker, ...] = ()
    team: str = ""
    user: str = ""
    priority: int = 0
    reason: str = ""
    devices: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    exit_status: int | None = None
    submitted_at: float = 0.0
    started_at: float = 0.0
    ended_at: float = 0.0
    failures: tuple[str, ...] = ()
    preemptions: int = 0
    request_id: str = ""
    max_devices: int = 0
    chips: tuple[str, ...] = ()
    interruptions: tuple[Interruption, ...] = ()
    lost_seconds: float = 0.0
    goodput: float | None = None
    in_place: bool = False
    standbys: tuple[str, ...] = ()
    leavers: tuple[str, ...] = ()
    queued_at: float = 0.0

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def waiting_since(self) -> float:
        return self.queued_at or self.submitted_at

    @property
    def goodput_line(self) -> str:
        """Empty until a training job has succeeded."""
        if self.goodput is None:
            return ""
        if not self.interruptions:
            return f"goodput {self.goodput:.1%}: it was never interrupted"
        total = format_duration(self.ended_at - self.started_at)
        return f"goodput {self.goodput:.1%}: interruptions took {self.lost_seconds:.1f} s of {total}"

    @property
    def explanation(self) -> str:
        """Completes a sentence that starts with the job's name."""
        if self.state == "queued":
            return f"waits: {self.reason or 'the scheduler has not seen it yet'}"
        if self.ended:
            return (
                "was cancelled"
                if self.state == "cancelled"
                else f"has {self.state}" + (f": {self.error}" if self.error else "")
            )
        where = ", ".join(self.devices[:8])
        if len(self.devices) > 8:
            where += f" and {len(self.devices) - 8} more"
        return f"is {self.state} on {where}" + (f" ({self.reason})" if self.reason else "")


JobEvent = JobStatus | StepReport | InferenceReport | Saved | LogLine


def title_of(name: str, command: Iterable[str]) -> str:
    """A script without a name goes by its command."""
    return name or shlex.join(command)


def log_lines(events: Iterable[JobEvent]) -> Iterator[tuple[JobEvent, str]]:
    """The events that a job's log shows, each with its line."""
    told = ""
    for event in events:
        if isinstance(event, LogLine):
            yield event, event.text
        elif isinstance(event, StepReport | Saved):
            yield event, progress_line(event)
        elif isinstance(event, InferenceReport):
            if not event.text:
                yield event, progress_line(event)
        elif (event.state != "queued" or event.reason) and told != (told := event.explanation):
            yield event, f"job {event.id} {told}"


@dataclass(frozen=True)
class Holder:
    """The job that holds a device. ``job_id`` is empty if the caller may not see that job."""

    device: str
    team: str
    job_id: str


@dataclass(frozen=True)
class NodeStatus:
    name: str
    state: Literal["ready", "draining", "drained", "down"]
    reason: str
    address: str
    devices: tuple[Device, ...]
    holders: tuple[Holder, ...]


@dataclass(frozen=True)
class QuotaUse:
    team: str
    chip: str
    share: int
    used: int
    limit: int | None = None


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a service. Its ``kind`` is "task", "scheduler", "database" or "disk"."""

    kind: str
    text: str


@dataclass(frozen=True)
class Usage:
    """The hours for which a user's jobs held one type of chip, and those that they waited or lost to faults."""

    team: str
    user: str
    chip: str
    device_hours: float = 0.0
    waiting_hours: float = 0.0
    fault_hours: float = 0.0


@dataclass(frozen=True)
class Pruned:
    """How many ended jobs lost their ``logs``, how many ``jobs`` and ``uploads`` went whole, and their size."""

    logs: int = 0
    jobs: int = 0
    uploads: int = 0
    bytes: int = 0
