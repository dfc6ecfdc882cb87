"""All that a client does with files. It blocks, so the asyncio client calls it in a thread."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from uniorch.core.errors import InputError, NotFoundError
from uniorch.core.formats.files import explained
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.sdk.arguments import path_of, request_of
from uniorch.sdk.calls import SUBMIT_PATIENCE_SECONDS, WATCH_PATIENCE_SECONDS, sends_files
from uniorch.sdk.files.fetching import Follower, fetch
from uniorch.sdk.files.kept import KeptRun, remember_way
from uniorch.sdk.files.link import Connection, Link, OnProgress
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import hhem_pb2


class Transfers:
    """``sending`` is off where every machine is known to see a job's paths."""

    def __init__(self, connection: Connection, on_progress: OnProgress | None) -> None:
        self.connection, self.sending, self._on_progress = connection, sends_files(), on_progress

    def link(self, patience_seconds: float = SUBMIT_PATIENCE_SECONDS) -> Link:
        return Link(self.connection, patience_seconds, self._on_progress)

    def is_ready(self, job: Job, request: hhem_pb2.SubmitJobRequest) -> bool:
        """Whether the request can go without an offer of its own. Does not block."""
        if self.sending and (standing := self.connection.standing) and standing.serves(job, request):
            request.job.files = standing.files
            return True
        return not self.sending

    def unless_forgotten(self) -> AbstractContextManager[None]:
        """Around a request without an offer of its own. If the head has forgotten the earlier one, another is due."""
        return suppress(NotFoundError) if self.sending else nullcontext()

    def follower(self) -> Follower:
        return Follower(self.link(WATCH_PATIENCE_SECONDS), Link(self.connection, 0, None))


def fetch_run(link: Link, output: str | Path, job_id: str | None, drop: bool) -> JobStatus | None:
    folder, job_id = path_of("output", output).absolute(), request_of(pb.KeptRunRequest, job_id=job_id).job_id
    if job_id and job_id != getattr(KeptRun.of(folder), "job_id", None):
        _begin_copy(link, OutputFolder(folder), job_id)
    status = fetch(link, folder)
    if drop and (kept := KeptRun.of(folder)):
        if not kept.fetched:
            raise InputError(f"job {kept.job_id} still needs its run on the head; wait for it, or cancel it")
        with suppress(NotFoundError):
            link.call("DropKeptRun", pb.KeptRunRequest(job_id=kept.job_id))
    return status


def _begin_copy(link: Link, run: OutputFolder, job_id: str) -> None:
    with explained(run.path):
        if run.path.exists() and any(run.path.iterdir()):
            raise InputError(f"{run.path}: already holds other files; give a new or empty folder for job {job_id:.64}")
        link.call("ListKeptRun", pb.KeptRunRequest(job_id=job_id))
        run.path.mkdir(parents=True, exist_ok=True)
        (run.path / LOCK).touch()
        KeptRun(job_id, "", None).write(run.path)
    remember_way(job_id, link.endpoint.way)
