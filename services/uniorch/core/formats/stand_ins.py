"""Where this process finds the files that a job names on another machine.

A job keeps the paths and hub ids that it was submitted with, so nothing that a run records depends on a node.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

Finder = Callable[[str], Path | None]

_finders: list[Finder] = []


def add_finder(finder: Finder) -> None:
    """``finder`` gives the local copy of a path or hub id, after fetching it if need be, or else None.

    The newest is asked first.
    """
    _finders.append(finder)


def stand_in(name: str) -> Path | None:
    return next((found for finder in reversed(_finders) if (found := finder(name))), None)


def located(path: str) -> Path:
    """The path to open in place of one that the job names."""
    return stand_in(path) or Path(path)
