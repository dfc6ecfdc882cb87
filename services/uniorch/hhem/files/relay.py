"""What the head does for a node that does not see a job's files: it reads the inputs, and works in the run's home."""

from __future__ import annotations

import asyncio
import hmac
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from uniorch.core.errors import (
    InputError,
    NotFoundError,
    PermissionDeniedError,
    StaleAttemptError,
    UnavailableError,
    UniOrchError,
)
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.status import JobStatus
from uniorch.core.transfer.inputs import sample_of, stamp_of
from uniorch.hhem.errands.rights import Account, account_of, acting_as
from uniorch.hhem.files.digests import opened
from uniorch.hhem.files.home import Home
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.placement import Placement, Source
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.tasks import Lanes, spawn
from uniorch.rpc.uploads import CHUNK_BYTES
from uniorch.v1 import files_pb2 as pb

# Each job has threads of its own, so that its files hold up no other's, and no long digest a transfer.
TRANSFER_THREADS, DIGEST_THREADS = 16, 4

T = TypeVar("T")


@dataclass
class Served:
    """A job that nodes have called for. ``attempt`` is the newest that has written to its home."""

    entry: Entry
    placement: Placement
    account: Account | None
    attempt: int = 0
    beginning: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def home_account(self) -> Account | None:
        return None if self.placement.is_kept else self.account


