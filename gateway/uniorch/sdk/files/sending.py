"""Offers a job's files to the head, uploads those that it lacks, and submits the job."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from uniorch.core.data.cache import file_digest
from uniorch.core.data.files import check_data_exists
from uniorch.core.errors import InputError, LimitError, NotFoundError, PermissionDeniedError, UniOrchError
from uniorch.core.formats.files import explained
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.job import Job
from uniorch.core.transfer.inputs import input_files, planning_paths, sample_of, stamp_of
from uniorch.core.transfer.names import KEPT_NOTE, MAX_JOB_FILES, proof_name
from uniorch.rpc.uploads import CHUNK_BYTES
from uniorch.sdk.files.fetching import fetch, is_lasting
from uniorch.sdk.files.kept import KeptRun, remember_way
from uniorch.sdk.files.link import Link
from uniorch.sdk.files.standing import StandingOffer
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import hhem_pb2, job_pb2

# With their digests, the files' names must fit into a request that the gateway takes.
MAX_LISTED_BYTES = 2 << 20
# One round names what the head does not see, one what it lacks, and one finds all there. A resumed run adds as many.
MAX_ROUNDS = 8
# Of a run that is sent to be resumed: the newest checkpoint, and one to fall back to.
SENT_CHECKPOINTS = 2

log = logging.getLogger(__name__)


def add_planning_files(link: Link, job: Job, request: hhem_pb2.PlanJobRequest) -> None:
    """Sends the model's config.json and the layer_times, unless the head sees them."""
    offer = pb.OfferFilesRequest(job=request.job)
    for path in filter(os.path.isfile, planning_paths(job)):
        with suppress(OSError):
            offer.inputs.add(name=path if path == job.layer_times else job.model, files=[_described(Path(path))])
    talk = _Offer(link, offer)
    if offer.inputs and (answer := talk.first()):
        request.job.files = talk.settle(answer).files


def submit(link: Link, job: Job, request: hhem_pb2.SubmitJobRequest) -> hhem_pb2.JobStatus:
    run = OutputFolder(Path(request.output))
    kept = KeptRun.of(run.path) if os.access(run.path, os.R_OK | os.X_OK) else None
    if kept and kept.request_id == request.request_id:
        with suppress(NotFoundError):
            return link.call("GetJob", hhem_pb2.GetJobRequest(job_id=kept.job_id))
    if not request.resume:
        check_data_exists(job, elsewhere=True)
    for is_last_try in (False, False, True):
        request.job.ClearField("files")
        try:
            if answer := _place(link, job, request, kept):
                request.job.files = answer.files
            status = link.call("SubmitJob", request)
            break
        except NotFoundError:  # A head that is restarted forgets the offer, and a folder may appear meanwhile.
            if is_last_try:
                raise
    if answer and answer.keeps_run:
        with explained(run.path):
            run.path.mkdir(parents=True, exist_ok=True)
            (run.path / LOCK).touch()
            earlier = str(run.read_status().get("job_id", ""))
            KeptRun(status.id, request.request_id, job.keep_checkpoints, earlier).write(run.path)
        remember_way(status.id, link.endpoint.way)
    elif kept:
        (run.path / KEPT_NOTE).unlink(missing_ok=True)
    return status


def _place(
    link: Link, job: Job, request: hhem_pb2.SubmitJobRequest, kept: KeptRun | None
) -> pb.OfferFilesResponse | None:
    """None if the head is of a release that takes no files."""
    run = OutputFolder(Path(request.output))
    offer = pb.OfferFilesRequest(team=request.team, job=request.job, inputs=_inputs(job), resume=request.resume)
    offer.output = request.output
    offer.resumed_job = kept.job_id if kept and request.resume else ""
    with _proof(offer, run):
        talk = _Offer(link, offer)
        if (answer := talk.first()) is None:
            return None
        if kept and not (request.resume and answer.keeps_run and not answer.needs_run):
            _catch_up(link, run, kept, resume=request.resume)
        if answer.keeps_run:
            run.check_usable(resume=request.resume)
        if answer.needs_run:
            offer.run_files.extend(_run_files(link, run))
            answer = link.call("OfferFiles", offer)
        answer = talk.settle(answer)
    link.connection.standing = None if answer.keeps_run else StandingOffer.of(job, offer, answer.files)
    return answer


def _catch_up(link: Link, run: OutputFolder, kept: KeptRun, *, resume: bool) -> None:
    """The folder is about to be taken as it is, so it must first have what an earlier job left on the head."""
    try:
        if kept.fetched:
            return
        earlier = link.call("GetJob", hhem_pb2.GetJobRequest(job_id=kept.job_id))
        if not earlier.ended_at:
            raise InputError(f"{run.path}: an unfinished job has this output; cancel it, or give a new folder")
        if earlier.saved_step and not resume:
            raise InputError(f"{run.path}: already holds a run; add --resume to continue it, or give a new folder")
        fetch(link, run.path)
    except NotFoundError:
        if resume and not run.checkpoint_steps():
            raise InputError(
                f"{run.path}: has no checkpoint, and this head does not keep the run of job {kept.job_id}; "
                "submit to the head that does, or leave out --resume"
            ) from None
        if resume:
            log.warning("this head does not keep job %s, so the run goes on from what %s has", kept.job_id, run.path)


