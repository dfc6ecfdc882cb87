"""Where this process sits among Linux's control groups, version 1 or 2, and the limits that follow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def own_group(controller: str) -> Path | None:
    """The folder of this process's group for ``controller``."""
    groups = {}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            groups.update(dict.fromkeys(names.split(","), path.lstrip("/")))
    name = controller if controller in groups else ""  # Version 2 has one tree, without a name.
    if name not in groups:
        return None
    # Inside a container the tree may be mounted at the container's own group.
    return next((folder for folder in (_ROOT / name / groups[name], _ROOT / name) if folder.is_dir()), None)


def cpu_limit() -> float:
    """How many cores' worth of time this process may use."""
    limits = [math.inf]
    for folder in _lineage("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(int(quota[0]) / int(quota[1]))
    return min(limits)


def memory_limit_bytes() -> float:
    files = (folder / name for folder in _lineage("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for file in files for word in _words(file) if word.isdigit()), default=math.inf)


def _lineage(controller: str) -> Iterator[Path]:
    if group := own_group(controller):
        yield from (folder for folder in (group, *group.parents) if folder.is_relative_to(_ROOT))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