class Relay:
    def __init__(self, hub: Hub, jobs: Jobs, fleet: Fleet, teams: Teams) -> None:
        self._hub, self._jobs, self._fleet, self._teams = hub, jobs, fleet, teams
        self._served: dict[str, Served] = {}
        self._endings: set[asyncio.Future[None]] = set()
        self._transfers, self._digesting = Lanes(TRANSFER_THREADS), Lanes(DIGEST_THREADS)

    def adopt(self) -> None:
        """An earlier head may have left markers, which go when their jobs end."""
        for job_id in self._hub.placements.keys() & self._jobs.entries.keys():
            if (entry := self._jobs.entries[job_id]).status.attempt:
                self._serve(entry)

    async def aclose(self) -> None:
        for ending in list(self._endings):
            ending.cancel()

    async def run(self, job_id: str, work: Callable[[], T], *, slow: bool = False) -> T:
        try:
            return await (self._digesting if slow else self._transfers).in_thread(job_id, work)
        except OSError as error:
            raise UniOrchError(
                f"the head cannot read or write the job's files ({error.strerror}); check its disk and permissions"
            ) from None

    async def for_user(self, status: JobStatus, work: Callable[[Home], T], *, slow: bool = False) -> T:
        """An output that the head only sees is the job's for as long as its status says so."""
        placement, unix_user = self._hub.placements.get(status.id), self._teams.unix_user(status.team)

        def as_the_team() -> T:
            if placement and placement.is_kept:
                return work(self._hub.home(placement))
            with acting_as(account_of(unix_user)):
                if placement and placement.home and _job_in(Path(placement.home)) == status.id:
                    return work(self._hub.home(placement))
            raise NotFoundError(f"the head keeps no run of job {status.id}; look in {status.output}")

        return await self.run(status.id, as_the_team, slow=slow)

    async def job_files(self, call: pb.NodeCall, digests_of: Collection[str]) -> pb.JobFiles:
        job = self._authorized(call)
        placement = job.placement

        def describe() -> pb.JobFiles:
            # No node is ever shown a marker of a kept home.
            marker = placement.marker or (placement.home and f"{placement.home}/.uniorch-home-absent")
            answer = pb.JobFiles(home=placement.home or job.entry.status.output, marker=marker)
            with acting_as(job.account):
                if placement.marker:
                    self._markers_folder(placement).touch(Path(placement.marker).name)
                for name, paths in placement.inputs.items():
                    files = [self._described(path, placement.sources[path], name in digests_of) for path in paths]
                    answer.inputs.add(name=name, files=files)
            return answer

        return await self.run(job.entry.status.id, describe, slow=bool(digests_of))

    async def read(self, request: pb.ReadFileRequest) -> bytes:
        job, path, offset = self._authorized(request.call), request.path, max(0, request.offset_bytes)
        if request.WhichOneof("file") == "name":
            return await self._in_home(job, lambda home: home.read(request.name, offset))
        source = job.placement.sources.get(path)
        if source is None or source.unread:
            raise NotFoundError(f"{path:.200} is no input of the job")

        def read() -> bytes:
            stored = source.uploaded and self._hub.store.path(job.placement.team, source.sha256)
            try:
                with acting_as(None if stored else job.account), opened(stored or path) as descriptor:
                    if stored or sample_of(descriptor) == source.sample:
                        return os.pread(descriptor, CHUNK_BYTES, offset)
            except (FileNotFoundError, PermissionError):
                pass
            raise _changed(path)

        return await self.run(job.entry.status.id, read)

    async def listing(self, request: pb.ListRunRequest) -> pb.RunListing:
        job, names = self._authorized(request.call), list(request.names) or [""]
        return await self._in_home(job, lambda home: home.listing(names, digests=request.digests), slow=request.digests)

    async def write(self, piece: pb.WriteRunRequest) -> int:
        job, fence = await self._for_change(piece.call)

        def admit(size: int) -> None:
            if job.placement.is_kept:
                self._hub.store.check_room(job.placement.team, max(0, size), int(not piece.append), take=True)

        return await self._in_home(job, lambda home: home.write(piece, admit, fence))

    async def change(self, request: pb.ChangeRunRequest) -> None:
        job, fence = await self._for_change(request.call)
        name, to = request.name, request.to
        await self._in_home(job, lambda home: home.rename(name, to, fence) if to else home.remove(name, fence))

    def _authorized(self, call: pb.NodeCall) -> Served:
        member = self._fleet.members.get(call.node)
        if member is None or member.access is None:
            raise UnavailableError(f"node '{call.node:.64}' has not joined this head yet")
        if not hmac.compare_digest(member.access.token.encode(), call.node_token.encode()):
            raise PermissionDeniedError(f"node_token is not that of node '{call.node}'")
        entry = self._jobs.entries.get(call.job_id.partition(".")[0])
        if entry is None or not _holds(entry, call.node):
            raise StaleAttemptError(f"node '{call.node}' does not run job '{call.job_id:.64}'")
        return self._served.get(entry.status.id) or self._serve(entry)

    def _serve(self, entry: Entry) -> Served:
        status, unix_user = entry.status, self._teams.unix_user(entry.status.team)
        placement = self._hub.placements.get(status.id) or Placement(status.team, "")
        job = self._served[status.id] = Served(entry, placement, account_of(unix_user))
        self._endings.add(ending := spawn(self._clean_up_after(job)))
        ending.add_done_callback(self._endings.discard)
        return job

    async def _clean_up_after(self, job: Served) -> None:
        while not job.entry.status.ended:
            await job.entry.changed.wait()
        del self._served[job.entry.status.id]

        def clean(home: Home) -> None:
            if job.placement.marker:
                self._markers_folder(job.placement).remove(Path(job.placement.marker).name, lambda: None)
            home.drop_partial_files()

        with suppress(UniOrchError):
            await self._in_home(job, clean)

    async def _for_change(self, call: pb.NodeCall) -> tuple[Served, Callable[[], None]]:
        job = self._authorized(call)

        def fence() -> None:
            if job.entry.status.attempt != call.attempt or not _holds(job.entry, call.node):
                raise StaleAttemptError(f"attempt {call.attempt} of job {job.entry.status.id} is over")

        def begin(home: Home) -> None:
            """The workers that guard an output may not see this one."""
            if not (job.attempt or job.placement.is_kept or _job_in(home.path) == job.entry.status.id):
                OutputFolder(home.path).check_usable(resume=job.entry.resume)
                home.touch(LOCK)
            home.drop_partial_files(but_of_attempt=call.attempt)

        fence()
        if job.attempt != call.attempt:
            async with job.beginning:
                if job.attempt != call.attempt:
                    fence()
                    await self._in_home(job, begin)
                    job.attempt = call.attempt
        return job, fence

    async def _in_home(self, job: Served, work: Callable[[Home], T], *, slow: bool = False) -> T:
        if not job.placement.home:
            raise InputError(f"{job.entry.status.output}: the head does not hold this run, so every node must see it")

        def as_the_team() -> T:
            with acting_as(job.home_account):
                return work(self._hub.home(job.placement))

        return await self.run(job.entry.status.id, as_the_team, slow=slow)

    def _markers_folder(self, placement: Placement) -> Home:
        above = len(Path(placement.output).parts) - len(Path(placement.marker).parent.parts)
        return self._hub.home(Placement("", "", home=str([Path(placement.home), *Path(placement.home).parents][above])))

    def _described(self, path: str, source: Source, with_digest: bool) -> pb.InputFile:
        """Nodes that see the head's own file use it as it is now. Others get it only while it is what was offered."""
        file = pb.InputFile(
            path=path, bytes=source.bytes, sha256=source.sha256, stamp=source.stamp, unread=source.unread
        )
        if source.uploaded or source.unread:
            return file
        with suppress(OSError), opened(path) as descriptor:
            status = os.fstat(descriptor)
            file.stamp = stamp_of(status)
            if with_digest and sample_of(descriptor) == source.sample:
                file.sha256 = self._hub.digests.of(descriptor, status)
        if with_digest and not file.sha256:
            raise _changed(path)
        return file


def _job_in(folder: Path) -> str | None:
    return OutputFolder(folder).read_status().get("job_id")


def _holds(entry: Entry, node: str) -> bool:
    return any(device.startswith(f"{node}/") for device in entry.status.devices)


def _changed(path: str) -> InputError:
    return InputError(f"{path}: has changed or gone since the job was submitted; submit it again")
