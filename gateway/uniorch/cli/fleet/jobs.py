"""Submits a job from the command line, and follows it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from uniorch.cli.data import with_lengths_to_submit
from uniorch.cli.output.terminal import print_json, printable
from uniorch.core.data.outlines import with_outline
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.schema import describe_problem, validate
from uniorch.core.job import Job
from uniorch.core.status import JobEvent, JobStatus, log_lines
from uniorch.sdk import Client, InferenceReport, LogLine, Saved, StepReport


def job_with(path: Path, overrides: Sequence[str], name: str | None, scheduling: dict[str, Any]) -> Job:
    return to_queue(with_lengths_to_submit(Job.from_file(path, overrides)), name, scheduling)


def to_queue(job: Job, name: str | None, scheduling: dict[str, Any]) -> Job:
    """With what the flags ask of the fleet, and with its model's outline."""
    asked = {**job.scheduling.model_dump(exclude_unset=True), **scheduling}
    changed = {**job.model_dump(), "name": name or job.name, "scheduling": asked}
    job = validate(Job, changed, lambda *problem: InputError(describe_problem(*problem)))
    try:
        return with_outline(job)
    except UniOrchError:  # The fleet may have the model's folder, or a newer transformers.
        return job


def after_submission(client: Client, status: JobStatus, *, wait: bool, as_json: bool) -> None:
    """The id alone goes to standard output, for a shell to keep."""
    if not wait:
        print_json(asdict(status)) if as_json else print(status.id)
        return
    print(f"job {status.id} is queued", file=sys.stderr)
    shown = 0
    for force in (False, True, None):
        try:
            for count, (line, own) in enumerate(_lines(client.logs(status.id, follow=True), tag_nodes=False), start=1):
                if count > shown:
                    shown = count
                    _print(line, sys.stdout if own and not as_json else sys.stderr)
            break
        except KeyboardInterrupt:
            if force is None:
                raise
            print("cancelled" if force else "cancelling; Ctrl-C again stops it at once", file=sys.stderr)
            client.cancel(status.id, force=force)
    final = client.status(status.id)
    if as_json:
        print_json(asdict(final))
    if final.state != "succeeded":
        raise (InputError if final.bad_input else UniOrchError)(final.error or f"job {final.id} was cancelled")


def show_logs(events: Iterable[JobEvent], *, as_json: bool) -> None:
    if as_json:
        kinds = {JobStatus: "status", StepReport: "step", InferenceReport: "inference", Saved: "saved", LogLine: "log"}
        print_json({"events": [{**asdict(event), "kind": kinds[type(event)]} for event in events]})
        return
    for line, _ in _lines(events, tag_nodes=True):
        _print(line, sys.stdout)


def _print(line: str, stream: TextIO) -> None:
    print(printable(line), file=stream, flush=True)


def _lines(events: Iterable[JobEvent], *, tag_nodes: bool) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is the job's own output."""
    several_nodes = False
    for event, line in log_lines(events):
        if isinstance(event, LogLine):
            yield (f"[{event.node}] " if tag_nodes or several_nodes else "") + line, not event.from_agent
        else:
            if isinstance(event, JobStatus):
                several_nodes = len({device.rpartition("/")[0] for device in event.devices}) > 1
            yield line, not isinstance(event, JobStatus)
