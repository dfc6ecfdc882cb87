"""What a Python interpreter has installed, and what its torch makes of a vendor's devices."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from uniorch.core.cluster import Device

PACKAGES = ("uniorch", "torch", "transformers", "peft", "tensorboard")
# Vendors' libraries print too, so a subprocess gives its answers in lines that start with this.
ANSWER_PREFIX = "uniorch-answer "


@dataclass(frozen=True)
class Environment:
    """An interpreter's packages, and the devices as its torch sees them.

    ``problem`` concerns all the devices, and each of ``devices`` may have its own.

    ``changed_at`` holds the time of each folder on the import path, which installing a package changes.
    """

    packages: dict[str, str]
    changed_at: dict[str, float]
    runtime: str = ""
    problem: str = ""
    devices: tuple[Device, ...] = ()

    @classmethod
    def own(cls) -> Environment:
        packages = {}
        for name in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                packages[name] = metadata.version(name)
        folders = [folder for folder in sys.path if folder.endswith("-packages")]
        return cls(packages, {folder: _changed_at(folder) for folder in folders})

    @property
    def is_current(self) -> bool:
        return all(_changed_at(folder) == time for folder, time in self.changed_at.items())

    def lacks(self, needed: Sequence[str]) -> str:
        """What keeps it from running this process's workers with those packages, and the remedy. Empty if nothing."""
        ours, theirs = metadata.version("uniorch"), self.packages.get("uniorch")
        if theirs != ours:
            return f"has UniOrch {theirs}, but its agent has {ours}; install the same release in both"
        requirements = "\n".join(metadata.requires("uniorch") or ())
        for name in needed:
            version, least = self.packages.get(name), re.search(rf"(?m)^{name}>=([\d.]+)", requirements)
            if version is None:
                return f"has no {name}; in UniOrch's folder, run with that Python: pip install '.[train]'"
            if least and _numbers(version) < _numbers(least[1]):
                return f"has {name} {version}, but UniOrch needs {least[1]} or newer; upgrade it"
        return ""


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _changed_at(folder: str) -> float:
    try:
        return Path(folder).stat().st_mtime
    except OSError:
        return 0.0
