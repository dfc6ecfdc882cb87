"""What becomes of a job when it gives up its devices: it ends, or it waits for others."""

from __future__ import annotations

import time
from typing import Any

from uniorch.core.job import Job
from uniorch.hhem.execution.supervisor import Outcome
from uniorch.hhem.state.jobs import Entry

OUT_OF_TIME = "its time budget is used up"
MAX_KEPT_FAILURES = 101
# Before the first, second and any later retry in a row.
BACKOFF_SECONDS = (0.0, 2.0, 10.0)


def ending(entry: Entry, outcome: Outcome, stopping: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The changes to its record and to its status. ``stopping`` is why it was told to stop, if it was."""
    status, failure, now = entry.status, outcome.failure, time.time()
    record: dict[str, Any] = {"run_seconds": entry.run_seconds, "forked": False}
    changes: dict[str, Any] = {"devices": (), "reason": ""}
    if failure:
        record["strikes"] = strikes = entry.record.strikes + 1
        changes["failures"] = failures = (*status.failures, failure.message)[-MAX_KEPT_FAILURES:]
        if not failure.transient or (strikes > entry.work.scheduling.retries and not entry.record.cancelled):
            later = f" (then {strikes - 1} more attempts failed; the last: {failure.message})" if strikes > 1 else ""
            changes |= {"error": failures[-strikes] + later, "bad_input": failure.bad_input}
            return record, {**changes, "state": "failed", "exit_status": failure.exit_status, "ended_at": now}
    if outcome.complete:
        exit_status = None if isinstance(entry.work, Job) else 0
        return record, {**changes, "state": "succeeded", "exit_status": exit_status, "ended_at": now}
    if entry.record.cancelled:
        return record, {**changes, "state": "cancelled", "ended_at": now}
    if stopping == OUT_OF_TIME:
        error = f"it was stopped at its time budget of {entry.work.scheduling.time_budget}; submit it with a larger one"
        return record, {**changes, "state": "failed", "error": error, "ended_at": now}
    if failure:
        entry.retry_at = now + BACKOFF_SECONDS[min(record["strikes"], len(BACKOFF_SECONDS)) - 1]
        changes["reason"] = f"retry {record['strikes']} of {entry.work.scheduling.retries}, since {failure.message}"
    elif stopping:
        changes |= {"reason": stopping, "preemptions": status.preemptions + 1}
    return record, {**changes, "state": "queued", "step": status.saved_step, "workers": ()}
