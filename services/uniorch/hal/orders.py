"""What the head tells an agent to start, and the command that each rank of a script gets from it."""

from __future__ import annotations

import json
import os
import pwd
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from uniorch.core.cluster import Device
from uniorch.core.errors import UniOrchError
from uniorch.core.resources import Script
from uniorch.core.worker_protocol import DEFAULT_STALL_SECONDS, DEVICE_VARIABLE, Assignment


@dataclass(frozen=True)
class Order:
    """The head's request to start one node's workers.

    ``devices`` are all of the job's, in rank order. The ranks meet at ``address`` and ``port``.

    The first node opens that port, and is given none. ``own_address`` is where this node's ranks listen, in the team's
    network ``namespace`` if it has one. ``StartWorkersRequest`` explains the other fields.
    """

    job_id: str
    attempt: int
    work: Assignment | Script
    devices: tuple[Device, ...]
    address: str
    port: int
    own_address: str
    team: str
    unix_user: str = ""
    output: str = ""
    namespace: str | None = None
    standbys: tuple[Device, ...] = ()
    replaced: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()
    stall_seconds: float = DEFAULT_STALL_SECONDS

    def devices_on(self, node: str) -> list[Device]:
        """Those that get a worker there: the ranks', the leavers' and the standbys'."""
        members = self.work.members if isinstance(self.work, Assignment) else self.devices
        return list({device.id: device for device in (*members, *self.standbys) if device.node == node}.values())

    def account(self) -> pwd.struct_passwd | None:
        """The Unix user to become; None if that is the agent's own."""
        if not self.unix_user:
            return None
        try:
            account = pwd.getpwnam(self.unix_user)
        except KeyError:
            raise UniOrchError(f"there is no Unix user '{self.unix_user}' for team '{self.team}'; add it") from None
        if account.pw_uid == os.geteuid():
            return None
        if os.geteuid() != 0:
            raise UniOrchError(f"only an agent that runs as root can start jobs as '{self.unix_user}'")
        return account

    def rank(self, device: Device, python: str, environment: Mapping[str, str], folder: Path) -> dict[str, Any]:
        """An entry of the file that :mod:`uniorch.hal.rank` reads."""
        assert isinstance(self.work, Script)
        environment = {
            "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
            **environment,
            DEVICE_VARIABLE: json.dumps(asdict(device)),
            **dict(entry.split("=", 1) for entry in self.work.environment),
            "UNIORCH_JOB_ID": self.job_id,
            "UNIORCH_ATTEMPT": str(self.attempt),
            **({"UNIORCH_OUTPUT": self.output} if self.output else {}),
        }
        return {"command": list(self.work.command), "environment": environment, "folder": str(folder)}
