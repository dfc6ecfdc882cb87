"""The table of placements: from a caller's offer, through the job's life, to the pruning of what nobody needs."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from uniorch.core.caller import Caller
from uniorch.core.errors import InputError, LimitError, NotFoundError, UniOrchError
from uniorch.core.formats.files import check_format_version, link_or_copy, sync, write_text
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.hhem.files.digests import Digests
from uniorch.hhem.files.home import Home
from uniorch.hhem.files.placement import FORMAT_VERSION, Placement, Survey
from uniorch.hhem.files.rights import account_of
from uniorch.hhem.files.store import FileStore
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.uploads import Assembly
from uniorch.v1 import files_pb2 as pb

# An upload that no job needs is kept this long for the next submission, or the shorter time if its team lacks room.
UNNEEDED_SECONDS, UNNEEDED_SECONDS_IF_FULL = 86_400.0, 600.0
# Offers wait in memory for their submission. The oldest go once they list this many files in all.
MAX_OFFERED_FILES = 200_000

_PLACEMENT = TypeAdapter(Placement)

log = logging.getLogger(__name__)


class Hub:
    """``placements`` are by job id: those of unfinished jobs, and those of runs that are kept."""

    def __init__(self, folder: Path, jobs: Jobs, teams: Teams) -> None:
        self.store, self.digests, self._assembly = FileStore(folder), Digests(), Assembly()
        self._jobs, self._teams, self._records = jobs, teams, folder / "jobs"
        self._offers: dict[str, Placement] = {}
        self._offered_files = 0
        self._records.mkdir(exist_ok=True)
        self.placements: dict[str, Placement] = {}
        for path in self._records.glob("*.json"):
            try:
                check_format_version(path, document := {**json.loads(path.read_bytes())}, FORMAT_VERSION)
                self.placements[path.stem] = _PLACEMENT.validate_python(document)
            except (OSError, TypeError, ValueError):
                log.warning("%s is damaged, so every node of that job must see its files", path)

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
        survey, unix_user = Survey(offer, caller.team, self.store, self.digests), self._teams.unix_user(caller.team)
        placement, earlier = survey.placement, self.placements.get(offer.resumed_job)

        owner = caller.team, placement.output

        def look() -> bool:
            """Returns whether the run that is resumed must be sent."""
            account = account_of(unix_user) if unix_user else None
            trusted, may_write = bool(offer.output and (caller.is_admin or account)), bool(account or not unix_user)
            survey.place_inputs(job, account, trusted=trusted)
            if not (offer.output and survey.place_output(account, trusted=trusted, may_write=may_write)):
                return False
            if offer.resume and not offer.run_files:
                if not (
                    earlier
                    and earlier.is_kept
                    and (earlier.team, earlier.output) == owner
                    and Path(earlier.home).exists()
                ):
                    return True
                placement.home = earlier.home
            else:
                survey.place_run()
            return False

        if await asyncio.to_thread(look):
            return pb.OfferFilesResponse(keeps_run=True, needs_run=True)
        if survey.missing:
            await self.make_room(caller.team, sum(survey.missing.values()), len(survey.missing))
            return pb.OfferFilesResponse(missing=survey.missing, keeps_run=placement.is_kept)
        self._offers[placement.id] = placement
        self._offered_files += _weight(placement)
        while self._offered_files > MAX_OFFERED_FILES:
            self._offered_files -= _weight(self._offers.pop(next(iter(self._offers))))
        return pb.OfferFilesResponse(files=placement.id, keeps_run=placement.is_kept)

    def offered(self, team: str, files: str, output: str) -> Placement:
        placement, output = self._offers.get(files), os.path.normpath(output)
        if placement and placement.output != output:
            placement = placement.moved_to(output)
        if placement is None or placement.team != team:
            raise NotFoundError("files: the team has made no such offer for this output; offer the job's files again")
        return placement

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
            # A small file that is not synced is written sooner than a thread is woken.
            await asyncio.to_thread(write) if durable or len(placement.sources) > 100 else write()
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
            await self.sweep(UNNEEDED_SECONDS_IF_FULL)
            await asyncio.to_thread(self.store.check_room, team, size, count)

    async def sweep(self, unneeded_seconds: float = UNNEEDED_SECONDS, at_once: list[str] | None = None) -> None:
        """Forgets the jobs that are over, and removes the runs and uploads that are left without one."""
        released = []
        for job_id in self.placements.keys() - self._jobs.entries.keys():
            status = self._jobs.status(job_id)
            seconds = self.store.keep_seconds if self.placements[job_id].is_kept else 0
            if status is None or time.time() - status.ended_at >= seconds:
                released.append(self.placements.pop(job_id))
        needing = list(self.placements.values())
        wanted = {*(each.home for each in needing), *(str(self._records / f"{job}.json") for job in self.placements)}

        def remove() -> None:
            for placement in released:
                for digest in placement.uploads:
                    self.store.has(placement.team, digest, 0)  # Their time begins now.
            for path in (*self._records.iterdir(), *self.store.root.resolve().glob("runs/*/*")):
                with suppress(OSError):
                    is_old = time.time() - path.stat().st_mtime > UNNEEDED_SECONDS_IF_FULL
                    if str(path) not in wanted and (is_old or str(path) in (at_once or ())):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.store.sweep({self.store.path(e.team, d) for e in needing for d in e.uploads}, unneeded_seconds)

        await asyncio.to_thread(remove)

    def _unfinished(self) -> set[str]:
        return self.placements.keys() & self._jobs.entries.keys()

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


def _weight(placement: Placement) -> int:
    return 20 + len(placement.sources) + len(placement.seed)
