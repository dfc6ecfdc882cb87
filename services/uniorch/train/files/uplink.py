"""A worker's copy of the run's small files: takes them from the home, and sends back what the worker changes."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from uniorch.core.data.cache import content_digest
from uniorch.core.formats.file_relay import CHUNK_BYTES
from uniorch.core.formats.run_folder import LOCK, MANIFEST, STATUS
from uniorch.train.files.head_link import ChangedError, FileEntry, HeadLink, for_each_file

# These folders' files travel only when they are asked for.
_ON_REQUEST = {"checkpoints", "tokens"}
# No attempt reads what an earlier one has put into these.
_WRITE_ONLY = {"tensorboard", "traces", "wandb"}
_TAIL_BYTES = 4096
_TRIES = 3


@dataclass(frozen=True)
class _Same:
    """A file as the home has it too. ``tail`` is the end of one that this worker has sent, and may now append to."""

    size_bytes: int
    stamp: tuple[int, int]
    sha256: str = ""
    tail: bytes | None = None


class Uplink:
    """Lasts as long as the worker, so that a later attempt moves only what has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._same: dict[str, _Same] = {}
        self._busy = threading.Lock()

    def push(self, head: HeadLink) -> None:
        """The status goes last, so that a run that it calls finished has all its rows."""
        with self._busy:
            for name in sorted(self._small_files(), key=lambda name: (name.endswith(STATUS), name)):
                if not self._is_same(name):
                    with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
                        self._same[name] = _sent(head, file, name, self._same.get(name))

    def pull(self, head: HeadLink) -> None:
        """Makes the small files, the manifests and the folders those of the home."""
        with self._busy:
            for tries_left in reversed(range(_TRIES)):
                try:
                    return self._pull(head)
                except ChangedError:  # The head corrects the status, too.
                    if not tries_left:
                        raise

    def note_losses(self, head: HeadLink) -> None:
        """What somebody has deleted in the home is sent again, and so is a log to which somebody else has added."""
        with self._busy:
            sizes = {entry.name: entry.size_bytes for entry in head.listing(list(self._same), digests=False)}
            for name, same in list(self._same.items()):
                if name not in sizes or (_is_log(name) and sizes[name] != same.size_bytes):
                    del self._same[name]

    def discard_unsent(self) -> None:
        with self._busy:
            for name in list(filter(_is_read_again, self._small_files())):
                if not self._is_same(name):
                    (self.folder / name).unlink()

    def _is_same(self, name: str) -> bool:
        with suppress(FileNotFoundError, KeyError):
            status, same = (self.folder / name).stat(), self._same[name]
            return (status.st_size, _stamp(status)) == (same.size_bytes, same.stamp)
        return False

    def _pull(self, head: HeadLink) -> None:
        names = [entry.name for entry in head.listing([""], digests=False)]
        if LOCK not in names and not any(map(_is_manifest, names)):
            # No run's. Its entries need only exist, for the folder to be refused.
            for top in {name.partition("/")[0] for name in names if not name.startswith(".")}:
                (self.folder / top).mkdir(exist_ok=True)
            names = [name for name in names if name.startswith(".uniorch-")]
        self._match_folders(names)
        wanted = {name for name in names if _is_manifest(name) or _is_read_again(name)}
        manifests = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob(MANIFEST))
        for name in {*filter(_is_read_again, self._small_files()), *manifests} - wanted:
            (self.folder / name).unlink()
        for_each_file(lambda entry: self._take(head, entry), head.listing(sorted(wanted), digests=True))

    def _match_folders(self, names: list[str]) -> None:
        """Folders tell which checkpoints there are, and which attempt holds the run."""
        folders = {self.folder / parent for name in names for parent in PurePosixPath(name).parents}
        for folder in [*self.folder.glob(".*"), *self.folder.glob("checkpoints/*"), *self.folder.glob("tokens")]:
            if folder.is_dir() and folder not in folders:
                shutil.rmtree(folder, ignore_errors=True)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)

    def _take(self, head: HeadLink, entry: FileEntry) -> None:
        path = self.folder / entry.name
        if self._is_same(entry.name) and entry.sha256 == (self._same[entry.name].sha256 or content_digest(path)):
            return
        (partial := path.with_name(f".{path.name}.fetched")).write_bytes(b"")
        head.fetch(entry, partial)
        partial.replace(path)
        self._same[entry.name] = _Same(entry.size_bytes, _stamp(path.stat()), entry.sha256)

    def _small_files(self) -> Iterator[str]:
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if name not in _ON_REQUEST and not name.startswith(".")]
            names = (Path(parent, name).relative_to(self.folder).as_posix() for name in files)
            yield from filter(_is_small, names)


def _sent(head: HeadLink, file: IO[bytes], name: str, before: _Same | None) -> _Same:
    """Sends only the new end of a log that has grown.

    A log that another worker began is first replaced whole, since that worker may still hold it open.
    """
    status = os.fstat(file.fileno())
    if _is_log(name) and before and before.tail == _tail(file, before.size_bytes):
        for offset in range(before.size_bytes, status.st_size, CHUNK_BYTES):
            if not head.append(
                name, offset, os.pread(file.fileno(), min(CHUNK_BYTES, status.st_size - offset), offset)
            ):
                break
        else:
            return _Same(status.st_size, _stamp(status), tail=_tail(file, status.st_size))
    entry = head.put(file, name)
    return _Same(entry.size_bytes, _stamp(status), entry.sha256, _tail(file, entry.size_bytes))


def _tail(file: IO[bytes], size_bytes: int) -> bytes:
    return os.pread(file.fileno(), min(size_bytes, _TAIL_BYTES), max(0, size_bytes - _TAIL_BYTES))


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


def _is_log(name: str) -> bool:
    return name.endswith(".jsonl") or "tensorboard" in name.split("/")


def _is_small(name: str) -> bool:
    *folders, file = name.split("/")
    hidden = any(part.startswith(".") for part in folders) or (file.startswith(".") and file != LOCK)
    return not hidden and not _ON_REQUEST.intersection(folders)


def _is_read_again(name: str) -> bool:
    return _is_small(name) and not _WRITE_ONLY.intersection(name.split("/"))


def _is_manifest(name: str) -> bool:
    return PurePosixPath(name).match(f"checkpoints/step-*/{MANIFEST}")
