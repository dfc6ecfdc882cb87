"""A job's model, tokenizer, template, data and factory: used in place if this node has the same, or else fetched."""

from __future__ import annotations

import glob
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from uniorch.core.data.cache import file_digest
from uniorch.core.data.file_cache import FileCache
from uniorch.core.errors import InputError
from uniorch.core.formats.units import format_bytes
from uniorch.core.job import Job
from uniorch.core.transfer.inputs import input_files, stamp_of
from uniorch.train.files.head_link import FileEntry, HeadLink, Meter, for_each_file, say

# Messages of files.proto, as mappings.
_Messages = Sequence[Mapping[str, Any]]


class Inputs:
    """Each is looked at when it is first asked for, so only the rank that makes the tokens gets the data.

    ``listed`` are the inputs as the head knows them. ``workspace`` gives the cache, and a folder to fill.
    """

    def __init__(
        self, job: Job, listed: _Messages, head: HeadLink, workspace: Callable[[], tuple[FileCache, Path]]
    ) -> None:
        self._job, self._head, self._workspace = job, head, workspace
        self._listed = _by_name(listed)
        self._found: dict[str, Path | None] = {}
        self._finding = threading.RLock()

    def find(self, name: str) -> Path | None:
        """The copy of what the job calls ``name``, or None if that serves as it is."""
        if name not in self._listed:
            return None
        with self._finding:
            if name not in self._found:
                self._found[name] = None  # The look at this node's own files asks too.
                try:
                    self._found[name] = None if self._is_here(name) else self._fetched(name)
                except BaseException:
                    del self._found[name]
                    raise
            return self._found[name]

    def _is_here(self, name: str) -> bool:
        """The same path may hold other files, or more of them, such as weights beside a config."""
        files = [file for file in self._listed[name] if not file["unread"]]
        own = input_files(self._job, [name]).get(name)
        with suppress(InputError, OSError):
            found = {str(path): path.stat() for path in (own.files if own else ())}
            if {path: status.st_size for path, status in found.items()} != {f["path"]: f["bytes"] for f in files}:
                return False
            unsure = {file["path"] for file in files if stamp_of(found[file["path"]]) != file["stamp"]}
            entries = [entry for entry in self._entries(name) if entry.name in unsure] if unsure else []
            return all(file_digest(Path(entry.name), self._head.advance) == entry.sha256 for entry in entries)
        return False

    def _entries(self, name: str) -> list[FileEntry]:
        """The files that are read, with their digests, which the head may first have to compute."""
        if not all(file["sha256"] or file["unread"] for file in self._listed[name]):
            self._listed[name] = _by_name(self._head.call("locate", digests_of=[name])[0]["inputs"])[name]
        return [FileEntry(f["path"], f["bytes"], f["sha256"]) for f in self._listed[name] if not f["unread"]]

    def _fetched(self, name: str) -> Path:
        """The files keep their whole paths below the folder, so that a glob finds them too."""
        cache, folder = self._workspace()
        root, entries = folder / "inputs", self._entries(name)
        total_bytes = sum(entry.size_bytes for entry in entries)
        size = f" ({format_bytes(total_bytes)})" if total_bytes >= 1 << 20 else ""
        say(f"This node lacks {name}{size}, or has other files there, so it uses a copy")
        cache.make_room({entry.sha256: entry.size_bytes for entry in entries}, name)
        meter = Meter(f"Fetching {name} from the head", total_bytes)

        def bring_one(entry: FileEntry) -> None:
            fetch = partial(self._head.fetch, entry, meter=meter, is_input=True)
            cache.place(entry.sha256, entry.size_bytes, _below(root, entry.name), fetch, self._head.advance)

        for_each_file(bring_one, entries)
        meter.finish()
        for unread in (_below(root, file["path"]) for file in self._listed[name] if file["unread"]):
            unread.parent.mkdir(parents=True, exist_ok=True)
            if not unread.exists():
                unread.touch()
        return copy if (copy := _below(root, name)).exists() else _below(Path(glob.escape(str(root))), name)


def _by_name(inputs: _Messages) -> dict[str, _Messages]:
    return {each["name"]: each["files"] for each in inputs}


def _below(root: Path, path: str) -> Path:
    if ".." in Path(path).parts:
        raise InputError(f"{path}: a file that must be copied cannot be named with '..'; give its real path")
    return root / path.lstrip("/")
