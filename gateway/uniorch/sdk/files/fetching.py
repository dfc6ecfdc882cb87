"""Brings a run that the head keeps into its output folder."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniorch.core.data.cache import file_digest
from uniorch.core.errors import NotFoundError, PermissionDeniedError, UniOrchError
from uniorch.core.formats.checkpoints import DamagedError, verify
from uniorch.core.formats.checkpoints.best import best_step
from uniorch.core.formats.files import link_or_copy, sync
from uniorch.core.formats.run_folder import MANIFEST, STATUS, OutputFolder
from uniorch.core.status import JobEvent, JobStatus
from uniorch.core.transfer.names import checked_name
from uniorch.core.worker_protocol import Saved
from uniorch.rpc.convert import from_message
from uniorch.rpc.uploads import hash_of
from uniorch.sdk.files.kept import KeptRun
from uniorch.sdk.files.link import Link
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import hhem_pb2

# A running job may replace a file between the listing and the reading.
MAX_TRIES = 5
FOLLOW_SECONDS = 10.0

_SCRATCH = ".uniorch-fetching"


class ChangedError(UniOrchError):
    """A file is not what the head's listing said."""


def is_lasting(name: str) -> bool:
    """Whether a run's file belongs to its result, and not only to the workers."""
    parts = name.split("/")
    is_hidden = any(part.startswith(".") and part != ".metadata" for part in parts)
    return parts[0] not in ("tokens", "copies") and not is_hidden


def fetch(link: Link, folder: Path) -> JobStatus | None:
    """Returns the job's status. None if the head keeps no run for the folder, or if the folder has all of it."""
    if (kept := KeptRun.of(folder)) is None or kept.fetched:
        return None
    try:
        with _turn(folder):
            for tries_left in reversed(range(MAX_TRIES)):
                status = from_message(link.call("GetJob", hhem_pb2.GetJobRequest(job_id=kept.job_id)), JobStatus)
                files = link.call("ListKeptRun", pb.KeptRunRequest(job_id=kept.job_id)).files
                try:
                    _Fetch(link, OutputFolder(folder), kept).take(files)
                    break
                except ChangedError:
                    if not tries_left:
                        raise
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            if status.ended and KeptRun.of(folder) == kept:
                details: dict[str, Any] = {"error": status.error} if status.error else {}
                if status.state != "succeeded":  # The head may not have got to that yet.
                    OutputFolder(folder).mark(status.id, status.state, overrule=True, **details)
                replace(kept, fetched=True).write(folder)
            return status
    except OSError as error:
        raise UniOrchError(
            f"{folder}: the run cannot be stored here ({error.strerror}); mend that, then run 'uniorch fetch' on it"
        ) from None


class Follower:
    """Keeps the output of a job that is being watched up to date, if that is on this machine.

    ``quiet`` serves the thread that fetches while the job runs, and ``link`` the last fetch.
    """

    def __init__(self, link: Link, quiet: Link) -> None:
        self._link, self._quiet = link, quiet
        self._folder: Path | None = None
        self._due, self._closed = threading.Event(), False

    def note(self, event: JobEvent) -> bool:
        """Does not block. Returns whether :meth:`finish` is due."""
        if isinstance(event, Saved):
            self._due.set()
        elif isinstance(event, JobStatus):
            if self._folder is None and _is_for(event):
                self._folder = Path(event.output)
                threading.Thread(target=self._keep_fetching, args=(self._folder,), daemon=True).start()
            return bool(self._folder and event.ended)
        return False

    def finish(self) -> None:
        self._stop_thread()
        with suppress(PermissionDeniedError):  # A viewer may follow the job, but not have its weights.
            assert self._folder is not None
            fetch(self._link, self._folder)

    def close(self) -> None:
        self._stop_thread()
        self._link.stop()

    def _stop_thread(self) -> None:
        self._closed = True
        self._quiet.stop()
        self._due.set()

    def _keep_fetching(self, folder: Path) -> None:
        while True:
            self._due.wait(FOLLOW_SECONDS)
            self._due.clear()
            if self._closed:
                return
            with suppress(UniOrchError):  # The last fetch tells what still fails.
                fetch(self._quiet, folder)


