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

PACKAGES = ("uniorch", "torch", "transformers", "peft", "tensorboard", "wandb", "mlflow-skinny")
_EXTRAS = {"wandb": "wandb", "mlflow-skinny": "mlflow"}
# Installing does not ask for it, since pip would then replace a vendor's own build.
OLDEST_TORCH = "2.5"
# From this release it uses torch.accelerator, though it declares that only later.
TRANSFORMERS_BEYOND_TORCH_2_5 = "5.18"
# Vendors' libraries print too, so a subprocess gives its answers in lines that start with this.
ANSWER_PREFIX = "uniorch-answer "


@dataclass(frozen=True)
class Environment:
    """An interpreter's packages, and the devices as its torch sees them.

    ``problem`` concerns all the devices, and each of ``devices`` may have its own.

    ``changed_at`` holds the time of each folder on the import path, which installing a package changes.
    ``transformers_torch`` is the oldest torch that the installed transformers works with, if it says so.
    """

    packages: dict[str, str]
    changed_at: dict[str, float]
    runtime: str = ""
    problem: str = ""
    devices: tuple[Device, ...] = ()
    transformers_torch: str = ""

    @classmethod
    def own(cls) -> Environment:
        packages = {}
        for name in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                packages[name] = metadata.version(name)
        folders = [folder for folder in sys.path if folder.endswith("-packages")]
        wanted = _oldest("torch", wanted_by="transformers") if "transformers" in packages else ""
        return cls(packages, {folder: _changed_at(folder) for folder in folders}, transformers_torch=wanted)

    @property
    def is_current(self) -> bool:
        return all(_changed_at(folder) == time for folder, time in self.changed_at.items())

    def lacks(self, needed: Sequence[str]) -> str:
        """What keeps it from running this process's workers with those packages, and the remedy. Empty if nothing."""
        ours, theirs = metadata.version("uniorch"), self.packages.get("uniorch")
        if theirs != ours:
            return f"has UniOrch {theirs}, but its agent has {ours}; install the same release in both"
        for name in needed:
            version = self.packages.get(name)
            if version is None:
                extra = _EXTRAS.get(name, "train")
                return f"has no {name}; in UniOrch's folder, run with that Python: pip install '.[{extra}]'"
            least = OLDEST_TORCH if name == "torch" else _oldest(name, wanted_by="uniorch")
            if release_of(version) < release_of(least):
                remedy = "install its vendor's newer build" if name == "torch" else "upgrade it"
                return f"has {name} {version}, but UniOrch needs {least} or newer; {remedy}"
        return self._transformers_too_new() if "transformers" in needed and "torch" in self.packages else ""

    def _transformers_too_new(self) -> str:
        """It declares its oldest torch only in an extra, so pip installs it beside any."""
        torch, transformers = self.packages["torch"].partition("+")[0], self.packages["transformers"]
        if release_of(torch) < [2, 6] and release_of(transformers) >= release_of(TRANSFORMERS_BEYOND_TORCH_2_5):
            wanted = f"'transformers<{TRANSFORMERS_BEYOND_TORCH_2_5}'"
        elif release_of(torch) < release_of(self.transformers_torch):
            wanted = f"'transformers[torch]' torch=={torch}"
        else:
            return ""
        return (
            f"has transformers {transformers}, which is too new for torch {torch}; "
            f"run with that Python: pip install {wanted}"
        )


def _oldest(name: str, *, wanted_by: str) -> str:
    found = re.search(rf"(?m)^{name}>=([\d.]+)", "\n".join(metadata.requires(wanted_by) or ()))
    return found[1] if found else ""


def release_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _changed_at(folder: str) -> float:
    try:
        return Path(folder).stat().st_mtime
    except OSError:
        return 0.0
