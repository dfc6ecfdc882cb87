"""Finds out what this node sees of a job's files, and gives each attempt its folders."""

from __future__ import annotations

import logging
import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from uniorch.core.data.file_cache import FileCache
from uniorch.core.errors import UniOrchError
from uniorch.core.formats.stand_ins import add_finder
from uniorch.core.host.folders import cache_folder
from uniorch.core.worker_protocol import SOCKET_VARIABLE, Assignment, Fork
from uniorch.train.agent_link import AgentLink, SupersededError
from uniorch.train.files.head_link import HeadLink, say
from uniorch.train.files.home import Home
from uniorch.train.files.inputs import Inputs
from uniorch.train.files.remote import RemoteHome
from uniorch.train.files.uplink import Uplink


class _Access:
    """What lasts as long as the worker, which serves one job."""

    def __init__(self, assignment: Assignment, link: AgentLink) -> None:
        self._link, self._socket = link, os.environ[SOCKET_VARIABLE]
        self._head = HeadLink(self._socket, assignment.attempt, link.check)
        found, _ = self._head.call("locate", digests_of=[])
        self._team: str = found["team"]
        self._sees_home = not found["marker"] or _exists(Path(found["marker"]))
        self._output = assignment.output
        self._held = ExitStack()
        self._making = threading.Lock()
        self._workspace: tuple[FileCache, Path] | None = None
        self._uplink: Uplink | None = None
        self._digests: dict[str, str] = {}
        self._attempt_ended = threading.Event()
        self._led_attempt = -1
        self.home = Home()
        add_finder(Inputs(assignment.job, found["inputs"], self._head, self.workspace).find)
        for handler in logging.root.handlers:
            handler.addFilter(self._reworded)

    def workspace(self) -> tuple[FileCache, Path]:
        """The team's cache, and this worker's folder in it. The agent has that removed when the worker has ended."""
        with self._making:
            if self._workspace is None:
                try:
                    cache = FileCache(cache_folder().absolute() / "files" / self._team)
                    folder = cache.working_folder(self._held)
                except OSError as error:
                    cache = FileCache(Path(self._socket).parent / "files")
                    folder = cache.working_folder(self._held)
                    say(f"warning: {error.filename}: {error.strerror}; so no fetched file is kept for the next job")
                self._held.enter_context(self._head.connect("sweep_after", folder=str(cache.folder)))
                self._workspace = cache, folder
            return self._workspace

    def enter(self, assignment: Assignment) -> Assignment:
        self._head.attempt = assignment.attempt
        if self._sees_home:
            return assignment
        cache, folder = self.workspace()
        if self._uplink is None:
            self._uplink = Uplink(folder / "run")
            self._uplink.folder.mkdir()
            say(f"This node does not see the run's folder {self._output}, so its files go through the head")
        self._attempt_ended.set()
        ended = self._attempt_ended = threading.Event()

        def check() -> None:
            if ended.is_set() or self._link.superseded:
                raise SupersededError("a newer attempt has begun")

        def advance() -> None:
            check()
            self._link.tick_unless_stepping()  # A save beside the steps must not hide a hang.

        head = HeadLink(self._socket, assignment.attempt, advance)
        self.home = home = RemoteHome(head, self._uplink, cache, self._digests, leads=assignment.rank == 0)
        self._catch_up(assignment, self._uplink, head)
        if assignment.rank is not None:
            quiet = HeadLink(self._socket, assignment.attempt, check)
            threading.Thread(target=home.keep_pushing, args=(quiet, ended), name="uplink", daemon=True).start()
        return replace(
            assignment,
            output=str(self._uplink.folder),
            fork=assignment.fork and self._moved(assignment.fork, self._uplink.folder),
            average=tuple(self._moved(fork, self._uplink.folder) for fork in assignment.average),
        )

    def with_original_paths(self, text: str) -> str:
        if self._workspace is None:
            return text
        _, folder = self._workspace
        return text.replace(str(folder / "run"), self._output).replace(str(folder / "inputs"), "")

    def _reworded(self, record: logging.LogRecord) -> bool:
        record.msg = self.with_original_paths(record.getMessage())
        record.args = None
        return True

    def _catch_up(self, assignment: Assignment, uplink: Uplink, head: HeadLink) -> None:
        """What the last attempt has left unsent counts only if no other worker can have written since."""
        leads = assignment.rank == 0
        if leads and self._led_attempt == assignment.attempt - 1:
            with suppress(UniOrchError):  # With the head's disk full, training still goes on.
                uplink.push(head)
        uplink.discard_unsent()
        if leads:
            uplink.pull(head)
            self._led_attempt = assignment.attempt

    def _moved(self, fork: Fork, folder: Path) -> Fork:
        return replace(fork, folder=str(folder / Path(fork.folder).relative_to(self._output)))


_access: _Access | None = None


def enter(assignment: Assignment, link: AgentLink) -> Assignment:
    """The assignment with this node's folders. Not collective; every assignment must pass through here first."""
    global _access
    if not (link.connected and assignment.job.files):
        return assignment
    _access = _access or _Access(assignment, link)
    return _access.enter(assignment)


def home() -> Home:
    """That of the attempt which was entered last."""
    return _access.home if _access else Home()


def with_original_paths(text: str) -> str:
    """A message that names the user's files, and not this node's copies of them."""
    return _access.with_original_paths(text) if _access else text


def _exists(path: Path) -> bool:
    with suppress(OSError):
        next(path.parent.iterdir(), None)  # Makes a network file system drop what it has cached about the folder.
    return os.access(path, os.F_OK)
