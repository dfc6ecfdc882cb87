"""What the two clients share: where to connect, the requests they send, and when they try again."""

from __future__ import annotations

import hashlib
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError, SettingError, UnavailableError
from uniorch.core.formats.schema import describe_problem, validate
from uniorch.core.host.folders import state_folder
from uniorch.core.job import Job
from uniorch.core.resources import Script
from uniorch.core.status import JobEvent
from uniorch.rpc.channels import TLS_PREFIX, split_address
from uniorch.rpc.convert import event_from_message, to_message, work_fields
from uniorch.rpc.state import CA_VARIABLE, TOKEN_VARIABLE, StateFolder, checked_token, read_certificate
from uniorch.rpc.uploads import chunk_of
from uniorch.sdk.arguments import path_of, request_of, text_of, variables_of, words_of
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import job_pb2

ADDRESS_VARIABLE = "UNIORCH_ADDRESS"
SEND_VARIABLE = "UNIORCH_SEND_FILES"
# How long a submission, and a watch that has begun, wait for a head that is being restarted.
SUBMIT_PATIENCE_SECONDS = 15.0
WATCH_PATIENCE_SECONDS = 300.0
PAGE_SIZE = 500

JobSource = Job | dict[str, Any] | str | Path
ClusterSource = ClusterFile | str | Path


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)
    authority: bytes | None = None
    # The flags with which a later command of this user finds the same gateway.
    way: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return f"the gateway at {self.address}"


def locate(address: str | None, token: str | None, state: str | Path | None, ca: str | Path | None = None) -> Endpoint:
    """Arguments come first, then the environment (unless a state folder is named), then the state folder."""
    address, token = text_of("address", address), text_of("token", token)
    state, ca = state and path_of("state", state), ca and path_of("ca", ca)
    folder = StateFolder(Path(state) if state else state_folder())
    environment = {} if state else os.environ
    named, ca = address or environment.get(ADDRESS_VARIABLE), ca or environment.get(CA_VARIABLE)
    try:
        address = (named or folder.address("gateway")).strip()
    except UnavailableError:
        raise UnavailableError(
            f"no gateway runs with the state folder {folder.path}; start 'uniorch serve all', or set "
            f"{ADDRESS_VARIABLE} to another machine's"
        ) from None
    split_address(address)
    if named and ca:
        address = TLS_PREFIX + address.removeprefix(TLS_PREFIX)
    token = checked_token(token or environment.get(TOKEN_VARIABLE) or folder.token())
    way = {"address": named, "ca": ca and Path(ca).absolute(), "state": (state or not named) and folder.path.absolute()}
    authority = read_certificate(Path(ca)) if ca else folder.authority()
    return Endpoint(address, token, authority, {flag: str(value) for flag, value in way.items() if value})


def sends_files() -> bool:
    """Unless the user says that every machine sees the job's paths."""
    word = os.environ.get(SEND_VARIABLE, "").strip().lower()
    if word not in ("", "1", "yes", "true", "0", "no", "false"):
        raise SettingError(f"{SEND_VARIABLE}: '{word:.40}' is neither yes nor no; give one of the two")
    return word not in ("0", "no", "false")


class Patience:
    """Says how long to pause before trying again, or raises the error once ``seconds`` have passed in vain."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._since = seconds, 0.0

    def pause_seconds(self, error: UnavailableError) -> float:
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since >= self._seconds:
            raise error
        return 0.25


@dataclass(frozen=True)
class Submission:
    """``archive`` is a script's working folder, which must arrive first."""

    request: pb.SubmitJobRequest
    archive: bytes = b""

    def chunk(self, received_bytes: int | None) -> job_pb2.UploadChunk | None:
        """The next piece to send, given what the head last said that it has."""
        if (received_bytes or 0) >= len(self.archive):
            return None
        return chunk_of(self.archive, self.request.script.upload, self.request.team, received_bytes)


def plan_request(job: JobSource, described: ClusterSource | None) -> pb.PlanJobRequest:
    request = pb.PlanJobRequest(**_fields_of(as_job(job)))
    if described is not None:
        cluster = (
            described if isinstance(described, ClusterFile) else ClusterFile.from_file(path_of("described", described))
        )
        request.described_nodes.extend(to_message(node, pb.DescribedNode) for node in cluster.nodes)
        request.described_chips.extend(to_message(chip, pb.DescribedChip) for chip in cluster.chips)
        request.cluster_source = cluster.source
    return request


def training(job: JobSource, output: str | Path, resume: bool, team: str, request_id: str | None) -> Submission:
    return Submission(_request(as_job(job), path_of("output", output), team, request_id, resume=resume))


def script(
    command: Sequence[str],
    folder: str | Path | None,
    exclude: Sequence[str],
    environment: Mapping[str, str] | None,
    output: str | Path | None,
    name: str,
    scheduling: Mapping[str, Any] | None,
    team: str,
    request_id: str | None,
) -> Submission:
    from uniorch.core.formats.archive import pack

    words, variables = words_of("command", command), variables_of(environment)
    fields = {"name": name, "command": words, "environment": variables, "scheduling": scheduling}
    work = validate(Script, fields, lambda *problem: InputError(describe_problem(*problem)))
    archive = b"" if folder is None else pack(path_of("folder", folder).absolute(), words_of("exclude", exclude))
    work = work.model_copy(update={"upload": hashlib.sha256(archive).hexdigest() if archive else ""})
    return Submission(_request(work, output, team, request_id), archive)


def job_request(job_id: str) -> pb.GetJobRequest:
    return request_of(pb.GetJobRequest, job_id=job_id)


def watch_request(job_id: str, follow: bool) -> pb.WatchJobRequest:
    return request_of(pb.WatchJobRequest, job_id=job_id, past_only=not follow)


def cancel_request(job_id: str, force: bool) -> pb.CancelJobRequest:
    return request_of(pb.CancelJobRequest, job_id=job_id, force=force)


def prune_request(logs: float | None, jobs: float | None, uploads: float | None, dry_run: bool) -> pb.PruneRequest:
    return request_of(pb.PruneRequest, logs_seconds=logs, jobs_seconds=jobs, uploads_seconds=uploads, dry_run=dry_run)


def events_of(response: pb.WatchJobResponse) -> list[JobEvent]:
    return [event for event in map(event_from_message, response.events) if event is not None]


def _request(
    work: Job | Script, output: str | Path | None, team: str, request_id: str | None, *, resume: bool = False
) -> pb.SubmitJobRequest:
    folder = "" if output is None else os.path.realpath(path_of("output", output))
    fields = {"request_id": request_id or uuid.uuid4().hex, "output": folder, "resume": resume, "team": team}
    request = request_of(pb.SubmitJobRequest, **fields)
    request.MergeFrom(pb.SubmitJobRequest(**_fields_of(work)))
    return request


def _fields_of(work: Job | Script) -> dict[str, Any]:
    try:
        return work_fields(work)
    except UnicodeError:
        raise InputError("a path, name or word of the job is not valid UTF-8; rename it") from None
    except (TypeError, ValueError, AttributeError) as error:  # Of a Job that model_copy has changed without a check.
        raise InputError(f"job: a value is of the wrong type or size ({error!s:.200}); correct it") from None


def as_job(job: JobSource) -> Job:
    if isinstance(job, Job):
        return job
    return Job.from_dict(dict(job)) if isinstance(job, Mapping) else Job.from_file(path_of("job", job))