@contextmanager
def _proof(offer: pb.OfferFilesRequest, run: OutputFolder) -> Iterator[None]:
    """There is none if the output can only be meant as a folder of the fleet."""
    secret, proof = secrets.token_hex(16), None
    with suppress(OSError):
        folder = next(each for each in (run.path, *run.path.parents) if each.exists())
        if not offer.resume or (run.path / LOCK).exists() or run.checkpoint_steps():
            (path := folder / proof_name(secret)).touch(exist_ok=False)
            proof = path
            offer.proof, offer.proof_folder = secret, str(folder)
    try:
        yield
    finally:
        if proof:
            proof.unlink(missing_ok=True)


def _inputs(job: Job) -> Iterator[pb.Input]:
    count = size = 0
    for name, listing in input_files(job).items():
        paths = (*listing.files, *listing.left_out)
        length = sum(len(str(path)) for path in paths)
        if count + len(paths) > MAX_JOB_FILES or size + length > MAX_LISTED_BYTES // 2:
            log.warning("%s is not sent, since the job has over %d files or too long names for that; every node must "
                        "see it, or else join its files into fewer", name, MAX_JOB_FILES)  # fmt: skip
            continue
        try:
            unread = [pb.InputFile(path=str(path), unread=True) for path in listing.left_out]
            yield pb.Input(name=name, files=[*map(_described, listing.files), *unread])
        except (OSError, ValueError) as error:  # The team's user on the nodes may have other rights.
            log.warning("%s is not sent (%s), so every node must see it", name, error)
        count, size = count + len(paths), size + length


def _described(path: Path) -> pb.InputFile:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        return pb.InputFile(
            path=str(path), bytes=status.st_size, stamp=stamp_of(status), sample=sample_of(file.fileno())
        )


def _run_files(link: Link, run: OutputFolder) -> Iterator[pb.RunFile]:
    newest = list(map(run.checkpoint, run.checkpoint_steps()[-SENT_CHECKPOINTS:]))
    of_training = run.metrics, run.saved_plan, run.base_record, run.model_files, run.tracking, *newest
    tops = run.status, *of_training, run.answers, run.inference_record
    with explained(run.path):
        found = (path for top in tops for path in (top, *top.rglob("*")) if path.is_file())
        sizes = {path: path.stat().st_size for path in found if is_lasting(str(path.relative_to(run.path)))}
        sizes[run.path / LOCK] = 0
        (run.path / LOCK).touch()
    if len(sizes) > MAX_JOB_FILES:
        raise LimitError(f"{run.path}: a run that is sent may have {MAX_JOB_FILES:,} files; put it on a shared disk")
    for path, digest in _digests(link, sizes):
        yield pb.RunFile(name=str(path.relative_to(run.path)), bytes=sizes[path], sha256=digest)


def _digests(link: Link, sizes: Mapping[Path, int]) -> Iterator[tuple[Path, str]]:
    done_bytes, total_bytes = 0, sum(sizes.values())
    for path, size in sizes.items():
        link.tell("Reading", done_bytes, total_bytes)
        yield path, file_digest(path)
        done_bytes += size
    link.tell("Reading", total_bytes, total_bytes)


class _Offer:
    """The rounds in which the head gets what it lacks. Only a file that it does not see is read whole."""

    def __init__(self, link: Link, offer: pb.OfferFilesRequest) -> None:
        self._link, self._offer = link, offer

    def first(self) -> pb.OfferFilesResponse | None:
        try:
            return self._link.call("OfferFiles", self._offer)
        except UniOrchError as error:
            refused = isinstance(error, PermissionDeniedError) and "OfferFiles needs the role" in str(error)
            if refused or "Method not found" in str(error):  # The submission says what is wrong with a token.
                return None
            raise

    def settle(self, answer: pb.OfferFilesResponse) -> pb.OfferFilesResponse:
        for _ in range(MAX_ROUNDS):
            if answer.files:
                return answer
            missing = set(answer.missing)
            inputs = [file for each in self._offer.inputs for file in each.files if file.path in missing]
            if unknown := {Path(file.path): file.bytes for file in inputs if not (file.sha256 or file.unread)}:
                digests = dict(_digests(self._link, unknown))
                for file in inputs:
                    file.sha256 = digests.get(Path(file.path), file.sha256)
            else:
                due = {file.sha256: (Path(file.path), file.bytes) for file in inputs if not file.unread}
                for each in (each for each in self._offer.run_files if each.name in missing):
                    due[each.sha256] = Path(self._offer.output, each.name), each.bytes
                self._upload(due)
            answer = self._link.call("OfferFiles", self._offer, paced=True)
        raise UniOrchError("the head keeps losing the job's files; check its disk, and submit the job again")

    def _upload(self, due: Mapping[str, tuple[Path, int]]) -> None:
        done_bytes, total_bytes = 0, sum(size for _, size in due.values())
        for digest, (path, size) in due.items():
            chunk = job_pb2.UploadChunk(id=digest, total_bytes=size, team=self._offer.team)
            with explained(path), path.open("rb") as file:
                while True:
                    chunk.data = os.pread(
                        file.fileno(), min(CHUNK_BYTES, size - chunk.offset_bytes), chunk.offset_bytes
                    )
                    try:
                        if size and not chunk.data:
                            raise InputError("it has shrunk")
                        chunk.offset_bytes = self._link.call("PutFile", chunk, paced=True).received_bytes
                    except InputError:
                        raise InputError(f"{path}: changed while it was sent; submit the job again") from None
                    self._link.tell("Sending", done_bytes + chunk.offset_bytes, total_bytes)
                    if chunk.offset_bytes >= size:
                        break
            done_bytes += size
