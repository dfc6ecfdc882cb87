"""The run's folder, as a node that sees it uses it."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from uniorch.core.data.cache import file_digest
from uniorch.train.files.head_link import impatience


class Home:
    """The one folder in which a run's files count. Nothing has to travel, so most of these calls do nothing.

    Paths are the worker's own, below its assignment's output.
    """

    is_remote = False

    @contextmanager
    def giving_up_when(self, hurried: Callable[[], bool]) -> Iterator[None]:
        """Within it, this thread's calls raise UnavailableError in place of waiting any longer for the head."""
        token = impatience.set(hurried)
        try:
            yield
        finally:
            impatience.reset(token)

    def send(self, *paths: Path, keep: bool = True) -> None:
        """Returns when the home has these files and folders on its disk. Without ``keep``, copies of them go."""

    def bring(self, *paths: Path) -> None:
        """Makes these files and folders of the home readable here. They must be of those that never change."""

    def release(self, folder: Path) -> None:
        """Frees the space of what was brought into that folder."""

    def digests(self, folder: Path) -> dict[str, str]:
        """The SHA-256 of each file that the home has in that folder, by its name there."""
        return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*") if path.is_file()}

    def flush(self) -> None:
        """Returns when the home has all that is sent without being asked for, such as metrics and the status."""

    def rename(self, source: Path, target: Path) -> None:
        source.rename(target)

    def remove(self, path: Path) -> None:
        """A file, or a folder with all in it. It need not exist."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
