"""The transition of a job that gives up its devices: it ends, or it waits for others."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from uniorch.core.errors import UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.hhem.errands.rights import account_of, acting_as
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.state.entry import MAX_KEPT_FAILURES, Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.hhem.state.usage import Span

OUT_OF_TIME = "its time budget is used up"
# Before the first, second and any later retry in a row.
BACKOFF_SECONDS = (0.0, 2.0, 10.0)

log = logging.getLogger(__name__)


class Transition(NamedTuple):
    """A job's next state, with the changes to its record and to its status."""

    state: JobState
    record: dict[str, Any]
    status: dict[str, Any]


def transition_after(entry: Entry, outcome: Outcome, stopping: str) -> Transition:
    """The transition that follows a run's outcome. ``stopping`` is why the run was told to stop, if it was."""
    status, asked, failure, now = entry.status, entry.work.scheduling, outcome.failure, time.time()
    record: dict[str, Any] = {"run_seconds": entry.run_seconds, "forked": False}
    changes: dict[str, Any] = {"devices": (), "reason": "", "standbys": (), "leavers": (), "in_place": False}
    in_a_row = entry.record.consecutive_failures + 1
    if failure and failure.device_fault:  # It is no failure of the job's, and uses up none of its retries.
        changes["reason"], failure = failure.message, None
    if failure:
        record["consecutive_failures"] = in_a_row
        changes["failures"] = failures = (*status.failures, failure.message)[-MAX_KEPT_FAILURES:]
        if not failure.transient or (in_a_row > asked.retries and not entry.record.cancelled):
            later = f" (then {in_a_row - 1} more attempts failed; the last: {failure.message})" if in_a_row > 1 else ""
            changes |= {"error": failures[-min(in_a_row, len(failures))] + later, "bad_input": failure.bad_input}
            return Transition(JobState.FAILED, record, {**changes, "exit_status": failure.exit_status, "ended_at": now})
    if outcome.complete:
        exit_status = None if isinstance(entry.work, Job) else 0
        if isinstance(entry.work, Job) and not entry.work.inference and now > status.started_at > 0:
            changes["goodput"] = max(0.0, 1 - status.lost_seconds / (now - status.started_at))
        return Transition(JobState.SUCCEEDED, record, {**changes, "exit_status": exit_status, "ended_at": now})
    if entry.record.cancelled:
        return Transition(JobState.CANCELLED, record, {**changes, "ended_at": now})
    if stopping == OUT_OF_TIME:
        error = f"it was stopped at its time budget of {asked.time_budget}; submit it with a larger one"
        return Transition(JobState.FAILED, record, {**changes, "error": error, "ended_at": now})
    if failure:
        entry.retry_at = now + BACKOFF_SECONDS[min(in_a_row, len(BACKOFF_SECONDS)) - 1]
        changes["reason"] = f"retry {in_a_row} of {asked.retries}, since {failure.message}"
    elif stopping:
        changes |= {"reason": stopping, "preemptions": status.preemptions + 1}
    return Transition(JobState.QUEUED, record, {**changes, "step": status.saved_step, "workers": (), "queued_at": now})


def time_lost(entry: Entry, outcome: Outcome, final: JobStatus) -> list[Span]:
    """What faults have cost a run that ends, beyond the interruptions that the job has recovered from."""
    if isinstance(entry.work, Job) and not entry.work.inference and final.started_at:
        unmended = [each for each in final.interruptions[-1:] if final.ended and not (each.action or each.planned)]
        return [Span("fault", each.began_at, final.ended_at) for each in unmended]
    is_fault = outcome.failure and outcome.failure.transient
    return [Span("fault", entry.record.launched_at, time.time())] if is_fault else []


async def mark_output(wiring: Wiring, entry: Entry, status: JobStatus) -> None:
    """Once the job's workers are gone, or should be: any that is only frozen can then never write again."""
    if not isinstance(entry.work, Job):
        return
    details: dict[str, Any] = {"error": status.error} if status.error else {}
    if status.goodput is not None:
        details |= {"goodput": round(status.goodput, 4), "lost_seconds": round(status.lost_seconds, 3)}
    home = wiring.home_of(status)
    unix_user = wiring.teams.unix_user(status.team) if home == Path(status.output) else ""
    work = partial(_mark, home, unix_user, status.id, status.state, status.attempt, details)
    try:
        await wiring.errands.read(status.id, "correcting its status.json", work)
    except UniOrchError as error:
        log.warning("job %s: %s", status.id, error)


def _mark(home: Path, unix_user: str, job_id: str, state: str, attempt: int, details: dict[str, Any]) -> None:
    with suppress(OSError, RecursionError), acting_as(account_of(unix_user)):
        OutputFolder(home).mark(job_id, state, attempt=attempt, overrule=state == "failed", **details)
