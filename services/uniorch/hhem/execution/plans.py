"""The plans of a job on some of the fleet's devices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.hhem.cost.builder import JobFacts, narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.wiring import Wiring, retry_while
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.resize import plan_for_survivors
from uniorch.hhem.state.entry import Entry
from uniorch.tccl.topology import LinkSpeed

# For each trained parameter: its master weight and two moments.
STATE_BYTES = 12

T = TypeVar("T")


class PlanningError(UniOrchError):
    """A planning failure: the job does not fit the devices that it was given."""


class Planned(NamedTuple):
    """A plan, its cost model, and the ``reason`` to move to it, perhaps ``by_checkpoint``."""

    plan: Plan
    cost: CostModel
    reason: str = ""
    by_checkpoint: bool = False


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
        return self._wiring.cost_models.cost(job, await self.facts(), nodes, links)

    async def facts(self) -> JobFacts:
        """A head that has adopted the job has yet to read them."""
        entry = self._entry
        if entry.facts is None:
            entry.facts = await self._wiring.facts.read(entry.status.team, self.job)
        return entry.facts

    async def read_again(self) -> JobFacts:
        return await self._wiring.facts.read(self._entry.status.team, self.job, again=True)

    async def errand(self, work: Callable[[], T]) -> T:
        """In the job's own lane, so that no recovery waits for its team's other plans."""
        return await self._wiring.errands.plan_for(self._entry.status.id, self.job, work)

    async def within(self, planned: Planned, devices: Collection[str]) -> Planned | None:
        """The plan less its other devices, found without a search. None if the rest cannot hold the model."""
        if not (lost := planned.plan.ranks.keys() - devices):
            return planned
        if len(lost) == len(planned.plan.devices):
            return None
        plan = await self.errand(partial(plan_for_survivors, planned.cost, planned.plan, lost))
        return Planned(plan, planned.cost) if plan else None

    async def search(self, nodes: Sequence[Node], *, patient: bool = True) -> Planned:
        cost = await self.cost(nodes, patient=patient)
        try:
            plan = await self.errand(partial(plan_job, cost, compare=False))
        except InputError as error:
            raise PlanningError(str(error)) from None
        return Planned(plan, cost.with_sharding(plan.sharding))
