"""The table of placements: from a caller's offer, through the job's life, to the pruning of what nobody needs."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from uniorch.core.caller import Caller
from uniorch.core.errors import InputError, LimitError, NotFoundError, UniOrchError
from uniorch.core.formats.files import check_format_version, link_or_copy, read_json, sync, write_text
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.core.transfer.names import checked_name
from uniorch.hhem.errands import Errands
from uniorch.hhem.files.digests import Digests
from uniorch.hhem.files.home import Home
from uniorch.hhem.files.placement import FORMAT_VERSION, Placement, surveyed
from uniorch.hhem.files.store import FileStore
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.channels import SLOW_CALL_SECONDS
from uniorch.rpc.uploads import Assembly
from uniorch.v1 import files_pb2 as pb

# An upload that no job needs is kept this long for the next submission, or the shorter time if its team lacks room.
UNNEEDED_SECONDS, UNNEEDED_SECONDS_IF_FULL = 86_400.0, 600.0
# Offers wait in memory for their submission. The oldest go once they list this many files in all.
MAX_OFFERED_FILES = 200_000
# A record of up to so many files, if it need not be synced, is written sooner than a thread is woken.
FEW_FILES = 100
# Looking at an offer may take longer for the files that are compared whole, as if from a slow disk.
HASHED_BYTES_PER_SECOND = 2e7
NO_SUCH_OFFER = "files: the team has made no such offer for this output; offer the job's files again"

_PLACEMENT = TypeAdapter(Placement)

log = logging.getLogger(__name__)


class Hub:
    """``placements`` are by job id: those of unfinished jobs, and those of runs that are kept."""

    def __init__(self, folder: Path, jobs: Jobs, teams: Teams, errands: Errands) -> None:
        self.store, self.digests, self._assembly = FileStore(folder), Digests(), Assembly()
        self._jobs, self._teams, self._records = jobs, teams, folder / "jobs"
        self._errands = errands
        self._offers: dict[str, Placement] = {}
        self._offered_files = 0
        self._records.mkdir(exist_ok=True)
        self.placements: dict[str, Placement] = {}
        for path in self._records.glob("*.json"):
            if placement := _stored(path):
                if placement.is_kept:  # The state folder may have been moved, or restored elsewhere.
                    placement.home = str(self.store.runs(placement.team).resolve() / Path(placement.home).name)
                self.placements[path.stem] = placement

    def home(self, placement: Placement) -> Home:
        return Home(Path(placement.home), self.digests, self._assembly)

    def home_of(self, status: JobStatus) -> Path:
        """The folder in which the head finds a job's run."""
        placement = self.placements.get(status.id)
        return Path(placement.home if placement and placement.is_kept else status.output)

    def by_id(self, files: str | None) -> Placement | None:
        if files is None or files in self._offers:
            return self._offers.get(files or "")
        return next((each for each in self.placements.values() if each.id == files), None)

    async def offer(self, caller: Caller, job: Job, offer: pb.OfferFilesRequest) -> pb.OfferFilesResponse:
        """``caller`` has the team that the job will have."""
        self._teams.refresh()
        team, to_hash = caller.team, sum(max(0, f.bytes) for each in offer.inputs for f in each.files if f.sha256)
        work = partial(surveyed, offer.SerializeToString(), job, team, self._teams.unix_user(team), caller.is_admin)
        extra_seconds = min(to_hash / HASHED_BYTES_PER_SECOND, SLOW_CALL_SECONDS)
        placement, is_kept = await self._errands.read(
            team, f"{job.source}: looking at its files", work, extra_seconds=extra_seconds
        )
        if is_kept and offer.resume and not offer.run_files:
            earlier = self.placements.get(offer.resumed_job)
            same = earlier and earlier.is_kept and (earlier.team, earlier.output) == (team, placement.output)
            if not (earlier and same and Path(earlier.home).exists()):
                return pb.OfferFilesResponse(keeps_run=True, needs_run=True)
            placement.home = earlier.home
        elif is_kept:
            placement.home = str(self.store.runs(team).resolve() / placement.id)
            placement.seed = {checked_name(file.name): file.sha256 for file in offer.run_files}
        if missing := await asyncio.to_thread(self._missing, placement, offer.run_files if placement.seed else ()):
            await self.make_room(team, sum(missing.values()), len(missing))
            return pb.OfferFilesResponse(missing=missing, keeps_run=placement.is_kept)
        self._offers[placement.id] = placement
        self._offered_files += _weight(placement)
        while self._offered_files > MAX_OFFERED_FILES:
            self._offered_files -= _weight(self._offers.pop(next(iter(self._offers))))
        return pb.OfferFilesResponse(files=placement.id, keeps_run=placement.is_kept)

    def offered(self, team: str, files: str, output: str) -> tuple[Placement, str]:
        """With it comes a path that must not exist, if the offer was made for another output."""
        placement, output, absent = self._offers.get(files), os.path.normpath(output), ""
        if placement and placement.output != output and (placement := placement.moved_to(output)):
            absent = placement.first_new_folder
        if placement is None or placement.team != team:
            raise NotFoundError(NO_SUCH_OFFER)
        return placement, absent

    def is_in_use(self, placement: Placement) -> bool:
        """Whether an unfinished job has the same kept home."""
        return placement.is_kept and any(self.placements[each].home == placement.home for each in self._unfinished())

    async def prepare(self, job_id: str, placement: Placement) -> None:
        """Puts on the disk what a job that is about to be accepted needs. If it is not, the sweep removes that."""

        def write() -> None:
            if placement.is_kept:
                self._seed(placement)
            write_text(self._records / f"{job_id}.json", _PLACEMENT.dump_json(placement).decode(), durable=durable)
            if durable:
                sync(self._records)

        durable = placement.is_kept or bool(placement.uploads)
        try:
            if durable or len(placement.sources) > FEW_FILES:
                await asyncio.to_thread(write)
            else:
                write()
        except OSError as error:
            raise UniOrchError(f"the head cannot store the job's files ({error.strerror}); free some space") from None

    async def drop(self, status: JobStatus) -> None:
        if not ((placement := self.placements.get(status.id)) and placement.is_kept):
            raise NotFoundError(f"the head keeps no run of job {status.id}")
        home = placement.home
        jobs = [job_id for job_id, each in self.placements.items() if each.home == home]
        if unfinished := self._jobs.entries.keys() & jobs:
            raise InputError(f"job {min(unfinished)} still needs this run; wait for it, or cancel it")
        for job_id in jobs:
            del self.placements[job_id]
        await self.sweep(at_once=[home, *(str(self._records / f"{job_id}.json") for job_id in jobs)])

    async def make_room(self, team: str, size: int, count: int) -> None:
        try:
            await asyncio.to_thread(self.store.check_room, team, size, count)
        except LimitError:
            await self.sweep()
            await self.prune_uploads(UNNEEDED_SECONDS_IF_FULL)
            await asyncio.to_thread(self.store.check_room, team, size, count)

    async def sweep(self, at_once: list[str] | None = None) -> None:
        """Forgets the jobs that are over, and removes the runs that are left without one."""
        released = []
        for job_id in self.placements.keys() - self._jobs.entries.keys():
            status = self._jobs.status(job_id)
            seconds = self.store.keep_seconds if self.placements[job_id].is_kept else 0
            if status is None or time.time() - status.ended_at >= seconds:
                released.append(self.placements.pop(job_id))
        wanted = {each.home for each in self.placements.values()}
        wanted |= {str(self._records / f"{job}.json") for job in self.placements}

        def remove() -> None:
            for placement in released:
                for digest in placement.uploads:
                    self.store.has(placement.team, digest, 0)  # Their time begins now.
            for path in (*self._records.iterdir(), *self.store.root.resolve().glob("runs/*/*")):
                with suppress(OSError):
                    is_old = time.time() - path.stat().st_mtime > UNNEEDED_SECONDS_IF_FULL
                    if str(path) not in wanted and (is_old or str(path) in (at_once or ())):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()

        await asyncio.to_thread(remove)

    async def prune_uploads(self, seconds: float = UNNEEDED_SECONDS, *, dry_run: bool = False) -> list[int]:
        """Those that no job has needed for that long. Returns their sizes."""
        needing = list(self.placements.values())

        def remove() -> list[int]:
            needed = {self.store.path(each.team, digest) for each in needing for digest in each.uploads}
            return self.store.sweep(needed, seconds, dry_run=dry_run)

        return await asyncio.to_thread(remove)

    def _unfinished(self) -> set[str]:
        return self.placements.keys() & self._jobs.entries.keys()

    def _missing(self, placement: Placement, run_files: Iterable[pb.RunFile]) -> dict[str, int]:
        """The size of each file that must yet be sent, or 0 for one whose digest the head must first be told."""
        uploads = {path: each for path, each in placement.sources.items() if each.uploaded}
        wanted: dict[str, Any] = {**uploads, **{file.name: file for file in run_files}}
        return {
            name: file.bytes if file.sha256 else 0
            for name, file in wanted.items()
            if not (file.sha256 and self.store.has(placement.team, file.sha256, file.bytes))
        }

    def _seed(self, placement: Placement) -> None:
        """Only a checkpoint's files never change, and so may share their space with the uploads."""
        run = OutputFolder(Path(placement.home))
        if run.path.name != placement.id and not run.path.exists():
            raise NotFoundError("the run to resume has just been removed from the head; offer its files again")
        run.path.mkdir(parents=True, exist_ok=True)
        os.utime(run.path)
        if (run.path / LOCK).exists():
            return
        for name, digest in placement.seed.items():
            if name == LOCK:
                continue
            (target := run.path / name).parent.mkdir(parents=True, exist_ok=True)
            copy: Callable[[Path, Path], object] = (
                link_or_copy if run.checkpoints in target.parents else shutil.copyfile
            )
            copy(self.store.path(placement.team, digest), target)
        (run.path / LOCK).touch()
        for path in (*run.path.rglob("*"), run.path, run.path.parent):
            sync(path)
        placement.seed = {}


def _stored(path: Path) -> Placement | None:
    """One of a newer version is refused, and a damaged one is not."""
    document = None
    with suppress(InputError):
        document = read_json(path)
    if document is not None:
        check_format_version(path, document, FORMAT_VERSION)
        with suppress(ValidationError):
            return _PLACEMENT.validate_python(document)
    log.warning("%s is damaged, so every node of that job must see its files", path)
    return None


def _weight(placement: Placement) -> int:
    return 20 + len(placement.sources) + len(placement.seed)
