"""This rank's place in the plan, and the process groups that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import torch.distributed as dist

from uniorch.core.chip import backend_of
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.plan import Plan
from uniorch.device.dtypes import DTYPES

T = TypeVar("T")


class RankLayout:
    """A rank's replica, stage and tensor rank. Only a stage's tensor rank 0 talks to the stages before and after."""

    def __init__(self, plan: Plan, rank: int, plugins: Plugins) -> None:
        self.plan, self.rank = plan, rank
        own = plan.devices[rank]
        self.replica_index, self.replica = next(each for each in enumerate(plan.replicas) if own.id in each[1].devices)
        self.position, self.stage = next(each for each in enumerate(self.replica.stages) if own.id in each[1].devices)
        self.tensor_rank = self.stage.devices.index(own.id)
        self.dtype = DTYPES[self.stage.precision]
        self._backend = backend_of(own, plugins)
        self.device = self._backend.attach(own)
        self._groups: dict[tuple[int, ...], Any] = {}
        self.tensor_group: Any = None
        self.pipeline_group: Any = None
        # A vendor's library takes all groups' calls in one order. A gradient that left during the backward pass would
        # hold up the stage's own sums, and its devices need not even send it at the same point among those.
        self.overlaps_reductions = len(self.stage.devices) == 1 or not own.library

    @property
    def reports_loss(self) -> bool:
        return self.tensor_rank == 0 and self.position == len(self.replica.stages) - 1

    @property
    def tensor_source_rank(self) -> int:
        """The global rank of this stage's tensor rank 0."""
        return self.plan.ranks[self.stage.devices[0]]

    def synchronize(self) -> None:
        self._backend.synchronize(self.device)

    def connect(self) -> None:
        """Collective. Groups of different purposes are kept apart, since their calls interleave in no fixed order."""
        ranks = self.plan.ranks
        for replica in self.plan.replicas:
            sources = [ranks[stage.devices[0]] for stage in replica.stages]
            self.pipeline_group = self._group_if_member(sources) or self.pipeline_group
            for stage in replica.stages:
                members = [ranks[device] for device in stage.devices]
                self.tensor_group = self._group_if_member(members) or self.tensor_group

    def gradient_group(self, holders: tuple[int, ...]) -> Any:
        """Collective the first time that ``holders`` is asked for. None on other ranks, and for a single holder."""
        if holders not in self._groups:
            self._groups[holders] = self._group_if_member(holders)
        return self._groups[holders]

    def _group_if_member(self, ranks: Sequence[int]) -> Any:
        if len(ranks) == 1:
            return None
        # A pipeline's group must number its ranks as its stages. Older releases of torch know only the rising order.
        order: dict[str, Any] = {} if list(ranks) == sorted(ranks) else {"sort_ranks": False}
        group = dist.new_group(list(ranks), **order)
        return group if self.rank in ranks else None


def on_first_rank(work: Callable[[], T]) -> T:
    """Collective. Rank 0 does ``work`` and all get its result, however long it takes."""
    with futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(work) if dist.get_rank() == 0 else None
        slot: list[Any] = [None]
        while slot[0] is None:
            if pending and futures.wait([pending], timeout=5).done:
                slot[0] = (pending.result(),)
            dist.broadcast_object_list(slot, src=0)
    return slot[0][0]


def from_all_ranks(value: T) -> list[T]:
    """Collective."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
