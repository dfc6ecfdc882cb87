"""The output folders of the unfinished jobs, which no other team may use."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import PurePosixPath

from uniorch.core.status import JobStatus


class Outputs:
    """Several scripts may name one folder, and so may jobs whose outputs are on their users' own machines."""

    def __init__(self) -> None:
        self._jobs: defaultdict[str, dict[str, JobStatus]] = defaultdict(dict)
        self._teams_below: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, status: JobStatus) -> None:
        if status.output:
            self._jobs[status.output][status.id] = status
            for folder in map(str, PurePosixPath(status.output).parents):
                self._teams_below[folder][status.team] += 1

    def remove(self, status: JobStatus) -> None:
        if status.output:
            del self._jobs[status.output][status.id]
            if not self._jobs[status.output]:
                del self._jobs[status.output]
            for folder in map(str, PurePosixPath(status.output).parents):
                self._teams_below[folder] -= Counter([status.team])
                if not self._teams_below[folder]:
                    del self._teams_below[folder]

    def at(self, folder: str) -> list[JobStatus]:
        """As they were submitted."""
        return list(self._jobs.get(folder, {}).values())

    def teams_below(self, folder: str) -> set[str]:
        return set(self._teams_below.get(folder, ()))
