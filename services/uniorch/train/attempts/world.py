"""Joins an attempt's process group, and leaves it again."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from pydantic import TypeAdapter

from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.worker_protocol import Assignment
from uniorch.tccl import torch as tccl
from uniorch.tccl.errors import TcclError
from uniorch.tccl.topology import Topology
from uniorch.train.agent_link import AgentLink
from uniorch.train.parallel.host_group import forget_groups, set_leavers
from uniorch.train.parallel.interruption import check_attempt
from uniorch.train.private_api import fresh_world

# How long a rank waits for a peer that is alive. Loading a large model or writing its checkpoint takes minutes.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# How long a link may be dead. A job that would go back to its checkpoint waits longer for it.
_CUT_SECONDS = {"peers": 10, "checkpoint": 60}
_CUT_VARIABLE = "UNIORCH_TCCL_CUT_SECONDS"
_CUT_IS_SET_BY_USER = _CUT_VARIABLE in os.environ
_TOPOLOGY = TypeAdapter(Topology)


def join_world(assignment: Assignment, link: AgentLink, plugins: Plugins) -> None:
    """Collective among the attempt's members."""
    assert assignment.rank is not None
    if not _CUT_IS_SET_BY_USER:
        os.environ[_CUT_VARIABLE] = str(_CUT_SECONDS[assignment.plan.recovery])
    topology = _TOPOLOGY.validate_python(assignment.topology) if assignment.topology else None
    tccl.configure(topology, assignment.secret, plugins)
    check_attempt()  # Configuring has lifted an abort.
    try:
        _init(link.store(COLLECTIVE_TIMEOUT), assignment.rank, len(assignment.members))
    except dist.DistError as error:
        raise TcclError(f"lost rank 0 while the ranks were meeting: {str(error).splitlines()[0]}", [0]) from None
    set_leavers(len(assignment.leavers))


@contextmanager
def world_of_one(plugins: Plugins) -> Iterator[None]:
    """For what a worker does by itself before it joins a running job. A factory's collectives then wait for nobody."""
    tccl.configure(plugins=plugins)
    check_attempt()
    _init(dist.HashStore(), 0, 1)
    try:
        yield
    finally:
        leave_world()


def leave_world() -> None:
    """It waits for this rank's outstanding calls, unless TCCL has been aborted."""
    if dist.is_initialized():
        dist.destroy_process_group()
    forget_groups()


def _init(store: dist.Store, rank: int, size: int) -> None:
    with fresh_world():
        dist.init_process_group("tccl", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
