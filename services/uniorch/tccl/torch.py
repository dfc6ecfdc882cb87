"""The settings and status of the backend ``"tccl"``. Importing this registers it, where torch has not done so."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch.distributed as dist

from uniorch.core.host.plugin_loader import Plugins
from uniorch.tccl import autoload
from uniorch.tccl.c10d import creation
from uniorch.tccl.c10d.creation import HostOnly
from uniorch.tccl.connect.bootstrap import Configuration
from uniorch.tccl.topology import Topology

__all__ = ["HostOnly", "Status", "configure", "status"]


@dataclass(frozen=True)
class Status:
    """What this rank's library found and did. ``counters`` are summed over links, and the other tables are by peer."""

    topology: Topology
    transports: dict[int, str]
    counters: dict[str, int]
    bytes_sent_to: dict[int, int] = field(default_factory=dict)
    blocking_library: bool = False
    """Whether this rank's library takes the calls of all groups in one queue."""


def configure(topology: Topology | None = None, secret: str | None = None, plugins: Plugins | None = None) -> None:
    """Sets what the next ``init_process_group("tccl")`` uses. All ranks must pass the same topology and secret.

    Without a topology the library finds and measures its own. ``plugins`` replaces the installed ones.
    """
    creation.use(Configuration(topology, secret, plugins))


def abort(reason: str) -> None:
    """From any thread: fails this rank's start-up and all its calls, outstanding and future, until :func:`configure`.

    ``destroy_process_group`` then waits for no peer.
    """
    creation.interruption().trigger(reason)


def status(group: dist.ProcessGroup | None = None) -> Status:
    group = creation.tccl_part(group or dist.group.WORLD)
    if group is None:
        raise ValueError('status() needs a group of the "tccl" backend; call init_process_group("tccl") first')
    context, connections = group.context, group.context.connections
    blocking = connections.adapter is not None and not connections.asynchronous
    return Status(
        connections.topology, dict(connections.transports), dict(context.counters()), context.bytes_sent_to(), blocking
    )


autoload.register()
