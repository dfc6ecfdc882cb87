"""The head's upkeep of its state: it checks the database, copies it, and prunes what is old."""

from __future__ import annotations

import asyncio
import itertools
import logging
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial

from uniorch.core.errors import InputError
from uniorch.core.resources import Script
from uniorch.core.status import Problem, Pruned
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.files.hub import UNNEEDED_SECONDS, Hub
from uniorch.hhem.state.backup import copy_database
from uniorch.hhem.state.database import AUTOMATIC_BACKUP, FILE_NAME, find_damage
from uniorch.rpc.tasks import Lanes
from uniorch.rpc.uploads import KEEP_SECONDS
from uniorch.rpc.vitals import LOW_DISK_BYTES

SAVE_SECONDS, PRUNE_SECONDS = 1.0, 600.0
# The database is checked, and copied, at most this often, and so seldom that it takes at most this part of the time.
CHECK_SECONDS, BACKUP_SECONDS, BUSY_SHARE = 10.0, 3600.0, 0.005
# The head's start comes first.
FIRST_PAUSE_SECONDS = 2.0
# An upload may be younger than its job, which is about to be submitted.
LEAST_UPLOAD_SECONDS = 600.0
VACUUM_PAGES = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retention:
    """How long after a job's end its log and its record stay, and how long an upload does once no job needs it.

    None keeps the first two for ever. It keeps a script's folder for an hour, and other uploads for a day.
    """

    logs_seconds: float | None = None
    jobs_seconds: float | None = None
    uploads_seconds: float | None = None


class Upkeep:
    def __init__(self, wiring: Wiring, hub: Hub, retention: Retention) -> None:
        self._wiring, self._hub, self.retention = wiring, hub, retention
        self._store, self._database = wiring.jobs.store, wiring.jobs.store.database
        self._pruning, self._threads = asyncio.Lock(), Lanes(1)
        self._damage = ""
        wiring.vitals.checks.append(self._problems)

    async def run(self) -> None:
        await asyncio.sleep(FIRST_PAUSE_SECONDS)
        await self._wiring.errands.warm_up()
        loops = {"saving": self._keep_saved, "the database's check": self._keep_checked, "pruning": self._keep_pruned}
        await asyncio.gather(*itertools.starmap(self._wiring.vitals.keep_running, loops.items()))

    async def prune(self, retention: Retention, *, dry_run: bool = False) -> Pruned:
        """A job stays whole for as long as the head keeps its run."""
        if not all(each is None or each >= 0 for each in vars(retention).values()):
            raise InputError("an age should be a number of seconds, of 0 or more")
        async with self._pruning:
            uploads = await self._prune_uploads(retention.uploads_seconds, dry_run)
            jobs = {job_id: size async for job_id, size in self._prune_jobs(retention.jobs_seconds, True, dry_run)}
            logs = [
                size async for job, size in self._prune_jobs(retention.logs_seconds, False, dry_run) if job not in jobs
            ]
            while (jobs or logs) and not dry_run and self._database.give_back_space(VACUUM_PAGES):
                await asyncio.sleep(0)
        return Pruned(len(logs), len(jobs), len(uploads), sum([*logs, *jobs.values(), *uploads]))

    def _problems(self) -> Iterator[Problem]:
        if damage := self._database.damage or self._damage:
            yield Problem("database", damage)
        elif self._wiring.jobs.unsaved:
            yield Problem("disk", "the job database cannot be written, so a restart would undo the latest changes")

    async def _keep_saved(self) -> None:
        while True:
            self._wiring.jobs.save()
            self._wiring.fleet.save()
            self._database.keep_reserve()
            await asyncio.sleep(SAVE_SECONDS)

    async def _keep_checked(self) -> None:
        """Only a database that has just passed its check replaces the copy."""
        while True:
            began_at = time.monotonic()
            finding = await self._threads.in_thread(None, partial(find_damage, self._database.path))
            if finding and not self._damage:
                log.error("%s", self._database.describe_damage(finding))
            self._damage = finding and self._database.describe_damage(finding)
            if not (finding or self._database.damage):
                await self._copy_if_due()
            await asyncio.sleep(max(CHECK_SECONDS, (time.monotonic() - began_at) / BUSY_SHARE))

    async def _copy_if_due(self) -> None:
        path = self._database.path
        copy = path.parent / AUTOMATIC_BACKUP / FILE_NAME
        is_due = not copy.exists() or time.time() - copy.stat().st_mtime > BACKUP_SECONDS
        has_room = shutil.disk_usage(path.parent).free > path.stat().st_size + LOW_DISK_BYTES
        if is_due and has_room and self._store.has_jobs():
            await self._threads.in_thread(None, partial(copy_database, path, copy.parent))

    async def _keep_pruned(self) -> None:
        while True:
            await self._hub.sweep()
            await self.prune(self.retention)
            await asyncio.sleep(PRUNE_SECONDS)

    async def _prune_uploads(self, seconds: float | None, dry_run: bool) -> list[int]:
        uploads, entries = self._wiring.uploads, self._wiring.jobs.entries.values()
        scripts = ((each.status.team, each.work) for each in entries if isinstance(each.work, Script))
        needed = {uploads.path(team, script.upload) for team, script in scripts if script.upload}
        seconds = None if seconds is None else max(seconds, LEAST_UPLOAD_SECONDS)
        sizes = await asyncio.to_thread(uploads.sweep, needed, seconds or KEEP_SECONDS, dry_run=dry_run)
        return sizes + await self._hub.prune_uploads(seconds or UNNEEDED_SECONDS, dry_run=dry_run)

    async def _prune_jobs(self, seconds: float | None, whole: bool, dry_run: bool) -> AsyncIterator[tuple[str, int]]:
        """Each job with the bytes that it gives up. Other work goes on in between."""
        moment, after = time.time() - (seconds or 0), (-1.0, 0)
        while seconds is not None and (rows := self._store.ended_before(moment, after, with_log=not whole)):
            after = rows[-1][:2]
            for _, _, job_id in rows:
                if whole and (placement := self._hub.placements.get(job_id)) and placement.is_kept:
                    continue
                size = self._store.record_bytes(job_id) if whole else 0
                for part_bytes in self._store.log.prune(job_id, whole=whole, dry_run=dry_run):
                    size += part_bytes
                    await asyncio.sleep(0)
                if not dry_run:
                    self._store.mark_pruned(job_id, whole=whole)
                yield job_id, size
