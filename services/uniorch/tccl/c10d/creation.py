"""Makes the group that ``init_process_group`` or ``new_group`` asks for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from uniorch.tccl.c10d.mixed_group import MixedGroup
from uniorch.tccl.c10d.process_group import TcclProcessGroup
from uniorch.tccl.connect.bootstrap import Configuration
from uniorch.tccl.connect.context import Context
from uniorch.tccl.connect.rendezvous import Rendezvous
from uniorch.tccl.interruption import Interruption
from uniorch.tccl.torch_private import forget_failed_world, groups_by_device, serve_functional_operators

_configuration = Configuration()


class HostOnly:
    """As ``new_group``'s ``pg_options``: the group does without native libraries, so host tensors touch no device."""


def use(configuration: Configuration) -> None:
    global _configuration
    _configuration = configuration


def interruption() -> Interruption:
    """That of every group made since the configuration was set."""
    return _configuration.interruption


def tccl_part(group: dist.ProcessGroup | None) -> TcclProcessGroup | None:
    """The group itself, or the part of a mixed group that TCCL serves."""
    if isinstance(group, MixedGroup):
        return group.tccl
    return group if isinstance(group, TcclProcessGroup) else None


def create_group(options: Any, backend_options: Any) -> TcclProcessGroup | MixedGroup:
    serve_functional_operators()
    try:
        group = _create_own(options, libraries=not isinstance(backend_options, HostOnly))
    except BaseException:
        forget_failed_world()
        raise
    try:
        by_device = groups_by_device(group, options, None if isinstance(backend_options, HostOnly) else backend_options)
    except BaseException:
        group.shutdown()
        raise
    return group if all(each is group for each in by_device.values()) else MixedGroup(options.store, group, by_device)


def _create_own(options: Any, libraries: bool) -> TcclProcessGroup:
    timeout_seconds = options.timeout.total_seconds()
    world = tccl_part(dist.group.WORLD)
    members = list(options.global_ranks_in_group)
    if members and world is not None:
        group = world.context.group(options.group_id, members, timeout_seconds, libraries=libraries)
        return TcclProcessGroup(options.store, world.context, group, owns_context=False)

    # The world group; or a subgroup of another backend's world, which has to make links of its own.
    rendezvous = Rendezvous(options.store, options.group_rank, options.group_size, timeout_seconds, interruption())
    context = Context(
        rendezvous, Configuration(None, _configuration.secret, _configuration.plugins) if members else _configuration
    )
    group = context.group(options.group_id, range(options.group_size), timeout_seconds)
    return TcclProcessGroup(options.store, context, group, owns_context=True)
