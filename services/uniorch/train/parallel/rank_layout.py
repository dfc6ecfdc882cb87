"""This rank's place in the plan, and the process groups that follow from it."""

from __future__ import annotations

import inspect
import resource
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from uniorch.core.chip import backend_of
from uniorch.core.data_plane import transfers
from uniorch.core.errors import InputError
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.plan import Plan, Replica, Stage
from uniorch.device.dtypes import DTYPES
from uniorch.tccl.torch import HostOnly, status
from uniorch.train.parallel.stopwatch import Stopwatch
from uniorch.train.private_api import new_group_of_members


@dataclass(frozen=True, eq=False)
class Holders:
    """The ranks that hold the same pieces, as one of them sees them: it is the ``index``-th. A lone one has no group.

    ``spans_stages`` says that another stage of this rank's replica is among them, as for a tied weight.
    """

    group: Any
    index: int
    shares: Sequence[float]
    wire_dtype: torch.dtype
    spans_stages: bool


class RankLayout:
    """A rank's replica, stage and tensor rank. Only a stage's tensor rank 0 talks to the stages before and after.

    ``roles`` lists the ranks that have the same place in replicas of the same cut, and so hold the same shards.
    ``role_stages`` has one such replica for each role, and the position in it. ``chunks`` are this rank's layers.
    """

    def __init__(self, plan: Plan, rank: int, plugins: Plugins) -> None:
        self.plan, self.rank = plan, rank
        self._ranks = plan.ranks
        self._stages: dict[int, Stage] = {}
        roles: dict[object, list[int]] = defaultdict(list)
        role_stages: dict[object, tuple[Replica, int]] = {}
        for index, replica in enumerate(plan.replicas):
            cut = replica.interleave, *((stage.layers, len(stage.devices)) for stage in replica.stages)
            for position, stage in enumerate(replica.stages):
                for tensor_rank, device in enumerate(stage.devices):
                    self._stages[self._ranks[device]] = stage
                    roles[cut, position, tensor_rank].append(self._ranks[device])
                    role_stages[cut, position, tensor_rank] = replica, position
                    if self._ranks[device] == rank:
                        self.replica_index, self.position, self.tensor_rank = index, position, tensor_rank
        self.roles = list(roles.values())
        self.role_stages = list(role_stages.values())
        self.role = next(role for role, ranks in enumerate(self.roles) if rank in ranks)
        self.replica, self.stage = plan.replicas[self.replica_index], self._stages[rank]
        self.chunks = [layers for position, layers in self.replica.chunks() if position == self.position]
        self.tensor_source_rank = self._ranks[self.stage.devices[0]]
        self.first_ranks = [self._ranks[replica.stages[0].devices[0]] for replica in plan.replicas]
        self.dtype = DTYPES[self.stage.precision]
        self.role_dtypes = {DTYPES[self._stages[each].precision] for each in self.roles[self.role]}
        own = plan.devices[rank]
        self.backend = backend_of(own, plugins)
        self.device = self.backend.attach(own)
        self._holders: dict[tuple[tuple[int, ...], str], Holders] = {}
        self.tensor_group: Any = None
        self.pipeline_group: Any = None
        across_nodes = any(device.node != own.node for device in plan.devices)
        self.gathers_during_forward = transfers.hides_transfers(own, across_nodes=across_nodes)
        self.reduces_during_backward = True

    @property
    def reports_loss(self) -> bool:
        return self.tensor_rank == 0 and self.position == len(self.replica.stages) - 1

    def synchronize(self) -> None:
        self.backend.synchronize(self.device)

    def take_overflow_flag(self) -> Any:
        return self.backend.take_overflow_flag(self.device)

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device, self.backend)

    def peak_memory_bytes(self) -> int:
        """The most that this process has held of its device's memory, or 0 where nothing counts that."""
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return self.backend.memory(self.device).peak_bytes or 0

    def connect(self) -> None:
        """Collective. Groups of different purposes are kept apart, since their calls interleave in no fixed order."""
        self.tensor_group = _group("tensor", [self._ranks[device] for device in self.stage.devices])
        if self.tensor_rank == 0:
            self.pipeline_group = _group("pipeline", [self._ranks[stage.devices[0]] for stage in self.replica.stages])
        if self.tensor_group and dist.get_backend() == "tccl":
            self.reduces_during_backward = transfers.reduces_during_backward(
                len(self.stage.devices), blocking_library=status().blocking_library
            )

    def replica_group(self, purpose: str) -> Any:
        """Collective among this replica's ranks. It does without their native libraries, and is None for a lone one."""
        return _group(purpose, sorted(self._ranks[device] for device in self.replica.devices), pg_options=HostOnly())

    def holders(self, roles: tuple[int, ...], *, on_host_for: str = "") -> Holders:
        """Collective among the ranks of ``roles``, the first time that they ask.

        With ``on_host_for``, they get a group for just that purpose, which does without their native libraries.
        """
        if (roles, on_host_for) not in self._holders:
            ranks = sorted(rank for role in roles for rank in self.roles[role])
            stages = [self._stages[rank] for rank in ranks]
            other_stages = {self._ranks[device] for device in self.replica.devices if device not in self.stage.devices}
            self._holders[roles, on_host_for] = Holders(
                group=_group(on_host_for, ranks, pg_options=HostOnly()) if on_host_for else _group("gradients", ranks),
                index=ranks.index(self.rank),
                shares=[stage.optimizer_share for stage in stages],
                wire_dtype=DTYPES[transfers.wire_precision(stage.precision for stage in stages)],
                spans_stages=not other_stages.isdisjoint(ranks),
            )
        return self._holders[roles, on_host_for]


def _group(purpose: str, ranks: list[int], **options: Any) -> Any:
    if len(ranks) == 1:
        return None
    # A pipeline's group must number its ranks as its stages. Older releases of torch know only the rising order.
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    if order and "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        raise InputError(
            f"layout: torch {torch.__version__} cannot put ranks in the order {ranks}; list each replica's devices "
            "in rising order"
        )
    return new_group_of_members(purpose, ranks, **order, **options)
