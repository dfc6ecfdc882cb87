"""Fencing: an attempt changes the output folder only by renames from and to a staging folder of its own.

A newer attempt takes that folder away. So whatever an older one was doing when it froze, its next rename fails.
"""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from uniorch.core.errors import StaleAttemptError, UniOrchError
from uniorch.core.formats.files import write_json
from uniorch.core.formats.run_folder import LOCK, FolderBusyError, Holder, OutputFolder, lock_file
from uniorch.train.files import home
from uniorch.train.files.home import Home

# A library that writes into a staging folder may make it again after it was taken away, but without this file.
_TOKEN = "held"


class FolderLostError(UniOrchError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: the output folder was deleted or replaced while the job ran; start the job again")


@dataclass(frozen=True)
class HeldFolder(OutputFolder):
    """An output folder as the workers of one attempt see it."""

    holder: Holder
    home: Home = field(default_factory=home, compare=False)

    @property
    def staging(self) -> Path:
        return self.path / self.holder.name

    def take(self) -> IO[bytes]:
        """On one rank. Refuses another job's folder, but does not wait for an older attempt. Returns the lock."""
        earlier = self._earlier_holders()
        try:
            lock = self.lock()
        except FolderBusyError:
            writers = {each.job_id for each in earlier} or {self.read_status().get("job_id", "")}
            if not self.holder.job_id or writers != {self.holder.job_id}:
                raise
            lock = None
        try:
            self._make_staging(earlier)
            if lock is None:  # A frozen process keeps its lock, but on a file that no longer has the name.
                lock = lock_file(self.staging / LOCK)
                (self.staging / LOCK).replace(self.path / LOCK)
        except BaseException:
            if lock:
                lock.close()
            raise
        return lock

    def join(self) -> None:
        """On the other ranks. One that works in a copy of the folder needs a staging folder there."""
        if self.home.is_remote:
            self.staging.mkdir(parents=True, exist_ok=True)
            (self.staging / _TOKEN).touch()

    def check(self) -> None:
        """Raises unless this attempt still holds the folder."""
        try:
            (self.staging / _TOKEN).stat()
        except (FileNotFoundError, NotADirectoryError):
            if any(each.is_of(self.holder.job_id) for each in self.holders()):
                raise self._superseded() from None
            raise FolderLostError(self.path) from None
        except OSError:
            pass  # It may pass, and says nothing about who holds the folder.

    @contextmanager
    def staged(self, target: Path) -> Iterator[Path]:
        path = self._scratch(target.name)
        self.check()
        try:
            yield path
            self.check()
            if target.parent != self.path:
                target.parent.mkdir(exist_ok=True)
            if path.is_dir():
                self.remove(target)
            path.replace(target)
        except BaseException:
            Home().remove(path)
            self.check()
            raise

    def write_json(self, path: Path, document: Any, *, durable: bool = False) -> None:
        with self.staged(path) as staged:
            write_json(staged, document, durable=durable)

    def move(self, source: Path, target: Path) -> None:
        self.home.rename(source, between := self._scratch(source.name))
        self.home.rename(between, target)

    def remove(self, path: Path) -> None:
        """Nobody sees it half deleted."""
        self.check()
        trash = self._scratch("trash")
        try:
            self.home.rename(path, trash)
        except FileNotFoundError:
            self.check()
            return
        except (OSError, UniOrchError):  # A full disk may have no room for the new name.
            self.check()
            trash = path
        self.home.remove(trash)

    def _scratch(self, name: str) -> Path:
        return self.staging / f"{secrets.token_hex(4)}-{name}"

    def _earlier_holders(self) -> list[Holder]:
        others = [each for each in self.holders() if each != self.holder]
        if any(each.outranks(self.holder) for each in others):
            self.home.remove(self.staging)
            raise self._superseded()
        return others

    def _make_staging(self, earlier: list[Holder]) -> None:
        try:
            self.staging.mkdir()
        except OSError:  # On a full disk, an earlier attempt's folder will do.
            if not earlier:
                raise
            self.home.rename(self.path / earlier[0].name, self.staging)
            for leftover in self.staging.iterdir():
                self.home.remove(leftover)
        (self.staging / _TOKEN).touch()
        self.home.send(self.staging / _TOKEN)
        # Looking again settles a race: of two attempts that have made their folders, at least one sees the other.
        for holder in self._earlier_holders():
            trash = self._scratch("trash")
            try:
                self.home.rename(self.path / holder.name, trash)
            except (OSError, UniOrchError):
                self.home.remove(self.path / holder.name)
            else:  # It may hold most of a checkpoint.
                threading.Thread(target=_discard, args=(self.home, trash), name="discard", daemon=True).start()

    def _superseded(self) -> StaleAttemptError:
        return StaleAttemptError(f"{self.path}: attempt {self.holder.attempt} is over, and may no longer write here")


def _discard(home: Home, path: Path) -> None:
    with suppress(OSError, UniOrchError):  # What stays goes with the next attempt.
        home.remove(path)
