"""A team's files on a node that cannot see the originals: a cache by SHA-256, and a working folder for each worker.

A working folder holds hard links into the cache, so a file with a second name is in use, and is never evicted.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from uniorch.core.data.cache import content_digest, limit_bytes, locked, newest_first
from uniorch.core.errors import UnavailableError
from uniorch.core.formats.files import link_or_copy
from uniorch.core.formats.units import format_bytes

LIMIT_VARIABLE = "UNIORCH_FILE_CACHE_GB"
DEFAULT_LIMIT_GB = 100
MAX_ENTRIES = 200_000

# A smaller file is copied, so that a factory may change its own.
_LINKED_BYTES = 1 << 20
_WHOLE, _PARTIAL = "whole", "partial"


class FileCache:
    """A folder for each digest. Whoever fills, links or removes one holds its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries, self._working = folder / "sha256", folder / "workers"
        self._limit_bytes = limit_bytes(LIMIT_VARIABLE, DEFAULT_LIMIT_GB)

    def working_folder(self, held: ExitStack) -> Path:
        """A new folder, which no sweep removes until ``held`` is closed or the process ends."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._working.mkdir(exist_ok=True)
        while not held.enter_context(locked(folder := Path(tempfile.mkdtemp(dir=self._working)), wait=True)):
            pass  # A sweep took it before it was locked.
        return folder

    def place(
        self, digest: str, size_bytes: int, target: Path, fetch: Callable[[Path], None], advance: Callable[[], None]
    ) -> None:
        """Puts that content at ``target``. If the cache lacks it, ``fetch`` completes and verifies a file.

        ``advance`` is called while the cached content is verified, or while another process fetches it.
        """
        with self._entry(digest, advance) as entry:
            whole = entry / _WHOLE
            # Whoever uses it now has verified it.
            if not (whole.exists() and (whole.stat().st_nlink > 1 or content_digest(whole, advance) == digest)):
                whole.unlink(missing_ok=True)
                (entry / _PARTIAL).touch()
                fetch(entry / _PARTIAL)
                (entry / _PARTIAL).rename(whole)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            (link_or_copy if size_bytes > _LINKED_BYTES else shutil.copyfile)(whole, target)

    def make_room(self, wanted: dict[str, int], subject: str) -> None:
        """For files of these digests and sizes. Refuses them if the disk is too small even with the cache emptied."""
        needed = sum(max(0, size - _size(self._entries / digest)) for digest, size in wanted.items())
        if needed <= _LINKED_BYTES:
            return
        self._evict(self._limit_bytes - needed, spared=wanted)
        if shutil.disk_usage(self.folder).free < needed:
            self._evict(0, spared=wanted)
        if (free := shutil.disk_usage(self.folder).free) < needed:
            raise UnavailableError(
                f"{subject} needs {format_bytes(needed)} in {self.folder}, where {format_bytes(free)} are free; free "
                "some space, or give the agent another XDG_CACHE_HOME"
            )

    def forget(self, digest: str) -> None:
        """Removes content that will not be needed again, unless another process still uses it."""
        with suppress(OSError), locked(entry := self._entries / digest, wait=False) as held:
            if held and not _in_use(entry):
                shutil.rmtree(entry)

    def sweep(self) -> None:
        """Removes the working folders of workers that are gone, and what exceeds the limit."""
        for folder in newest_first(self._working):
            with suppress(OSError), locked(folder, wait=False) as held:
                if held:
                    shutil.rmtree(folder)
        self._evict(self._limit_bytes)

    def _evict(self, allowed_bytes: float, spared: dict[str, int] | None = None) -> None:
        """What was used longest ago goes first."""
        sizes = {entry: _size(entry) for entry in newest_first(self._entries)}
        total_bytes = sum(sizes.values())
        for count, (entry, size) in reversed(list(enumerate(sizes.items()))):
            if total_bytes <= allowed_bytes and count < MAX_ENTRIES:
                return
            if entry.name not in (spared or ()):
                self.forget(entry.name)
                total_bytes -= 0 if entry.exists() else size

    @contextmanager
    def _entry(self, digest: str, advance: Callable[[], None]) -> Iterator[Path]:
        entry = self._entries / digest
        while True:
            entry.mkdir(parents=True, exist_ok=True)
            with locked(entry, wait=True, while_waiting=advance) as held:
                if held:  # Otherwise it was evicted while we waited.
                    os.utime(entry)
                    yield entry
                    return


def _size(entry: Path) -> int:
    for name in (_WHOLE, _PARTIAL):
        with suppress(OSError):
            return (entry / name).stat().st_size
    return 0


def _in_use(entry: Path) -> bool:
    return (entry / _WHOLE).exists() and (entry / _WHOLE).stat().st_nlink > 1
