"""Runs iproute2 and FRR's programs. Arguments are always lists of words, so nothing passes through a shell."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from uniorch.core.errors import UniOrchError
from uniorch.core.host.namespaces import Namespace, inside

COMMAND_SECONDS = 15.0

# Debian's, Red Hat's, and those of a build from source.
_FOLDERS = ("/usr/lib/frr", "/usr/libexec/frr", "/usr/local/sbin", "/usr/sbin", "/sbin")
_PACKAGES = {"ip": "iproute2", "bridge": "iproute2", "zebra": "frr", "bgpd": "frr", "vtysh": "frr"}


@dataclass
class Changes:
    """What one pass does, or in a dry run would do."""

    dry_run: bool
    lines: list[str] = field(default_factory=list)

    def note(self, line: str) -> bool:
        """Says whether the change is really to be made."""
        self.lines.append(line)
        return not self.dry_run


def program(name: str) -> str:
    if path := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", os.defpath), *_FOLDERS])):
        return path
    raise UniOrchError(f"'{name}' is missing; install the package {_PACKAGES[name]} on this node")


def require_programs() -> None:
    for name in _PACKAGES:
        program(name)


def run(namespace: Namespace | None, name: str, *words: object) -> str:
    """Without a ``namespace``, in the agent's own."""
    command = [program(name), *map(str, words)]
    call = partial(
        subprocess.run,
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=COMMAND_SECONDS,
        start_new_session=True,  # Ctrl-C is for the agent, which then cleans up.
    )
    try:
        result = inside(namespace.path, call) if namespace else call()
    except subprocess.TimeoutExpired:
        raise UniOrchError(f"{name} did not answer within {COMMAND_SECONDS:.0f} s") from None
    if result.returncode:
        said = " ".join((result.stderr + result.stdout).split())
        raise UniOrchError(f"'{name} {' '.join(command[1:]):.200}' failed: {said:.300}")
    return result.stdout


def listing(namespace: Namespace | None, name: str, *words: object) -> list[dict[str, Any]]:
    """iproute2 leaves an empty object for each entry that it filters out."""
    return [entry for entry in json.loads(run(namespace, name, "-json", "-details", *words) or "[]") if entry]
