"""The run's folder, as a node that does not see it uses it: through a copy, and calls to the head."""

from __future__ import annotations

import errno
import logging
import os
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from uniorch.core.data.file_cache import FileCache
from uniorch.core.errors import StaleAttemptError, UnavailableError, UniOrchError
from uniorch.train.files.head_link import FileEntry, HeadLink, Meter, for_each_file
from uniorch.train.files.home import Home
from uniorch.train.files.uplink import Uplink

PUSH_SECONDS = 1.0

log = logging.getLogger(__name__)


class RemoteHome(Home):
    """Serves one attempt, whose writes the head refuses once there is a newer one.

    ``held`` has the digests of the large files that the copy has, by name, and outlasts the attempt. Rank 0 ``leads``.
    """

    is_remote = True

    def __init__(self, head: HeadLink, uplink: Uplink, cache: FileCache, held: dict[str, str], *, leads: bool) -> None:
        self._head, self._uplink, self._cache, self._held = head, uplink, cache, held
        self._folder = uplink.folder
        self._leads = leads
        self._brought: set[str] = set()

    def keep_pushing(self, quiet: HeadLink, ended: threading.Event) -> None:
        """For a thread of its own. Calls over ``quiet`` do not count as the worker's progress."""
        complaint = ""
        while not ended.wait(PUSH_SECONDS):
            try:
                with self.giving_up_when(lambda: True):
                    self._uplink.push(quiet)
                complaint = ""
            except StaleAttemptError:
                return
            except UnavailableError:
                continue
            except (UniOrchError, OSError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("the run's files do not reach the head, and are sent again: %s", error)

    def send(self, *paths: Path, keep: bool = True) -> None:
        files = list(_files_in(paths))
        meter = Meter("Sending to the head", sum(file.stat().st_size for file in files))

        def send_one(path: Path) -> None:
            with path.open("rb") as file:
                entry = self._head.put(file, self._name(path), meter)
            if keep:
                self._held[entry.name] = entry.sha256
            else:
                path.unlink()

        for_each_file(send_one, files)

    def bring(self, *paths: Path) -> None:
        names = [self._name(path) for path in paths if path.is_relative_to(self._folder)]  # Others are inputs.
        listed = self._head.listing(names, digests=True) if names else []
        missing = [e for e in listed if self._held.get(e.name) != e.sha256 or not (self._folder / e.name).exists()]
        if not missing:
            return
        subject = f"the run's {'/'.join(missing[0].name.split('/')[:-1]) or 'files'}"
        self._cache.make_room({entry.sha256: entry.size_bytes for entry in missing}, subject)
        meter = Meter(f"Fetching {subject} from the head", sum(entry.size_bytes for entry in missing))

        def bring_one(entry: FileEntry) -> None:
            fetch = partial(self._head.fetch, entry, meter=meter)
            self._cache.place(entry.sha256, entry.size_bytes, self._folder / entry.name, fetch, self._head.advance)
            self._held[entry.name] = entry.sha256
            self._brought.add(entry.name)

        for_each_file(bring_one, missing)
        meter.finish()

    def release(self, folder: Path) -> None:
        for name in [name for name in self._brought if (self._folder / name).is_relative_to(folder)]:
            self._brought.discard(name)
            if not name.endswith(".json"):  # A manifest stays, since it tells which checkpoints there are.
                (self._folder / name).unlink(missing_ok=True)
            self._cache.forget(self._held.pop(name))

    def flush(self) -> None:
        if self._leads:
            self._uplink.note_losses(self._head)
        self._uplink.push(self._head)

    def digests(self, folder: Path) -> dict[str, str]:
        listed = self._head.listing([self._name(folder)], digests=True)
        return {(self._folder / entry.name).relative_to(folder).as_posix(): entry.sha256 for entry in listed}

    def rename(self, source: Path, target: Path) -> None:
        if target.parent.name == "checkpoints":
            self.flush()  # So that no checkpoint is ahead of its rows.
        if self._head.listing([self._name(source)], digests=False):
            self._head.call("change", name=self._name(source), to=self._name(target))
        elif not source.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
        if source.exists():
            Home().remove(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)

    def remove(self, path: Path) -> None:
        self._head.call("change", name=self._name(path))
        self.release(path)
        super().remove(path)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _files_in(paths: tuple[Path, ...]) -> Iterator[Path]:
    for path in paths:
        yield from (each for each in sorted(path.rglob("*")) if each.is_file()) if path.is_dir() else [path]
