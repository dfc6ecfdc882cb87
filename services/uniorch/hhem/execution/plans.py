"""The plans of a job on some of the fleet's devices."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from typing import NamedTuple

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.wiring import Wiring, retry_while
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.resize import plan_for_survivors
from uniorch.hhem.state.jobs import Entry
from uniorch.tccl.topology import LinkSpeed

# For each trained parameter: its master weight and two moments.
STATE_BYTES = 12


class PlanningError(UniOrchError):
    """A planning failure: the job does not fit the devices that it was given."""


class Planned(NamedTuple):
    """A plan, the cost model that it was made with, and the ``reason`` to move to it."""

    plan: Plan
    cost: CostModel
    reason: str = ""

    async def within(self, devices: Collection[str]) -> Planned | None:
        """The plan less its other devices, found without a search. None if the rest cannot hold the model."""
        if not (lost := self.plan.ranks.keys() - devices):
            return self
        if len(lost) == len(self.plan.devices):
            return None
        plan = await asyncio.to_thread(plan_for_survivors, self.cost, self.plan, lost)
        return Planned(plan, self.cost) if plan else None


def node_of(device: str) -> str:
    return device.rpartition("/")[0]


def state_bytes(plan: Plan) -> int:
    """Of the master weights and moments. For a model of unknown size, it is all the memory that the plan expects."""
    if plan.model:
        return STATE_BYTES * plan.model.trained_parameters
    return sum(stage.memory_bytes for stage in plan.replicas[0].stages)


class Plans:
    """The planner, as one job sees it."""

    def __init__(self, wiring: Wiring, entry: Entry) -> None:
        self._wiring, self._entry = wiring, entry

    @property
    def job(self) -> Job:
        """The training job as it is now: its lengths, and so its steps, may arrive during a run."""
        assert isinstance(self._entry.work, Job)
        return self._entry.work

    def nodes(self, devices: Collection[str]) -> list[Node]:
        """In the fleet's order, which becomes that of the ranks."""
        names = set(map(node_of, devices))
        for name in names:
            self._wiring.fleet.member(name)
        nodes = (member.node for name, member in self._wiring.fleet.members.items() if name in names)
        return list(map(self._wiring.cost_models.catalogue().completed, narrowed(nodes, devices)))

    def devices(self, names: Collection[str]) -> tuple[Device, ...]:
        return tuple(device for node in self.nodes(names) for device in node.devices)

    async def cost(self, nodes: Sequence[Node], *, patient: bool = True) -> CostModel:
        """With the links among the nodes measured. If ``patient``, it waits for a service that restarts."""

        async def measure() -> list[LinkSpeed]:
            return await self._wiring.fleet.links([node for node in nodes if self._wiring.fleet.is_up(node.name)])

        try:
            links = await (retry_while(self._entry, UnavailableError, measure) if patient else measure())
        except UniOrchError as error:
            raise UnavailableError(str(error)) from None
        job = self.job
        if job.recovery == "peers" and self._entry.status.started_at and sum(len(node.devices) for node in nodes) == 1:
            job = job.model_copy(update={"recovery": "auto"})  # A job that has begun goes on with one device.
        return await self._wiring.cost_models.cost(job, nodes, links)

    async def search(self, nodes: Sequence[Node], *, patient: bool = True) -> Planned:
        cost = await self.cost(nodes, patient=patient)
        try:
            plan = await asyncio.to_thread(plan_job, cost, compare=False)
        except InputError as error:
            raise PlanningError(str(error)) from None
        return Planned(plan, cost.with_sharding(plan.sharding))