def _is_for(status: JobStatus) -> bool:
    with suppress(UniOrchError, OSError):
        kept = KeptRun.of(Path(status.output)) if status.output and os.access(status.output, os.W_OK) else None
        return bool(kept and kept.job_id == status.id and not kept.fetched)
    return False


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    with (folder / f"{_SCRATCH}.lock").open("ab") as file:
        with suppress(OSError):  # Some cluster file systems are mounted without locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _Fetch:
    """One pass over a listing. A file gets its name once it is verified, and a checkpoint once it is whole."""

    def __init__(self, link: Link, run: OutputFolder, kept: KeptRun) -> None:
        self._link, self._run, self._kept, self._scratch = link, run, kept, run.path / _SCRATCH
        self._done_bytes = self._total_bytes = 0

    def take(self, listing: Sequence[pb.RunFile]) -> None:
        run, loose, checkpoints = self._run, [], defaultdict[Path, list[pb.RunFile]](list)
        for file in (each for each in listing if is_lasting(checked_name(each.name))):
            parts = file.name.split("/")
            if parts[0] == run.checkpoints.name and len(parts) > 2:
                checkpoints[run.checkpoints / parts[1]].append(file)
            elif not self._has(file):
                loose.append(file)
        due = {folder: files for folder, files in checkpoints.items() if self._lacks(folder, files)}
        self._total_bytes = sum(file.bytes for files in (loose, *due.values()) for file in files)
        self._scratch.mkdir(exist_ok=True)
        for file in (each for each in loose if each.name != STATUS):
            self._place(self._download(file), run.path / file.name)
        for folder in sorted(due, reverse=True):
            self._take_checkpoint(folder, due[folder])
        self._rotate(checkpoints.keys())
        for file in (each for each in loose if each.name == STATUS):
            self._place(self._download(file), self._scratch / STATUS)
            # Until a resumed job starts, the head has the status of the one before.
            if OutputFolder(self._scratch).read_status().get("job_id") == self._kept.job_id:
                self._place(self._scratch / STATUS, run.status)

    def _has(self, file: pb.RunFile) -> bool:
        path = self._run.path / file.name
        return path.is_file() and path.stat().st_size == file.bytes and file_digest(path) == file.sha256

    def _lacks(self, folder: Path, files: list[pb.RunFile]) -> bool:
        """Where the two copies of a checkpoint differ, the damage may be in the head's."""
        manifests = [file for file in files if self._run.path / file.name == folder / MANIFEST]
        if not manifests or all(map(self._has, files)):
            return False
        return not (self._has(manifests[0]) and _is_intact(folder))

    def _take_checkpoint(self, folder: Path, files: list[pb.RunFile]) -> None:
        shutil.rmtree(staging := self._scratch / folder.name, ignore_errors=True)
        for file in files:
            (path := staging / (self._run.path / file.name).relative_to(folder)).parent.mkdir(
                parents=True, exist_ok=True
            )
            link_or_copy(self._download(file), path)
        sync(staging)
        if folder.exists():
            if not _is_intact(staging) and _is_intact(folder):
                return
            self._discard(folder)
        self._place(staging, folder)
        for file in files:
            self._partial(file).unlink(missing_ok=True)

    def _rotate(self, on_head: Collection[Path]) -> None:
        """Only what the head has rotated away too, never the best, and only behind a checkpoint that is intact."""
        keep, folders = self._kept.keep_checkpoints, list(map(self._run.checkpoint, self._run.checkpoint_steps()))
        keep = len(on_head) if keep is None else keep
        spared = {*on_head, self._run.checkpoint(best_step(self._run) or 0)}
        old = [folder for folder in folders[:-keep] if folder not in spared] if keep else []
        if old and any(map(_is_intact, reversed(folders[-keep:]))):
            for folder in old:
                self._discard(folder)

    def _discard(self, folder: Path) -> None:
        shutil.rmtree(aside := self._scratch / "old", ignore_errors=True)
        shutil.rmtree(folder.rename(aside))

    def _place(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        sync(target.parent)

    def _partial(self, file: pb.RunFile) -> Path:
        return self._scratch / hashlib.sha256(f"{file.name}\0{file.sha256}".encode()).hexdigest()

    def _download(self, file: pb.RunFile) -> Path:
        """It goes on where an earlier fetch ended. Metrics and answers mostly grow, so they go on from the folder's."""
        partial, before = self._partial(file), self._done_bytes
        own = self._run.path / file.name
        if own in (self._run.metrics, self._run.answers) and own.exists() and not partial.exists():
            shutil.copyfile(own, partial)
        for _ in range(2):
            with partial.open("a+b") as target:
                digest = hash_of(target.fileno(), size := target.tell())
                while size < file.bytes and (data := self._read(file.name, size)[: file.bytes - size]):
                    size += target.write(data)
                    digest.update(data)
                    self._link.tell("Fetching", before + min(size, file.bytes - 1), self._total_bytes)
                target.flush()
                os.fsync(target.fileno())
            if digest.hexdigest() == file.sha256:
                self._done_bytes += file.bytes
                self._link.tell("Fetching", self._done_bytes, self._total_bytes)
                return partial
            partial.unlink()
        raise ChangedError(f"{self._run.path / file.name}: the head's copy does not match its digest; fetch it again")

    def _read(self, name: str, offset_bytes: int) -> bytes:
        request = pb.ReadKeptRunRequest(job_id=self._kept.job_id, name=name, offset_bytes=offset_bytes)
        try:
            return self._link.call("ReadKeptRun", request, paced=True).data
        except NotFoundError as error:
            raise ChangedError(str(error)) from None


def _is_intact(folder: Path) -> bool:
    with suppress(DamagedError):
        verify(folder)
        return True
    return False
