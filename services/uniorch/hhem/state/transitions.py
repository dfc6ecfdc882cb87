"""A job's state machine: its states, and the one function that takes it from one to another."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum

from uniorch.core.status import JobStatus


class JobState(Enum):
    """A job's state in the head. Its value is the plain word that callers see in ``JobStatus.state``."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class IllegalTransitionError(RuntimeError):
    """A change of state that the state machine lacks. It is a fault in the head, never in the job."""


_NEXT_STATES = {
    JobState.QUEUED: {JobState.STARTING, JobState.CANCELLED},
    # A job that holds devices may end or go back to the queue at any time, and each of its attempts starts anew.
    JobState.STARTING: set(JobState),
    # A head that adopts a running job may hear again that it runs.
    JobState.RUNNING: set(JobState),
    JobState.SUCCEEDED: set(),
    JobState.FAILED: set(),
    JobState.CANCELLED: set(),
}


def transition(status: JobStatus, state: JobState) -> JobStatus:
    """The status in its next state. Nothing else changes ``JobStatus.state``."""
    if state not in _NEXT_STATES[JobState(status.state)]:
        raise IllegalTransitionError(f"job {status.id} cannot go from {status.state} to {state.value}")
    return replace(status, state=state.value)
