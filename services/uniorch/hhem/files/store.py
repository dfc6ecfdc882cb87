"""The head's disk space for teams' files: the inputs that they upload, by content, and the runs that it keeps."""

from __future__ import annotations

import math
import os
import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from uniorch.core.errors import LimitError, SettingError
from uniorch.core.formats.units import format_bytes
from uniorch.rpc.uploads import KEEP_SECONDS, Uploads

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "UNIORCH_TEAM_FILES_GB", 1024
DAYS_VARIABLE, DEFAULT_DAYS = "UNIORCH_KEEP_RUNS_DAYS", 30
MAX_TEAM_FILES = 200_000
# The job database shares the disk, so files leave this much of it free, or a fiftieth of a small one.
RESERVE_BYTES = 256 << 20


class FileStore(Uploads):
    """Each team's use is counted when it is first needed, and again before anything is refused."""

    suffix = ""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "inputs")
        self.root = folder
        self.limit_bytes = _setting(LIMIT_VARIABLE, DEFAULT_LIMIT_GB) * (1 << 30)
        self.keep_seconds = _setting(DAYS_VARIABLE, DEFAULT_DAYS) * 86_400
        self._used: dict[str, tuple[int, int]] = {}
        self._counting = threading.Lock()
        folder.mkdir(mode=0o700, exist_ok=True)

    def runs(self, team: str) -> Path:
        return self.root / "runs" / team

    def has(self, team: str, digest: str, size: int) -> bool:
        """A file that is asked for is kept for the submission that follows."""
        with suppress(OSError):
            os.utime(path := self.path(team, digest))
            if path.stat().st_size == size:
                return True
        return False

    def check_room(self, team: str, size: int, count: int, *, take: bool = False) -> None:
        def fits(used: tuple[int, int]) -> bool:
            return used[0] + size <= self.limit_bytes and used[1] + count <= MAX_TEAM_FILES

        with self._counting:
            used = self._used.get(team)
            if used is None or not fits(used):
                used = self._used[team] = self._count(team)
            if not fits(used):
                raise LimitError(
                    f"the head keeps at most {format_bytes(self.limit_bytes)} in {MAX_TEAM_FILES:,} files for a team, "
                    f"and team '{team}' has {format_bytes(used[0])} in {used[1]:,} and needs {format_bytes(size)} "
                    f"more; free finished runs with 'uniorch fetch DIR --drop', or raise {LIMIT_VARIABLE} on the head"
                )
            disk = shutil.disk_usage(self.root)
            if size > disk.free - min(RESERVE_BYTES, disk.total // 50):
                raise LimitError(
                    f"the head's disk has {format_bytes(disk.free)} free, too little for {format_bytes(size)} more; "
                    "free some space there, or finished runs with 'uniorch fetch DIR --drop'"
                )
            if take:
                self._used[team] = used[0] + size, used[1] + count

    def sweep(
        self, needed: Collection[Path] = (), seconds: float = KEEP_SECONDS, *, dry_run: bool = False
    ) -> list[int]:
        sizes = super().sweep(needed, seconds, dry_run=dry_run)
        with self._counting:
            self._used.clear()
        return sizes

    def _admit(self, team: str, size: int) -> None:
        self.check_room(team, max(0, size), 1, take=True)

    def _check(self, whole: Path) -> None:
        """Any content will do."""

    def _count(self, team: str) -> tuple[int, int]:
        """A file that is still arriving counts with the size that it was admitted for."""
        sizes = {}
        for top in (self._folder / team, self.runs(team)):
            for folder, _, names in os.walk(top):
                for name in names:
                    with suppress(OSError, ValueError):
                        status = Path(folder, name).lstat()
                        arriving = top.parent == self._folder and name.endswith(".partial")
                        sizes[status.st_ino] = int(name.split(".")[1]) if arriving else status.st_size
        return sum(sizes.values()), len(sizes)


def _setting(variable: str, default: float) -> float:
    written = os.environ.get(variable) or str(default)
    with suppress(ValueError):
        if 0 <= float(written) < math.inf:
            return float(written)
    raise SettingError(f"{variable}: '{written:.40}' is not a number of 0 or more; give one such as {default}")
